"""A quick slice of `make survey`, run as its users run it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SLICE = [
    *("--writer", "transformers-torchscript", "--writer", "genai", "--split", "all"),
    *(f"--only=transformers-torchscript/{name}/*" for name in ("vaultgemma", "vitdet")),
    "--only=genai/qwen3_vl/fp32-cpu",
]


def survey(folder, *options):
    command = [sys.executable, "-m", "bench.survey", folder, *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


def records(folder):
    lines = (folder / "results.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines if line.endswith("}")]


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    return folder, survey(folder, *SLICE)


def test_healthy_ports_pass_and_planted_faults_are_placed(first_run):
    folder, table = first_run
    assert (folder / "misses.txt").read_text() == ""
    assert "| all | 3 | 3 | 3 | 0 | 0 | 0 | 3 | 3 | 3 |" in table


def test_an_interrupted_run_resumes(first_run, tmp_path):
    folder, table = first_run
    text = (folder / "results.jsonl").read_text()
    (tmp_path / "results.jsonl").write_text(text[: text.rindex('"status"')])
    assert survey(tmp_path, *SLICE) == table
    assert [r["case"] for r in records(tmp_path)] == [r["case"] for r in records(folder)]
    assert len(list(tmp_path.glob("ports/*/*/*"))) == 1


def test_rescoring_judges_the_stored_port(first_run, tmp_path):
    folder = shutil.copytree(first_run[0], tmp_path / "copy")
    next(folder.glob("ports/*/vitdet/*/model.onnx")).write_bytes(b"no model")
    survey(folder, "--rescore", "--only=vitdet")
    assert records(folder)[-1]["healthy"] == "refused"
    assert "refused: transformers-torchscript/vitdet" in (folder / "misses.txt").read_text()


def test_a_case_over_its_limit_is_recorded_and_the_run_goes_on(tmp_path):
    survey(tmp_path, "--writer=transformers-torchscript", "--size=2", "--gigabytes=0.001")
    assert [r["reason"] for r in records(tmp_path)] == ["it took over 0.001 GB"] * 2


@pytest.mark.usefixtures("llama_cpp")
def test_a_joined_cache_and_a_table_that_no_input_reaches(tmp_path):
    cases = ["llama-cpp/youtu/F32", "transformers-torchscript/vision-text-dual-encoder/*"]
    words = [w for case in cases for w in ("--only", case, "--writer", case.split("/")[0])]
    assert "| all | 2 | 2 | 2 | 0 | 0 | 0 | 2 | 2 | 2 |" in survey(tmp_path, "--split=all", *words)
