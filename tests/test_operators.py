"""Operators that hide their weights or their work: recurrent, fused, quantized or for CUDA."""

import copy
import json

import onnx
import pytest
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.transformers import optimizer
from onnxruntime_genai.models import split_cpu_embedding
from safetensors.torch import load_file, save_file
from torch import nn

import driftline
from ports import Net, edit_weight, faults, mlp, signal
from testkit.pipelines import builder, vocabulary
from testkit.quantized import FORMATS


def modules(result):
    return [fault["modules"] for fault in result.data["faults"]]


def nodes(port, operator):
    found = [node for node in port.graph.node if node.op_type == operator]
    assert found, f"the writer made no {operator}"
    return found


def attribute(node, name):
    return next(item for item in node.attribute if item.name == name)


def quantized(bench, port, **options):
    source, target = bench.folder / "float.onnx", bench.folder / "quantized.onnx"
    onnx.save(port, source)
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, target, extra_options=types, **options)
    return onnx.load(target)


def recurrent(kind, **options):
    torch.manual_seed(0)
    layer = kind(32, 16, batch_first=True, **options)
    head = nn.Linear(32 if layer.bidirectional else 16, 8)
    return Net(lambda m, x: m.head(m.act(m.rnn(x)[0])), rnn=layer, act=nn.ReLU(), head=head).eval()


def with_sigmoid(model):
    changed = copy.deepcopy(model)
    changed.act = nn.Sigmoid()
    return changed


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_weights_are_paired(bench, kind):
    model, inputs = recurrent(kind, num_layers=2, bidirectional=True), signal()
    healthy = bench.check(model, model, inputs)
    assert healthy.exit_code == 0, healthy
    result = bench.check(model, with_sigmoid(model), inputs)
    assert faults(result) == [(["act"], "activation", True)], result


def test_a_gru_that_resets_too_early(bench):
    model, inputs = recurrent(nn.GRU), signal()
    port = bench.export(model, inputs, dynamo=True)
    attribute(nodes(port, "GRU")[0], "linear_before_reset").i = 0
    result = bench.check(model, port, inputs)
    assert modules(result) == [["rnn"]], result


def test_gates_left_in_pytorchs_order_are_no_other_checkpoint(bench):
    model, inputs = recurrent(nn.LSTM), signal()
    port = bench.export(model, inputs)
    (node,) = nodes(port, "LSTM")
    edit_weight(port, node.input[1], lambda _: model.rnn.weight_ih_l0.detach().numpy()[None])
    edit_weight(port, node.input[2], lambda _: model.rnn.weight_hh_l0.detach().numpy()[None])
    result = bench.check(model, port, inputs)
    assert modules(result) == [["rnn"]], result


def test_another_recurrent_checkpoint(bench):
    model = recurrent(nn.LSTM)
    other = copy.deepcopy(model)
    other.rnn.reset_parameters()
    result = bench.check(model, other, signal())
    assert result.exit_code == 3 and "another model or checkpoint" in str(result), result


class Packed(nn.Module):
    def __init__(self, act):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = nn.LSTM(32, 16, batch_first=True, bidirectional=True)
        self.act, self.head = act, nn.Linear(32, 8)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return self.head(self.act(states))


def test_a_packed_lstm(bench):
    model = Packed(nn.ReLU()).eval()
    inputs = signal(3, 9, 32) | {"lengths": torch.tensor([5, 9, 7])}
    axes = {"x": {0: "batch", 1: "steps"}, "lengths": {0: "batch"}}
    port = bench.export(model, inputs, dynamic_axes=axes)
    healthy = bench.check(model, port, inputs)
    assert healthy.exit_code == 0, healthy
    nodes(port, "Relu")[0].op_type = "Sigmoid"
    result = bench.check(model, port, inputs)
    assert modules(result)[0] == ["act"], result


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantized_lstm(bench, per_channel):
    model, inputs = recurrent(nn.LSTM, bidirectional=True), signal()
    port = quantized(bench, bench.export(model, inputs), per_channel=per_channel)

    def of_the_graph(result):
        """On a processor that has no VNNI, the engine's sums really overflow."""
        return [fault.modules for fault in result.faults if fault.cause != "kernel"]

    healthy = bench.check(model, port, inputs)
    assert not of_the_graph(healthy) and not healthy.data["warnings"], healthy
    assert (healthy.exit_code == 0) == (healthy.data["outputs"][0]["error"] < 0.05), healthy
    # Less than the weights' own rounding, so it shows only if they have been paired.
    edit_weight(port, nodes(port, "DynamicQuantizeLSTM")[0].input[3], lambda bias: bias + 1e-4)
    result = bench.check(model, port, inputs)
    assert [list(names) for names in of_the_graph(result)] == [["rnn"]], result


def test_a_fused_and_quantized_bert(bench):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "num_hidden_layers": 2}
    config = transformers.BertConfig(
        **sizes, num_attention_heads=4, initializer_range=0.2, attn_implementation="eager"
    )
    model = transformers.BertForMaskedLM(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    ids = torch.randint(3, 96, (2, 13))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": ids % 2}
    axes = {name: {0: "batch", 1: "tokens"} for name in inputs}
    exported = bench.export(model, inputs, dynamic_axes=axes, opset_version=17)
    fused = optimizer.optimize_model(exported, "bert", 4, 32, opt_level=0)
    fused.save_model_to_file(str(bench.folder / "fused.onnx"))
    other = copy.deepcopy(model)  # the fused norm is what adds the bias of the product before it
    other.bert.encoder.layer[0].output.LayerNorm.weight.data[::2] *= 1.5
    result = bench.check(other, onnx.load(bench.folder / "fused.onnx"), inputs)
    assert result.exit_code == 1 and "the bias is missing" not in result.text, result
    operators = ["MatMul", "Attention", "EmbedLayerNormalization"]
    port = quantized(bench, onnx.load(bench.folder / "fused.onnx"), op_types_to_quantize=operators)
    healthy = bench.check(model, port, inputs)
    assert healthy.exit_code == 0 and not healthy.data["warnings"], healthy

    wrong = copy.deepcopy(port)
    attribute(nodes(wrong, "QAttention")[1], "num_heads").i = 2
    result = bench.check(model, wrong, inputs)
    assert modules(result) == [["bert.encoder.layer.1.attention.self"]], result

    attribute(nodes(port, "QEmbedLayerNormalization")[0], "epsilon").f = 1e-3
    result = bench.check(model, port, inputs)
    assert faults(result) == [(["bert.embeddings.LayerNorm"], "epsilon", True)], result


def test_a_quantized_graph_that_the_engine_refuses(bench):
    model, inputs = mlp(nn.ReLU()), signal()
    port = bench.export(model, inputs)
    port = bench.quantize(port, inputs, quant_format=quantization.QuantFormat.QOperator)
    for node in nodes(port, "QLinearMatMul"):
        node.op_type = "QLinearMatMulOfTomorrow"
    with pytest.raises(driftline.Error, match="QLinearMatMulOfTomorrow"):
        bench.check(model, port, inputs)


def built(folder, architecture, precision, provider, *options, edit=None, **settings):
    """A toy decoder's own folder, and what onnxruntime-genai's builder makes of it."""
    torch.manual_seed(0)
    tokenizer = vocabulary.gemma_tokenizer(("<start_of_turn>", "<end_of_turn>"), {})
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = transformers.AutoConfig.for_model(
        architecture, **sizes, **heads, **vocabulary.token_settings(tokenizer), **settings
    )
    config.initializer_range = 0.1
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    reference, port = folder / "reference", folder / "port"
    model.save_pretrained(reference)
    tokenizer.save_pretrained(reference)
    builder.build(model, tokenizer, port, precision, *options, provider=provider, edit=edit)
    return reference, port


def set_attribute(port, operator, index, name, **value):
    model = onnx.load(port / "model.onnx", load_external_data=False)
    ((field, number),) = value.items()
    setattr(attribute(nodes(model, operator)[index], name), field, number)
    onnx.save(model, port / "model.onnx")


def is_emulated(result):
    return any("emulated" in note for note in result.data["notes"])


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("fp16", ()),
        ("int4", ("matmulnbits_weights_prepacked=1",)),
        ("int8", ("matmulnbits_weights_prepacked=1",)),
        ("int4", ("matmulnbits_weights_prepacked=2", "block_size=64")),
    ],
)
def test_qwen3_built_for_cuda(bench, precision, options):
    reference, port = built(bench.folder, "qwen3", precision, "cuda", *options)
    healthy = driftline.check(str(reference), port, threads=1)
    assert healthy.exit_code == 0 and is_emulated(healthy), healthy
    assert ("prepacked" in str(healthy.data["notes"])) == bool(options)
    set_attribute(port, "GroupQueryAttention", 1, "qk_norm_epsilon", f=1e-2)
    result = driftline.check(str(reference), port, threads=1)
    norms = [f"model.layers.1.self_attn.{side}_norm" for side in "qk"]
    assert faults(result) == [(norms, "epsilon", True)], result


@pytest.mark.parametrize(
    ("precision", "provider", "window"),
    [("fp32", "cpu", 8), ("fp32", "cpu", 128), ("fp16", "cuda", 8)],
)
def test_a_cache_that_holds_only_its_window(bench, precision, provider, window):
    settings = {
        "sliding_window": window,
        "query_pre_attn_scalar": 16,
        "attn_implementation": "eager",
    }
    reference, port = built(bench.folder, "gemma2", precision, provider, **settings)
    healthy = driftline.check(str(reference), port, threads=1)
    assert healthy.exit_code == 0 and "sliding_window_cache" in str(healthy), healthy
    set_attribute(port, "GroupQueryAttention", 0, "local_window_size", i=5)
    result = driftline.check(str(reference), port, threads=1)
    assert modules(result) == [["model.layers.0.self_attn"]], result


def test_prepacked_weights_never_reach_the_cpus_kernels(bench):
    option = "matmulnbits_weights_prepacked=1"
    reference, port = built(bench.folder, "llama", "int4", "cuda", option)
    result = driftline.check(str(reference), port, threads=1)
    assert result.exit_code == 0 and "only a GPU has kernels" in str(result), result


@pytest.mark.parametrize(
    ("precision", "provider"), [("int4", "cpu"), ("int8", "cpu"), ("int4", "cuda")]
)
def test_quantized_experts(bench, precision, provider):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    layers = {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]}
    reference, port = built(bench.folder, "lfm2_moe", precision, provider, **experts, **layers)
    healthy = driftline.check(str(reference), port, threads=1)
    assert healthy.exit_code == 0 and "matched none" not in str(healthy), healthy
    set_attribute(port, "QMoE", 0, "activation_alpha", f=1.02)
    result = driftline.check(str(reference), port, threads=1)
    assert modules(result) == [["model.layers.1.feed_forward"]], result


@pytest.mark.parametrize(
    ("architecture", "precision", "options"),
    [("qwen3", "fp16", ()), ("llama", "int4", ("prune_lm_head=true",))],
)
def test_a_paged_cache(bench, architecture, precision, options):
    paged = "use_paged_attention=true"
    reference, port = built(bench.folder, architecture, precision, "cuda", paged, *options)
    healthy = driftline.check(str(reference), port, threads=1)
    assert healthy.exit_code == 0 and "block tables" in str(healthy), healthy
    assert healthy.coverage.steps > 0
    set_attribute(port, "PagedAttention", 1, "scale", f=0.2)
    result = driftline.check(str(reference), port, threads=1)
    assert faults(result) == [(["model.layers.1.self_attn"], "scale", True)], result


def test_an_embedding_that_is_split_off_to_the_cpu(bench):
    reference, port = built(bench.folder, "llama", "fp16", "cuda", "use_paged_attention=true")
    split_cpu_embedding.convert(port, bench.folder / "split")
    result = driftline.check(str(reference), bench.folder / "split", threads=1)
    assert result.exit_code == 0, result


def as_modelopt(source):
    """Attention in FP8 and the MLP in NVFP4, under the names that the builder's loader reads."""
    tensors = {}
    for name, weight in load_file(source / "model.safetensors").items():
        path, _, key = name.replace("model.", "model.language_model.").rpartition(".")
        parts = {key: weight}
        if path.endswith("_proj"):
            parts, _ = FORMATS["nvfp4" if "mlp" in path else "fp8"](weight, torch.tensor(8.0), None)
        tensors |= {f"{path}.{key}": part.contiguous() for key, part in parts.items()}
    save_file(tensors, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (source / "config.json").write_text(json.dumps(config))


def test_fp8_and_fp4_products(bench):
    reference, port = built(bench.folder, "qwen3", "fp16", "cuda", edit=as_modelopt)
    model = onnx.load(port / "model.onnx")
    nodes(model, "MatMulBlockQuantizedFp8Weight")
    scale = nodes(model, "MatMulBlockQuantizedFp4Weight")[-1].input[3]
    healthy = driftline.check(str(reference), port, threads=1)
    assert healthy.exit_code == 0 and "matched none" not in str(healthy), healthy
    edit_weight(model, scale, lambda factor: 1.5 * factor)
    onnx.save(model, port / "model.onnx")
    result = driftline.check(str(reference), port, threads=1)
    assert modules(result) == [["model.layers.1.mlp.down_proj"]], result
