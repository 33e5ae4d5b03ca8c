"""Writes a seeded Llama and its ONNX port a layer at a time, so that neither need fit in memory.

An exporter holds the whole model, so the graph is spelled out here.
"""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file

HEAD = 64


def llama(layers: int, width: int, vocabulary: int) -> Any:
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=width // HEAD,
        num_key_value_heads=max(width // 512, 1),
        vocab_size=vocabulary,
    )


def build(folder: Path, config: Any, dtype: torch.dtype = torch.float32) -> None:
    """Writes checkpoint/, with a shard for each layer, and two fp32 ports with a cache, which share
    weights.bin: healthy.onnx, and faulty.onnx, whose last attention lacks its scale."""
    config.save_pretrained(folder / "checkpoint")
    with (folder / "weights.bin").open("wb") as data:
        port = _Writer(folder / "checkpoint", config, dtype, data).write()
    onnx.save(port, folder / "healthy.onnx")
    scaled = [node for node in port.graph.node if "scale" in node.input]
    scaled[-1].input[1] = "one"
    onnx.save(port, folder / "faulty.onnx")


class _Writer:
    def __init__(self, checkpoint: Path, config: Any, dtype: torch.dtype, data: BinaryIO) -> None:
        self.checkpoint, self.config, self.dtype, self.data = checkpoint, config, dtype, data
        self.graph = helper.make_graph([], "llama", [], [])
        self.generator = torch.Generator().manual_seed(0)
        self.shard: dict[str, torch.Tensor] = {}
        self.index: dict[str, str] = {}

    def write(self) -> onnx.ModelProto:
        config, op = self.config, self.op
        for name in ("input_ids", "attention_mask", "position_ids"):
            length = "all" if name == "attention_mask" else "tokens"
            self.graph.input.append(
                helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length])
            )
        self.graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, None))
        self.constant(np.float32(HEAD**-0.5), "scale")
        self.constant(np.float32(1), "one")
        table = self.weight("model.embed_tokens", config.vocab_size, config.hidden_size)
        hidden, tables, bias = op("Gather", table, "input_ids"), self.rotary(), self.bias()
        for layer in range(config.num_hidden_layers):
            at = f"model.layers.{layer}"
            mixed = self.attend(layer, self.norm(f"{at}.input_layernorm", hidden), tables, bias)
            hidden = op("Add", hidden, mixed)
            fed = self.mlp(f"{at}.mlp", self.norm(f"{at}.post_attention_layernorm", hidden))
            hidden = op("Add", hidden, fed)
            self.save_shard()
        self.linear("lm_head", self.norm("model.norm", hidden), config.vocab_size)
        self.graph.node[-1].output[0] = "logits"
        self.save_shard()
        listing = {"metadata": {}, "weight_map": self.index}
        (self.checkpoint / "model.safetensors.index.json").write_text(json.dumps(listing))
        return helper.make_model(
            self.graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9
        )

    def op(self, kind: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """An input that is no name becomes a constant."""
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        name = f"{kind}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(kind, names, [output or name], name, **attributes))
        return output or name

    def constant(self, value: Any, name: str = "") -> str:
        name = name or f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, module: str, *shape: int, transposed: bool = False) -> str:
        values = torch.rand(shape, generator=self.generator).sub_(0.5)
        values = values.mul_(3 * shape[-1] ** -0.5) if len(shape) > 1 else values.add_(1)
        saved = self.shard[f"{module}.weight"] = values.to(self.dtype)
        values = (saved.T.contiguous() if transposed else saved).float()
        stored = self.graph.initializer.add(name=module, dims=values.shape)
        stored.data_type, stored.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
        place = {"location": "weights.bin", "offset": self.data.tell(), "length": values.nbytes}
        for key, value in place.items():
            stored.external_data.add(key=key, value=str(value))
        self.data.write(values.numpy().data)
        return module

    def save_shard(self) -> None:
        name = f"model-{len(self.index):05}.safetensors"
        save_file(self.shard, self.checkpoint / name)
        self.index |= dict.fromkeys(self.shard, name)
        self.shard = {}

    def linear(self, module: str, x: str, outputs: int, inputs: int = 0) -> str:
        inputs = inputs or self.config.hidden_size
        return self.op("MatMul", x, self.weight(module, outputs, inputs, transposed=True))

    def norm(self, module: str, x: str) -> str:
        op = self.op
        mean = op("ReduceMean", op("Pow", x, np.float32(2)), axes=[-1])
        root = op("Sqrt", op("Add", mean, np.float32(self.config.rms_norm_eps)))
        return op("Mul", op("Div", x, root), self.weight(module, self.config.hidden_size))

    def mlp(self, module: str, x: str) -> str:
        op, inner = self.op, self.config.intermediate_size
        gate = self.linear(f"{module}.gate_proj", x, inner)
        up = self.linear(f"{module}.up_proj", x, inner)
        gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        return self.linear(f"{module}.down_proj", gated, self.config.hidden_size, inner)

    def rotary(self) -> tuple[str, str]:
        rates = 1 / 10000 ** (torch.arange(0, HEAD, 2) / HEAD)
        positions = self.op(
            "Cast", self.op("Unsqueeze", "position_ids", [1, 3]), to=TensorProto.FLOAT
        )
        angles = self.op("Mul", positions, rates.repeat(2).numpy())
        return self.op("Cos", angles), self.op("Sin", angles)

    def bias(self) -> str:
        op = self.op
        total, new = (
            op("Gather", op("Shape", name), 1) for name in ("attention_mask", "input_ids")
        )
        queries = op("Unsqueeze", op("Range", op("Sub", total, new), total, 1), [1])
        earlier = op("LessOrEqual", op("Range", 0, total, 1), queries)
        real = op("Cast", op("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
        return op("Where", op("And", earlier, real), np.float32(0), np.finfo(np.float32).min)

    def attend(self, layer: int, x: str, tables: tuple[str, str], bias: str) -> str:
        op, module = self.op, f"model.layers.{layer}.self_attn"
        heads, groups = self.config.num_attention_heads, self.config.num_key_value_heads

        def project(name: str, count: int) -> str:
            flat = self.linear(f"{module}.{name}_proj", x, count * HEAD)
            return op("Transpose", op("Reshape", flat, [0, 0, count, HEAD]), perm=[0, 2, 1, 3])

        def rotate(t: str) -> str:
            low, high = (op("Slice", t, [at], [at + HEAD // 2], [3]) for at in (0, HEAD // 2))
            turned = op("Concat", op("Neg", high), low, axis=3)
            return op("Add", op("Mul", t, tables[0]), op("Mul", turned, tables[1]))

        def cached(kind: str, new: str) -> str:
            past, present = f"past_key_values.{layer}.{kind}", f"present.{layer}.{kind}"
            for ports, name, length in (
                (self.graph.input, past, "past"),
                (self.graph.output, present, "all"),
            ):
                ports.append(
                    helper.make_tensor_value_info(
                        name, TensorProto.FLOAT, ["batch", groups, length, HEAD]
                    )
                )
            whole = op("Concat", past, new, axis=2, output=present)
            return op("Gather", whole, np.arange(heads) * groups // heads, axis=1)

        queries = rotate(project("q", heads))
        keys = cached("key", rotate(project("k", groups)))
        values = cached("value", project("v", groups))
        scores = op("Mul", op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2])), "scale")
        mixed = op("MatMul", op("Softmax", op("Add", scores, bias), axis=-1), values)
        flat = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        return self.linear(f"{module}.o_proj", flat, self.config.hidden_size)
