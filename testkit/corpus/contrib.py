"""Writes a port node by node from ONNX Runtime's fused operators, as model builders do.

`Form.attention` picks the operator: `gqa` (GroupQueryAttention, rotating by itself),
`gqa-rotary` (with RotaryEmbedding nodes), `attention` (Attention) or `mha` (MultiHeadAttention).
"""

from typing import Any

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from testkit.corpus.export import OPSET

STYLES = {
    "llama": ("gqa", "gqa-rotary"),
    "mistral": ("gqa-rotary", "gqa"),
    "mixtral": ("gqa",),
    "bert": ("attention", "mha"),
}
_MICROSOFT = "com.microsoft"
_TOKENS: list[str | int] = ["batch", "sequence"]


class _Writer:
    """Names each node `/module.path/Operator`, and each weight as the reference does."""

    def __init__(self, model: nn.Module) -> None:
        self.paths = {module: path for path, module in model.named_modules()}
        self.nodes: list[onnx.NodeProto] = []
        self.arrays: dict[str, onnx.TensorProto] = {}

    def node(
        self, module: nn.Module, op_type: str, *inputs: str, count: int = 1, **attributes: Any
    ) -> list[str]:
        name = f"/{self.paths[module]}/{op_type}_{len(self.nodes)}"
        outputs = [f"{name}/output_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return self.nodes[-1].output

    def op(self, module: nn.Module, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.node(module, op_type, *inputs, **attributes)[0]

    def array(self, module: nn.Module, name: str, tensor: Tensor | None = None) -> str:
        tensor = getattr(module, name) if tensor is None else tensor
        name = f"{self.paths[module]}.{name}"
        self.arrays[name] = numpy_helper.from_array(tensor.contiguous().numpy(), name)
        return name

    def matmul(self, linear: nn.Module, x: str) -> str:
        return self.op(linear, "MatMul", x, self.array(linear, "weight", linear.weight.T))

    def linear(self, linear: nn.Module, x: str) -> str:
        x = self.matmul(linear, x)
        return x if linear.bias is None else self.op(linear, "Add", x, self.array(linear, "bias"))

    def finish(self, outputs: dict[str, tuple[str, list[str | int]]]) -> onnx.ModelProto:
        renamed = {tensor: name for name, (tensor, _) in outputs.items()}
        for node in self.nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        value = helper.make_tensor_value_info
        graph = helper.make_graph(
            self.nodes,
            "main_graph",
            [value(n, TensorProto.INT64, _TOKENS) for n in ("input_ids", "attention_mask")],
            [value(name, TensorProto.FLOAT, shape) for name, (_, shape) in outputs.items()],
            list(self.arrays.values()),
        )
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def write(model: nn.Module, style: str) -> onnx.ModelProto:
    """A port for right-padded batches of one of the model types in `STYLES`."""
    writer = _Writer(model)
    return (_decoder if style.startswith("gqa") else _encoder)(writer, model, style)


def _decoder(w: _Writer, model: nn.Module, style: str) -> onnx.ModelProto:
    decoder, config = model.model, model.config
    one = w.array(decoder, "one", torch.tensor([1]))
    lengths = w.op(decoder, "ReduceSum", "attention_mask", one, keepdims=0)
    last = w.op(decoder, "Cast", w.op(decoder, "Sub", lengths, one), to=TensorProto.INT32)
    total = w.op(decoder, "Squeeze", w.op(decoder, "Shape", "attention_mask", start=1))
    total = w.op(decoder, "Cast", total, to=TensorProto.INT32)
    rotary = decoder.rotary_emb
    cos, sin = rotary(torch.zeros(1), torch.arange(config.max_position_embeddings)[None])
    tables = [
        w.array(rotary, name, table[0, :, : table.shape[-1] // 2])
        for name, table in (("cos_cache", cos), ("sin_cache", sin))
    ]

    def attend(attention: nn.Module, x: str) -> str:
        q, k, v = (w.linear(p, x) for p in (attention.q_proj, attention.k_proj, attention.v_proj))
        if style == "gqa-rotary":
            start = w.array(decoder, "first_position", torch.tensor([0]))
            q, k = (
                w.op(attention, "RotaryEmbedding", t, start, *tables, domain=_MICROSOFT)
                for t in (q, k)
            )
        attended = w.op(
            attention,
            "GroupQueryAttention",
            *(q, k, v, "", "", last, total, *(tables if style == "gqa" else ())),
            count=3,
            domain=_MICROSOFT,
            num_heads=config.num_attention_heads,
            kv_num_heads=config.num_key_value_heads,
            scale=attention.scaling,
            do_rotary=int(style == "gqa"),
            local_window_size=getattr(config, "sliding_window", None) or -1,
        )
        return w.linear(attention.o_proj, attended)

    def add_and_norm(norm: nn.Module, residual: str, branch: str | None) -> tuple[str, str]:
        gain, epsilon = w.array(norm, "weight"), norm.variance_epsilon
        if branch is None:
            op_type = "SimplifiedLayerNormalization"
            return residual, w.op(norm, op_type, residual, gain, epsilon=epsilon, axis=-1)
        op_type = "SkipSimplifiedLayerNormalization"
        outputs = w.node(
            norm, op_type, residual, branch, gain, count=4, domain=_MICROSOFT, epsilon=epsilon
        )
        outputs[1:3] = ["", ""]
        return outputs[3], outputs[0]

    embedding = decoder.embed_tokens
    residual, branch = w.op(embedding, "Gather", w.array(embedding, "weight"), "input_ids"), None
    for layer in decoder.layers:
        residual, x = add_and_norm(layer.input_layernorm, residual, branch)
        branch = attend(layer.self_attn, x)
        residual, x = add_and_norm(layer.post_attention_layernorm, residual, branch)
        branch = (_experts if hasattr(layer.mlp, "experts") else _gated_mlp)(w, layer.mlp, x)
    logits = w.linear(model.lm_head, add_and_norm(decoder.norm, residual, branch)[1])
    return w.finish({"logits": (logits, [*_TOKENS, config.vocab_size])})


def _gated_mlp(w: _Writer, mlp: nn.Module, x: str) -> str:
    gate = w.linear(mlp.gate_proj, x)
    gate = w.op(mlp.act_fn, "Mul", gate, w.op(mlp.act_fn, "Sigmoid", gate))
    return w.linear(mlp.down_proj, w.op(mlp, "Mul", gate, w.linear(mlp.up_proj, x)))


def _experts(w: _Writer, mlp: nn.Module, x: str) -> str:
    router, experts = mlp.gate, mlp.experts
    logits = w.op(router, "Flatten", w.matmul(router, x), axis=2)
    interleaved = torch.stack(experts.gate_up_proj.chunk(2, dim=1), dim=2).flatten(1, 2)
    widen, narrow = w.array(experts, "gate_up_proj", interleaved), w.array(experts, "down_proj")
    return w.op(
        experts,
        "MoE",
        *(x, logits, widen, "", narrow),
        domain=_MICROSOFT,
        k=router.top_k,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=1.0,
        activation_beta=0.0,
    )


def _encoder(w: _Writer, model: nn.Module, style: str) -> onnx.ModelProto:
    config, embeddings = model.config, model.embeddings
    ids, mask = (
        w.op(model, "Cast", name, to=TensorProto.INT32) for name in ("input_ids", "attention_mask")
    )
    x = w.op(
        embeddings,
        "EmbedLayerNormalization",
        ids,
        w.op(embeddings, "Sub", ids, ids),
        w.array(embeddings.word_embeddings, "weight"),
        w.array(embeddings.position_embeddings, "weight"),
        w.array(embeddings.token_type_embeddings, "weight"),
        w.array(embeddings.LayerNorm, "weight"),
        w.array(embeddings.LayerNorm, "bias"),
        count=2,
        domain=_MICROSOFT,
        epsilon=config.layer_norm_eps,
    )

    def attend(attention: nn.Module, x: str) -> str:
        projections = (attention.query, attention.key, attention.value)
        bias = w.array(attention, "qkv_bias", torch.cat([p.bias for p in projections]))
        options = {"domain": _MICROSOFT, "num_heads": config.num_attention_heads}
        if style == "mha":
            qkv = [w.matmul(projection, x) for projection in projections]
            return w.op(attention, "MultiHeadAttention", *qkv, bias, mask, **options)
        weight = w.array(attention, "qkv_weight", torch.cat([p.weight for p in projections]).T)
        return w.op(attention, "Attention", x, weight, bias, mask, **options)

    def add_and_norm(block: nn.Module, branch: str, residual: str) -> str:
        norm = block.LayerNorm
        return w.op(
            norm,
            "SkipLayerNormalization",
            *(w.matmul(block.dense, branch), residual),
            *(w.array(norm, "weight"), w.array(norm, "bias"), w.array(block.dense, "bias")),
            domain=_MICROSOFT,
            epsilon=norm.eps,
        )

    for layer in model.encoder.layer:
        x = add_and_norm(layer.attention.output, attend(layer.attention.self, x), x)
        dense, gelu = layer.intermediate.dense, layer.intermediate.intermediate_act_fn
        wide = w.op(gelu, "BiasGelu", w.matmul(dense, x), w.array(dense, "bias"), domain=_MICROSOFT)
        x = add_and_norm(layer.output, wide, x)
    pooler = model.pooler
    first = w.op(pooler, "Gather", x, w.array(pooler, "first", torch.tensor(0)), axis=1)
    pooled = w.op(pooler.activation, "Tanh", w.linear(pooler.dense, first))
    width = config.hidden_size
    return w.finish(
        {"last_hidden_state": (x, [*_TOKENS, width]), "pooler_output": (pooled, ["batch", width])}
    )
