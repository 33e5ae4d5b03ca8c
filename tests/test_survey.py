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


def survey_of(folder, seed, *cases):
    writers = {f"--writer={case.split('/')[0]}" for case in cases}
    return survey(
        folder, "--split=all", f"--seed={seed}", *writers, *(f"--only={c}" for c in cases)
    )


@pytest.mark.usefixtures("llama_cpp")
def test_a_joined_cache_and_a_table_that_no_input_reaches(tmp_path):
    cases = ["llama-cpp/youtu/F32", "transformers-torchscript/vision-text-dual-encoder/*"]
    assert "| all | 2 | 2 | 2 | 0 | 0 | 0 | 2 | 2 | 2 |" in survey_of(tmp_path, 0, *cases)


@pytest.mark.usefixtures("llama_cpp")
def test_the_converters_own_defects_get_their_cause_and_no_other(tmp_path):
    """MiniCPM3's cache also has another form in llama.cpp."""
    causes = {"minicpm3": "epsilon", "solar_open": "rope"}
    survey_of(tmp_path, 1, *(f"llama-cpp/{name}/F32" for name in causes))
    for name, cause in causes.items():
        report = json.loads((tmp_path / f"ports/llama-cpp/{name}/F32-1/healthy.json").read_text())
        assert [(fault["cause"], fault["proven"]) for fault in report["faults"]] == [(cause, True)]


@pytest.mark.usefixtures("llama_cpp")
def test_a_layer_that_rotates_nothing_has_interleaved_weights_too(tmp_path):
    survey_of(tmp_path, 1, "llama-cpp/smollm3/Q4_K_M")
    report = json.loads(next(tmp_path.glob("ports/*/*/*/healthy.json")).read_text())
    assert (report["verdict"], report["warnings"]) == ("pass", [])


def test_a_repair_leaves_alone_the_earlier_nodes_that_others_read(tmp_path):
    survey_of(tmp_path, 1, "transformers-torchscript/laguna/*")
    (record,) = records(tmp_path)
    assert (record["fault"]["kind"], record["mending"]) == ("scale", "edited")
    assert "with 1 edit;" in next(tmp_path.glob("ports/*/*/*/fix.txt")).read_text()
