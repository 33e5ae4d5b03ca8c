"""`--engine vllm`, in a third party's build for the CPU. Only `make test-vllm` runs these."""

import subprocess

import pytest
import torch
from live_cases import CommandCases, KeptServerCases, assert_passes

import driftline as api
from testkit.servers import live, models
from testkit.servers.resident import Resident

ENGINE = "vllm"
RECORD = """
import sys, driftline, vllm
llm = vllm.LLM(sys.argv[1], enforce_eager=True, skip_tokenizer_init=True, max_model_len=64,
               kv_cache_memory_bytes=1 << 26)
llm.apply_model(lambda model: driftline.record(model, sys.argv[2]) and None)
prompts = [{"prompt_token_ids": [5, 9, 27, 81, 3]}, {"prompt_token_ids": [7, 49, 87]}]
llm.generate(prompts, vllm.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))
"""


@pytest.fixture
def quantized():
    """This build has no kernel for FP8's static scales."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this build of vLLM has its quantized kernels only for AVX-512")
    return "awq"


class TestVllm(KeptServerCases):
    def test_a_recording_has_each_steps_logits(self, resident, tmp_path):
        folder = models.written("llama", resident.folder)
        (tmp_path / "recording.py").write_text(RECORD)
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        words = [resident.python, tmp_path / "recording.py", folder, tmp_path / "run"]
        resident.plant("")
        subprocess.run(words, env=variables, check=True)
        result = api.check(folder, tmp_path / "run", threads=1, max_kl=0.01)
        assert_passes(result)
        assert (result.data["coverage"]["steps"], result.data["coverage"]["unmatched"]) == (3, [])


def test_a_fault_of_the_real_mode_names_its_setting(monkeypatch):
    monkeypatch.setenv("FAULT_WHEN_COMPILED", "1")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    with Resident(ENGINE, compiles=True) as resident:
        result = live.Checker(resident, "small")(engine_option={})
    assert [(f["cause"], f["passes"]) for f in result.data["faults"]] == [
        ("optimizer", ["torch.compile"])
    ], result.text
    assert "--engine-option enforce_eager=true" in result.text


class TestCommand(CommandCases):
    engine = ENGINE
