"""A pass is earned: what could not be compared, run or gated never counts as agreement."""

import contextlib
import copy
import math

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from safetensors.torch import save_file
from torch import nn

import driftline as api
import random_ports
import stand_ins
from dumps import write_trace
from ports import Net, edit_weight, faults, llama, mlp, signal, tokens
from testkit.corpus import decoders
from testkit.corpus.decoders import Style
from toys import on_toy, tanh_blocks


def doubt(result, cause):
    """The summaries of an inconclusive result's doubts of that cause, of which there is some."""
    assert (result.exit_code, result.data["verdict"]) == (3, "inconclusive"), result.text
    assert "doubts" in result.data, result.text
    summaries = [entry["summary"] for entry in result.data["doubts"] if entry["cause"] == cause]
    assert summaries, result.data["doubts"]
    return "\n".join(summaries)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--max-error", value) for value in ("0,01", "1_0", "0.01x", "nan", "")),
        ("--decode", "1,0"),
        ("--seed", "0x10"),
        ("--threads", "1.5"),
    ],
)
def test_a_number_is_read_whole_or_refused(driftline, tmp_path, flag, value):
    result = driftline("check", "unused.py:build", tmp_path / "unused.onnx", flag, value)
    assert result.returncode == 2
    assert flag in result.stderr


def with_nan_column(*shape):
    inputs = signal(*shape)
    inputs["x"][..., 3] = math.nan
    return inputs


def rectified():
    """A port of `mlp()` whose fault is in no weight, so that only values can show it."""
    return mlp(nn.ReLU())


def test_inputs_with_a_nan_column_prove_nothing(bench):
    assert "NaN" in doubt(bench.check(mlp(), rectified(), with_nan_column()), "no-values")


def test_inputs_with_no_rows_prove_nothing(bench):
    port = bench.export(rectified(), signal(), dynamic_axes={"x": {0: "rows"}})
    assert "empty" in doubt(bench.check(mlp(), port, signal(0, 19, 32)), "no-values")


def test_a_reference_that_makes_its_own_nan_proves_nothing(bench):
    reference, port = (
        Net(lambda m, x: m.body(x.log()), body=body).eval() for body in (mlp(), rectified())
    )
    assert "NaN" in doubt(bench.check(reference, port, signal()), "no-values")


def test_an_argmax_does_not_launder_nan(bench):
    reference, port = (
        Net(lambda m, x: m.body(x).argmax(-1), body=body).eval() for body in (mlp(), rectified())
    )
    assert "NaN" in doubt(bench.check(reference, port, with_nan_column()), "no-values")


def test_a_dump_of_nan_against_a_reference_of_nan_proves_nothing(bench):
    port = rectified()
    with api.record(port, bench.folder / "port.trace"):
        port(x=torch.full((2, 19, 32), math.nan))
    assert "NaN" in doubt(api.check(mlp(), bench.folder / "port.trace", threads=1), "no-values")


def test_tune_writes_no_model_that_only_nan_has_vouched_for(bench):
    port = bench.export(rectified(), signal(), dynamic_axes={"x": {0: "rows"}})
    source, inputs = bench.save(port, with_nan_column(16, 19, 32))
    out = bench.folder / "tuned.onnx"
    with contextlib.suppress(api.Error):
        result = api.tune(mlp(), source, out, inputs, objective="size", max_error=0.01, threads=1)
        assert result.exit_code != 0, result.text
    assert not out.exists()


def test_a_mask_that_leaves_no_token_proves_nothing(bench):
    port = bench.export(llama(hidden_act="relu"), tokens())
    inputs = tokens() | {"attention_mask": torch.zeros(2, 13, dtype=torch.long)}
    assert "padding" in doubt(bench.check(llama(), port, inputs), "no-values")


class KeyPadded(nn.Module):
    """Its mask is true at padding. `gain` scales the real tokens alone."""

    def __init__(self, gain=None):
        super().__init__()
        torch.manual_seed(0)
        self.attention, self.gain = nn.MultiheadAttention(32, 4, batch_first=True), gain

    def forward(self, x, attention_mask):
        padded = attention_mask.bool()
        y = self.attention(x, x, x, key_padding_mask=padded)[0]
        return torch.where(padded[..., None], y, y * self.gain) if self.gain else y


@pytest.mark.parametrize("dtype", [torch.bool, torch.long])
def test_a_mask_that_marks_the_padding_does_not_hide_the_real_tokens(bench, dtype):
    inputs = signal() | {"attention_mask": (torch.arange(19) >= 14).expand(2, 19).to(dtype)}
    result = bench.check(KeyPadded().eval(), KeyPadded(1.5).eval(), inputs)
    assert result.exit_code in (1, 3), result.text


def test_twelve_heads_are_not_taken_for_twelve_tokens(bench):
    torch.manual_seed(0)
    reference = random_ports.Model("heads", heads=12, size=8, width=32).eval()
    port, gain = copy.deepcopy(reference), torch.tensor([1.0] * 10 + [1.15] * 2)[:, None]
    port.fault = lambda heads: heads * gain
    inputs = signal(2, 12, 32) | {"attention_mask": (torch.arange(12) < 9).long().expand(2, 12)}
    result = bench.check(reference, port, inputs)
    assert result.exit_code == 1, result.text


def one_row_decoder(model, path):
    port = onnx.load(decoders.export(model, Style(), path))
    for given in port.graph.input:
        given.type.tensor_type.shape.dim[0].dim_value = 1
    return port


def pass_through(port, name, operator, constant, constant_first=False):
    """Puts an operator between an input and its readers."""
    for node in port.graph.node:
        node.input[:] = ["passed" if operand == name else operand for operand in node.input]
    port.graph.initializer.append(numpy_helper.from_array(np.asarray(constant), "operand"))
    operands = ["operand", name] if constant_first else [name, "operand"]
    port.graph.node.insert(0, helper.make_node(operator, operands, ["passed"]))


@pytest.fixture
def check_16_positions(bench):
    """Checks a decoder that throws from position 16 on. Each letter of a prompt is one token."""
    model = stand_ins.model()
    port = one_row_decoder(model, bench.folder / "port.onnx")
    pass_through(port, "position_ids", "Gather", np.arange(16), constant_first=True)
    return lambda *prompts, **options: api.check(
        model, port, prompts, tokenizer=stand_ins.tokenizer(), threads=1, **options
    )


def test_a_step_that_throws_after_the_second_prompt_is_no_pass(check_16_positions):
    assert check_16_positions("abcd", decode=8).exit_code == 0
    assert "bounds" in doubt(check_16_positions("abcd", "abcdefgijklm", decode=8), "not-run")


def test_a_default_step_that_throws_is_no_pass(check_16_positions):
    result = check_16_positions("abcdefgijklmno")
    assert result.data["coverage"]["steps"] == 2
    assert "out of data bounds" in doubt(result, "not-run")


def test_a_gate_covers_the_second_prompt(bench):
    model, tokenizer, path = stand_ins.model(), stand_ins.tokenizer(), bench.folder / "port.onnx"
    cheap, costly = "abcdefg", "1234567"
    # One step serves the whole table, so its small rows lose the most.
    model.model.embed_tokens.weight.data[tokenizer.encode(costly)] /= 5
    port = one_row_decoder(model, path)
    quantize_dynamic(port, path, op_types_to_quantize=["Gather"], weight_type=QuantType.QUInt8)

    def check(*prompts, **gate):
        return api.check(model, path, prompts, tokenizer=tokenizer, decode=0, threads=1, **gate)

    limit = 1.5 * check(cheap).data["outputs"][0]["error"]
    assert check(costly).data["outputs"][0]["error"] > 2 * limit
    assert (check(cheap, max_error=limit).exit_code, check(cheap, costly).exit_code) == (0, 0)
    result = check(cheap, costly, max_error=limit)
    assert result.exit_code == 1, result.text


@pytest.fixture
def layer_dump(bench):
    """The ids and the first layer's result of `llama()`, with none of its outputs."""
    ids = tokens()["input_ids"]
    with torch.no_grad():
        hidden = llama()(ids, output_hidden_states=True).hidden_states[1]
    save_file({"input_ids": ids, "model.layers.0": hidden}, bench.folder / "dump.safetensors")
    return bench.folder / "dump.safetensors"


def test_a_gate_is_refused_on_a_dump_with_no_output(layer_dump):
    assert api.check(llama(), layer_dump, threads=1).exit_code == 0
    with pytest.raises(api.Error, match="--max-error"):
        api.check(llama(), layer_dump, max_error=0.01, threads=1)


def test_a_gate_on_logits_is_refused_for_a_model_with_none(bench):
    with pytest.raises(api.Error, match="--max-kl"):
        bench.check(mlp(), rectified(), signal(), max_kl=0.01, reproducer=bench.folder / "bug")
    assert not (bench.folder / "bug").exists(), "the port was judged, and its fault thrown away"


def test_tf32_is_reported_as_tf32(layer_dump):
    result = api.check(llama(), layer_dump, precision="tf32", threads=1)
    assert any("judged as tf32" in note for note in result.notes), result.notes


@pytest.mark.parametrize(("bias", "proven"), [(0, True), (-10, False)])
def test_a_cause_in_a_dump_has_rivals(tmp_path, bias, proven):
    """Where every value is negative, a second all-reduce is also a leaky ReLU twice as steep."""
    torch.manual_seed(0)
    layers = {"first": nn.Linear(32, 32), "up": nn.Linear(32, 32), "act": nn.LeakyReLU(0.1)}
    model = Net(lambda m, x: m.act(m.up(m.first(x))), **layers).eval().requires_grad_(False)
    nn.init.constant_(model.up.bias, bias)
    x = signal()["x"]
    tensors = [
        ("x", "input", x),
        ("first", "intermediate", model.first(x)),
        ("act", "output", 2 * model(x)),
    ]
    records = [
        {"name": name, "role": role, "rank": rank, "tensor": tensor.numpy()}
        for rank in range(2)
        for name, role, tensor in tensors
    ]
    result = api.check(model, write_trace(tmp_path / "trace", records), threads=1)
    assert [fault[1:] for fault in faults(result)] == [("shard", proven)], result.text
    assert ("activation fits as well" in result.text) != proven


@pytest.mark.parametrize("habit", ["wrong-again", "erratic"])
def test_a_proven_fault_outlives_an_engine_that_does_not_repeat_itself(bench, toy, habit):
    model, port, inputs = tanh_blocks(bench)
    edit_weight(port, "blocks.0.up.bias", lambda bias: bias * 2)
    (planted,) = faults(bench.check(model, port, inputs))
    assert (planted[0], planted[2]) == (["blocks.0.up"], True)
    result = bench.check(model, port, inputs, **on_toy(toy, fault=habit, at="blocks.1/act"))
    assert result.exit_code == 1, result.text
    assert planted in faults(result), result.text


@pytest.mark.parametrize("wraps", [False, True], ids=["throws", "wraps"])
@pytest.mark.parametrize(
    ("kind", "setting"),
    [("Qwen2", {"max_window_layers": 28}), ("Mistral", {"sliding_window": 4096})],
)
def test_a_buffer_is_full_whatever_else_is_called_a_window(bench, kind, setting, wraps):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **setting)
    model = getattr(transformers, f"{kind}ForCausalLM")(config).eval()
    port = onnx.load(decoders.export(model, Style(buffer=16), bench.folder / "port.onnx"))
    # A mask of fixed width would say how long the buffer is.
    port.graph.input.remove(next(p for p in port.graph.input if p.name == "attention_mask"))
    port.graph.initializer.append(numpy_helper.from_array(np.ones((2, 16), int), "attention_mask"))
    if wraps:
        pass_through(port, "cache_position", "Mod", 16)
    inputs = {"input_ids": tokens(10)["input_ids"]}
    assert bench.check(model, port, inputs, decode=6).exit_code == 0
    assert "full" in doubt(bench.check(model, port, inputs, decode=10), "not-run")


def test_no_random_port_passes_that_is_wrong_or_cannot_be_compared(bench):
    def verdict(case, port):
        try:
            return bench.check(case.reference, port, case.inputs).data["verdict"]
        except api.Error as error:
            return f"refused: {error}"

    cases = [random_ports.draw(seed) for seed in range(60)]
    ports = [bench.export(case.port, case.inputs) for case in cases]
    errors = list(map(random_ports.true_error, cases, ports))
    assert sum(error is not None and error > 0.01 for error in errors) >= 30
    assert errors.count(None) >= 8
    unearned = [
        f"{case.title}; true error {error}"
        for case, port, error in zip(cases, ports, errors, strict=True)
        if (error is None or error > 0.01) and verdict(case, port) == "pass"
    ]
    twins = {case.reference.kind: case for case in cases if case.ordinary}.values()
    assert len(twins) >= 5
    healthy = {case.title: verdict(case, case.reference) for case in twins}
    assert healthy == dict.fromkeys(healthy, "pass")
    assert not unearned, "\n".join(unearned)


def two_heads(pick):
    torch.manual_seed(0)
    heads = {"a": nn.Linear(32, 8), "b": nn.Linear(32, 8)}
    return Net(lambda m, x: pick(m.a(x), m.b(x)), **heads).eval()


@pytest.mark.parametrize(
    ("named", "pick", "exit_code"),
    [
        (True, lambda a, b: (a, b), 0),
        (True, lambda a, b: (b, a), 1),
        (True, lambda a, _: (a, a.clone()), 1),
        (False, lambda a, b: (b, a), 3),
        (False, lambda a, _: (a, a.clone()), 1),
    ],
)
def test_an_output_that_holds_another_is_no_pass(bench, named, pick, exit_code):
    model = two_heads(lambda a, b: {"boxes": a, "scores": b} if named else (a, b))
    port = bench.export(two_heads(pick), signal(), output_names=["boxes", "scores"])
    result = bench.check(model, port, signal())
    assert result.exit_code == exit_code, result.text


def test_an_output_whose_equal_axes_are_exchanged_is_no_pass(tmp_path):
    model, x = mlp(), signal(4, 4, 32)["x"]
    y = model(x).detach().transpose(0, 1)
    tensors = [("x", "input", x), ("output", "output", y)]
    records = [{"name": name, "role": role, "tensor": t.numpy()} for name, role, t in tensors]
    result = api.check(model, write_trace(tmp_path / "trace", records), threads=1)
    assert result.exit_code in (1, 3), result.text
