"""A PyTorch port as a live engine: decode steps, its own cache, sweeps and crashes."""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers

import driftline as api
from ports import llama, tokens
from torch_ports import FAULTY_LAYER

PROMPT = 9
STEP = 3
AT = PROMPT + STEP - 1  # the position of the token that this step takes
LAYER = f"model.layers.{FAULTY_LAYER}"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    llama().save_pretrained(folder)
    return folder


@pytest.fixture
def port(bench, driftline, reference, monkeypatch):
    """`port("same", dtype="bfloat16")` is a `port.py:build` that calls that of torch_ports.py."""
    monkeypatch.setenv("PYTHONPATH", driftline.environment()["PYTHONPATH"])
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), ":")

    def write(name, **options):
        call = f"torch_ports.{name}({str(reference)!r}, **{options!r})"
        (bench.folder / "port.py").write_text(f"import torch_ports\n\nbuild = lambda: {call}\n")
        return f"{bench.folder}/port.py:build"

    return write


@pytest.fixture
def check(reference):
    def run(port, rows=2, **options):
        inputs = {"input_ids": tokens(PROMPT)["input_ids"][:rows]}
        return api.check(reference, port, inputs, threads=1, **options)

    return run


def assert_passes_every_step(result):
    assert (result.exit_code, result.data["coverage"]["steps"]) == (0, 8), result.text


def assert_attention_fails_at_the_step(result):
    assert result.exit_code == 1, result.text
    first = result.data["faults"][0]
    assert first["step"] == STEP, result.text
    assert any(name.startswith(f"{LAYER}.self_attn") for name in first["modules"]), result.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_same_model_passes_its_decode_steps(check, port, dtype):
    assert_passes_every_step(check(port("same", dtype=dtype), decode=8))


@pytest.mark.parametrize("fault", ["lost_value_row", "stale_position"])
def test_a_cache_fault_is_found_at_its_step(check, port, fault):
    assert_attention_fails_at_the_step(check(port(fault, at=AT), decode=8))


def test_a_port_that_keeps_its_own_cache_passes(check, port):
    assert_passes_every_step(check(port("StaticCache"), rows=1, decode=8))


def test_a_fault_in_a_ports_own_cache_is_found_at_its_step(check, port):
    assert_attention_fails_at_the_step(check(port("StaticCache", at=AT), rows=1, decode=8))


def test_a_sweep_of_a_healthy_port_passes(check, port):
    result = check(port("same"), sweep=True)
    assert result.exit_code == 0, result.text
    assert result.data["coverage"]["trials"] > 25


def test_a_sweep_finds_the_one_length_that_fails(check, port):
    result = check(port("wrong_at_one_length", length=14), decode=0, sweep=True)
    assert result.exit_code == 1, result.text
    (fault,) = result.data["faults"]
    assert fault["input"] == "14 tokens"
    assert all(name.startswith(f"{LAYER}.mlp") for name in fault["modules"]), result.text


def test_a_port_that_kills_its_process_is_a_fault(driftline, reference, port):
    result = driftline("check", reference, port("aborting"), "--threads", 1)
    assert result.returncode == 1, result.stdout + result.stderr
    assert len(result.json["faults"]) == 1


def test_a_step_that_raises_is_no_pass(check, port):
    result = check(port("raising", at=AT), decode=8)
    assert (result.exit_code, result.data["coverage"]["steps"]) == (3, STEP - 1), result.text
    (doubt,) = result.data["doubts"]
    assert doubt["cause"] == "not-run"
    assert "no free page" in doubt["summary"]


@pytest.mark.parametrize("form", ["tuples", "object"])
def test_a_cache_that_is_returned_in_any_form_is_used(check, port, form):
    assert_passes_every_step(check(port("Wrapped", form=form), decode=8))
    result = check(port("Wrapped", form=form, wrong=True), decode=8)
    assert (result.exit_code, result.data["faults"][0]["step"]) == (1, 1), result.text


def test_steps_that_never_used_the_cache_are_no_pass(check, port):
    result = check(port("Wrapped", form="none", wrong=True), decode=2)
    assert result.exit_code == 3, result.text
    assert "takes one, and returns none" in result.text


def test_two_heads_are_not_taken_for_two_tokens(reference, port):
    inputs = {"input_ids": [[5, 6], [7, 8]], "attention_mask": [[1, 1], [1, 0]]}
    inputs = {name: torch.tensor(rows) for name, rows in inputs.items()}
    result = api.check(reference, port("heads_first"), inputs, decode=0, threads=1)
    assert result.exit_code == 0, result.text


def test_a_port_runs_in_an_interpreter_that_lacks_driftline(check, bench, reference, tmp_path):
    libraries = os.pathsep.join(
        {str(Path(m.__file__).parent.parent) for m in (torch, transformers)}
    )
    other = tmp_path / "other-python"
    other.write_text(
        f'#!/bin/sh\ntouch "$0.ran"\nPYTHONPATH={libraries} exec {sys.executable} -S "$@"\n'
    )
    other.chmod(0o755)
    source = tmp_path / "plain.py"
    source.write_text(
        "from transformers import AutoModelForCausalLM as Model\n\n"
        f"build = lambda: Model.from_pretrained({str(reference)!r})\n"
    )
    result = check(f"{source}:build", decode=8, engine_python=other)
    assert_passes_every_step(result)
    assert result.data["request"]["engine"]["python"] == str(other)
    assert Path(f"{other}.ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine_option": {"a": 1}}, "takes no --engine-option"),
        ({"engine_option": "a"}, "is not KEY=VALUE"),
        ({"engine_python": "/no/such/python"}, "cannot start /no/such/python"),
    ],
)
def test_bad_engine_flags_are_refused(check, port, options, message):
    with pytest.raises(api.Error, match=message):
        check(port("same"), **options)


@pytest.mark.parametrize("factor", [1, 1.25])
def test_fused_experts_in_bf16_do_not_hide_a_fault(bench, factor):
    """They count their tokens in floats, and noise on those counts would raise the floor."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "vocab_size": 96, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        **sizes, num_experts=4, num_experts_per_tok=2, initializer_range=0.1
    )
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(bench.folder / "model")
    (bench.folder / "port.py").write_text(
        "import transformers\n"
        "def build():\n"
        f"    model = transformers.AutoModelForCausalLM.from_pretrained('{bench.folder}/model')\n"
        f"    model.model.layers[1].mlp.experts.down_proj.data *= {factor}\n"
        "    return model\n"
    )
    inputs = {"input_ids": tokens(24)["input_ids"]}
    result = api.check(bench.folder / "model", f"{bench.folder}/port.py:build", inputs, threads=1)
    blamed = [module for fault in result.faults for module in fault.modules]
    assert blamed == ([] if factor == 1 else ["model.layers.1.mlp.experts"]), result.text
    assert result.exit_code == (factor != 1), result.text
