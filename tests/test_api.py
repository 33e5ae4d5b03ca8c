"""The Python API, on models and tensors in memory."""

import copy
import html
import json
import re
import subprocess
import sys
import types
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn

import driftline as api
from driftline.testing import assert_faithful
from ports import Net, llama, mlp, signal, tokens
from testkit.pipelines import vocabulary


class Pair(nn.Module):
    """Its inputs have one shape, so only their names keep them apart."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = nn.Linear(16, 16)

    def forward(self, first, unused=None, second=None):
        return self.mix(first).tanh() - second


def seen_by(model):
    """A list that gets the keyword arguments of each call."""
    calls = []
    model.register_forward_pre_hook(lambda _, __, named: calls.append(named), with_kwargs=True)
    return calls


A, B = torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(2))
FORMS = {
    "dict": {"second": B, "first": A, "unused": None},
    "tuple": (A, None, B),
    "keywords-last": [A, {"second": B}],
    "arrays": {"first": A.numpy().astype(">f4"), "second": np.asfortranarray(B.double())},
    "lists": {"first": A.tolist(), "second": B.tolist()},
    "views": {"first": A.t().contiguous().t().requires_grad_(), "second": B},
}


@pytest.fixture
def pair(bench):
    """A model, its export with names that say nothing, and the calls that the model gets."""
    model, path = Pair().eval(), bench.folder / "pair.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (A, None, B), path, input_names=["a", "b"], dynamo=False)
    return model, path, seen_by(model)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_inputs_reaches_the_right_arguments(pair, form):
    model, path, calls = pair
    assert api.check(model, path, FORMS[form], threads=1).verdict == "pass"
    assert torch.equal(calls[0]["first"], A) and torch.equal(calls[0]["second"], B)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((A, None, B, B), "cannot tell the names of 4 inputs"),
        ((A, {"first": A}), "`first` is given twice"),
        ({"first": A, "second": "text"}, "`second` is not a dense tensor"),
        ({"first": A, "second": B, "use_cache": False}, "`use_cache` is not a dense tensor"),
        ({"first": A.to(torch.complex64)}, "found torch.complex64"),
        ({"first": [[1.0], [1.0, 2.0]]}, "`first` is not a dense tensor"),
        ({"frist": A}, "did you mean `first`"),
        ({}, "the inputs are empty"),
        ("The capital of France is", "put prompts in a list"),
        (["a\0b"], "NUL"),
        (["a" * 200_000], "too long for a command line"),
    ],
)
def test_inputs_that_cannot_be_used_say_why(pair, inputs, message):
    with pytest.raises(api.Error, match=message):
        api.check(*pair[:2], inputs, threads=1)


def test_arguments_of_the_wrong_kind_say_why(pair, monkeypatch):
    model, path, _ = pair
    with pytest.raises(api.Error, match=r"driftline\.record"):
        api.check(model, model, A)
    with pytest.raises(api.Error, match=r"expected a torch\.nn\.Module, found function"):
        api.check(lambda x: x, path, A)
    with pytest.raises(api.Error, match="--max-lk"):
        api.check(model, path, FORMS["dict"], max_lk=1)
    monkeypatch.setenv("DRIFTLINE_BINARY", str(path.parent / "absent"))
    with pytest.raises(api.Error, match="cannot start"):
        api.check(model, path, FORMS["dict"])


def test_a_fault_is_typed_and_the_result_is_false(bench):
    port = bench.export(mlp(nn.ReLU(), layers=1), signal())
    report = bench.folder / "report.json"
    result = api.check(mlp(layers=1), port, signal()["x"], threads=1, json=report)
    assert (result.verdict, result.exit_code, bool(result)) == ("fail", 1, False)
    (fault,) = result.faults
    assert (fault.modules, fault.cause, fault.proven) == (["blocks.0.act"], "activation", True)
    assert fault.error > fault.floor and result.outputs[0].error > 0.01
    assert result.coverage.compared > 0 and result.headline in repr(result)
    assert str(result) == result.text and json.loads(report.read_text()) == result.data


def test_assert_faithful_passes_only_a_pass(bench):
    model, x = mlp(layers=1), signal()
    assert assert_faithful(model, bench.export(model, x), x, threads=1).verdict == "pass"
    with pytest.raises(AssertionError, match=r"(?s)^FAIL.*blocks\.0\.act"):
        assert_faithful(model, bench.export(mlp(nn.ReLU(), layers=1), x), x, threads=1)
    noisy = Net(lambda m, x: m.a(x) + torch.randn_like(x), a=nn.Linear(32, 32))
    with pytest.raises(AssertionError, match=r"^INCONCLUSIVE"):
        assert_faithful(noisy, bench.export(noisy, x), x, threads=1)
    with pytest.raises(api.Error):
        assert_faithful(model, bench.folder / "absent.onnx", x)


def test_the_module_and_pytorch_are_left_as_they_were(bench):
    model = Net(lambda m, x: m.drop(m.norm(x)), norm=nn.BatchNorm1d(19), drop=nn.Dropout())
    port = bench.export(model.eval(), signal())
    before = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    assert api.check(model, port, signal(), threads=1)
    assert all(part.training and not part._forward_hooks for part in model.modules())
    assert all(torch.equal(t, before[0][name]) for name, t in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), before[1]) and torch.is_grad_enabled()


def test_prompts_use_the_tokenizer_that_is_given_or_that_the_module_came_with(bench):
    tokenizer = transformers.GPT2Tokenizer(**vocabulary.byte_level())
    model = llama()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    free = {name: {0: "rows", 1: "tokens"} for name in tokens()}
    port = bench.export(model, tokens(), dynamic_axes=free)
    with pytest.raises(api.Error, match="no preprocessor"):
        api.check(model, port, ["what is this"])
    for part in (model, tokenizer):
        part.save_pretrained(bench.folder / "saved")
    loaded = transformers.LlamaForCausalLM.from_pretrained(bench.folder / "saved")
    for reference, given, prompt in ((model, tokenizer, "--json"), (loaded, None, "[a, b]\nc")):
        calls = seen_by(reference)
        assert api.check(reference, port, [prompt], tokenizer=given, threads=1)
        assert calls[0]["input_ids"].tolist() == [tokenizer(prompt)["input_ids"]]


def test_an_export_in_memory_is_converted_tuned_and_resumed(bench):
    model, rows = mlp(layers=1), signal(64, 3, 32)["x"]
    program = torch.onnx.export(model, (rows,), dynamic_shapes=[{0: "rows"}], verbose=False)
    small = api.convert(program, bench.folder / "small.onnx", "int8-static", inputs=rows.numpy())
    assert small and small.bytes == small.output.stat().st_size
    assert {layer.precision for layer in small.layers} == {"int8-static"}
    assert small.notes == ["calibrated on 64 inputs"]

    out = bench.folder / "tuned.onnx"
    terms = {"objective": "size", "max_error": 0.01, "precision": ["fp16"], "threads": 1}
    result = api.tune(model, program, out, rows, **terms)
    assert result.qualified and result.output == out and result.winner in result.frontier
    assert (result.winner.precision, result.winner.bytes) == ("fp16", out.stat().st_size)
    assert 0 < result.winner.error < 0.01
    assert api.tune(model, program, out, rows, **terms).data["resumed"] > 0
    with pytest.raises(api.Error, match="under another"):
        api.tune(model, program, out, rows + 1, **terms)
    assert api.check(model, onnx.load(out), rows, threads=1)


def test_runs_in_memory_are_compared_in_their_order(bench):
    run = {name: signal(4, 32)["x"].roll(index) for index, name in enumerate("zyx")}
    assert api.compare(run, {name: t.bfloat16() for name, t in run.items()})
    wrong = {"z": run["z"].numpy(), "y": 2 * run["y"], "x": 2 * run["x"]}
    (fault,) = api.compare(run, wrong).faults
    assert (fault.modules, fault.cause) == (["y"], "scale")


def test_arrays_are_compared_without_pytorch(bench):
    script = (
        "import sys, numpy, driftline; x = numpy.arange(9.0);"
        "print(driftline.compare(x, x).verdict, 'torch' in sys.modules)"
    )
    folder = Path(api.__file__).parent.parent
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert done.stdout == "pass False\n", done.stderr


def test_a_notebook_gets_the_page_in_a_sandbox_and_names_stay_text(bench, monkeypatch):
    name, x = '"><script>alert(1)</script>', signal(4, 32)["x"]
    runs = {"a": x, "b": x.flip(0), name: x.flip(1)}, {"a": x, "b": x.flip(0), name: 2 * x.flip(1)}
    plain = api.compare(*runs)
    assert name in plain.text and plain._repr_html_() == f"<pre>{html.escape(plain.text)}</pre>"
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    shown = api.compare(*runs)
    frame = re.fullmatch(
        r'<iframe [^<>]*sandbox="allow-scripts" srcdoc="([^"<>]*)"[^<>]*></iframe>',
        shown._repr_html_(),
    )
    assert html.unescape(frame[1]) == '<base href="about:srcdoc">' + shown.html
    assert "<html" in shown.html and name not in shown.html
