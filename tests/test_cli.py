"""What every command shares: help, usage errors, --json, and the Python entry point."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DATA = Path(__file__).parent / "data"
DUMP = DATA / "stored.npz"


def test_help_and_version(driftline):
    assert driftline("--version").stdout.startswith("driftline 0.")
    assert "compare" in driftline("--help").stdout
    result = driftline("compare", "--help")
    assert result.returncode == 0
    assert "Examples:\n  driftline compare " in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no command given"),
        (["compar"], "unknown command `compar`"),
        (["compare", DUMP], "B is required"),
        (["compare", DUMP, DUMP, "--atol", "1"], "--atol"),
        (["compare", DUMP, DUMP, "--threads", "-1"], "out of range"),
        (["compare", DUMP, DUMP, "--precision", "int3"], "unknown precision"),
        (["inspect", "absent"], "no such file"),
        (["inspect", DUMP, "--json", "absent/report.json"], "cannot write"),
    ],
)
def test_mistakes_exit_2(driftline, arguments, message):
    result = driftline(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "help: " in result.stderr


@pytest.mark.parametrize("mistake", [[DUMP, "absent"], [DUMP], [DUMP, DUMP, "--threads", "x"]])
def test_an_error_replaces_an_earlier_report(driftline, tmp_path, mistake):
    report = tmp_path / "report.json"
    driftline("compare", DUMP, DUMP, "--json", report)
    assert json.loads(report.read_text())["verdict"] == "pass"
    driftline("compare", *mistake, "--json", report)
    assert set(json.loads(report.read_text())) == {"schema", "error"}


@pytest.mark.parametrize(
    ("given", "target"),
    [
        ("stored.npz", "stored.npz"),
        ("version1.trace", "version1.trace/manifest.json"),
        ("version1.trace/manifest.json", "version1.trace/tensors-00000.safetensors"),
    ],
)
def test_json_never_overwrites_an_input(driftline, tmp_path, given, target):
    copy = shutil.copytree(DATA, tmp_path / "data")
    assert driftline("inspect", copy / given, "--json", copy / target).returncode == 2
    assert (copy / target).read_bytes() == (DATA / target).read_bytes()


def test_json_can_take_standard_output(driftline):
    result = driftline("compare", DUMP, DUMP, "--json", "-")
    assert json.loads(result.stdout)["verdict"] == "pass"
    assert result.stderr.startswith("PASS")


def run_entry_point(driftline, binary, *arguments):
    environment = {**driftline.environment(), "DRIFTLINE_BINARY": str(binary)}
    del environment["DRIFTLINE_PYTHON"]
    command = [sys.executable, "-m", "driftline.cli", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_the_entry_point_lends_its_interpreter(driftline):
    result = run_entry_point(driftline, "/bin/sh", "-c", "echo $DRIFTLINE_PYTHON; exit 3")
    assert (result.returncode, result.stdout.strip()) == (3, sys.executable)


def test_the_entry_point_reports_a_missing_binary(driftline):
    result = run_entry_point(driftline, "absent")
    assert result.returncode == 2
    assert "cannot start driftline's native binary" in result.stderr
