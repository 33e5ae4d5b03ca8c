"""GGUF files, in the llama.cpp that is on PATH."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import pre_tokenizers

import driftline as api
from ports import faults
from testkit.corpus import generation, gguf_ports
from testkit.corpus.architecture import load

needs_llama_cpp = pytest.mark.usefixtures("llama_cpp")


@pytest.fixture(scope="module")
def model():
    return load(generation.GGUF_ARCHITECTURES["llama"])


@pytest.fixture
def check(bench, model):
    def run(kind, fault="", **options):
        port = gguf_ports.write(model, bench.folder / "port.gguf", kind, fault)
        return api.check(model, port, threads=1, **options)

    return run


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0", "Q4_K_M"])
def test_a_healthy_file_passes_with_its_cost(check, kind):
    result = check(kind, decode=16, layers=2 if kind == "F16" else None)
    assert (result.exit_code, result.data["coverage"]["steps"]) == (0, 16), result
    assert (result.data["outputs"][0]["error"] > 0.05) == (kind == "Q4_K_M")
    assert not result.data["warnings"]


@needs_llama_cpp
@pytest.mark.parametrize("fault", gguf_ports.FAULTS)
def test_a_fault_is_found_under_four_bit_weights(check, fault):
    result = check("Q4_K_M", fault)
    ((modules, cause, proven),) = faults(result)
    assert (cause, set(modules), proven) == (
        gguf_ports.FAULTS[fault][0],
        set(gguf_ports.FAULTS[fault][1]),
        True,
    )
    assert ("the GGUF's llama." in result.text) == (cause != "weights")
    assert ("permutation" in result.data["faults"][0]["parameters"]) == (cause == "weights")


@needs_llama_cpp
def test_a_setting_that_stops_the_load_is_a_fault(check):
    result = check("F32", "head-count")
    assert (result.exit_code, faults(result)) == (1, [([""], "head-mapping", False)])


@needs_llama_cpp
def test_token_ids_are_compared_and_prompts_taken_in_turn(bench):
    words = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokenizer = transformers.GPT2Tokenizer({w: i for i, w in enumerate(words)}, [("t", "h")])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=len(words))
    model = transformers.LlamaForCausalLM(config)
    for part in (model, tokenizer):
        part.save_pretrained(bench.folder / "reference")
    (bench.folder / "prompts.txt").write_text("the first\nand another\n")
    for fault, expected in (("", []), ("bos-added", [([""], "preprocessing", True)])):
        port = gguf_ports.write(model, bench.folder / "port.gguf", "F32", fault, tokenizer)
        result = api.check(bench.folder / "reference", port, bench.folder / "prompts.txt")
        assert (faults(result), result.data["coverage"]["trials"]) == (expected, 1), result


@needs_llama_cpp
def test_bench_times_a_file(driftline, model, tmp_path):
    port = gguf_ports.write(model, tmp_path / "model.gguf")
    quick = ["--tokens", 3, "--warmup", 1, "--iterations", 6, "--threads", 1]
    result = driftline("bench", port, *quick)
    assert result.returncode == 0, result.stderr
    (row,) = result.json["models"]
    assert row["size"]["median"] == port.stat().st_size
    for metric in ("memory", "setup", "prefill", "per-token", "latency"):
        assert row[metric]["median"] > 0, metric


@needs_llama_cpp
def test_a_capture_holds_the_logits_and_passes_a_check(bench, driftline, model, tmp_path):
    reference, trace = tmp_path / "reference", tmp_path / "t.trace"
    model.save_pretrained(reference)
    port = gguf_ports.write(model, tmp_path / "model.gguf")
    result = driftline("capture", port, "--reference", reference, "-o", trace, "--threads", 1)
    assert result.returncode == 0, result.stderr
    entries = json.loads((trace / "manifest.json").read_text())["tensors"]

    def first(name):
        entry = next(entry for entry in entries if entry["name"] == name)
        return load_file(trace / entry["file"])[entry.get("key", name)]

    with torch.no_grad():
        expected = model(first("input_ids").long().view(1, -1)).logits
    assert (first("logits").view_as(expected) - expected).norm() < 0.01 * expected.norm()
    checked = api.check(reference, trace, threads=1)
    assert checked.exit_code == 0, checked.text


@needs_llama_cpp
def test_a_capture_makes_up_the_inputs_that_it_is_not_given(driftline, model, tmp_path):
    port = gguf_ports.write(model, tmp_path / "model.gguf")
    assert driftline("capture", port, "-o", tmp_path / "t.trace", "--threads", 1).returncode == 0
    checked = api.check(model, tmp_path / "t.trace", threads=1)
    assert checked.exit_code == 0, checked.text


def test_a_missing_llama_cpp_is_named(check, bench):
    with pytest.raises(api.Error, match=r"has no llama\.h"):
        check("F32", llama_cpp=bench.folder)


def test_a_truncated_file_is_refused_before_anything_runs(driftline, model, tmp_path):
    whole = gguf_ports.write(model, tmp_path / "whole.gguf").read_bytes()
    for length in [0, len(whole) - 64, *random.Random(0).sample(range(3000), 12)]:
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        result = driftline("check", "unused.py:reference", tmp_path / "cut.gguf")
        assert result.returncode == 2
        assert "cut.gguf" in result.json["error"]["where"]
