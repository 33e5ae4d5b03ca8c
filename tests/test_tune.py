"""`tune` on ONNX files: the search, its honest answers, contracts and the ledger."""

import csv
import json
import resource
import shlex
import signal as signals
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import driftline as api
from conftest import ROOT
from ports import Net, edit_weight, llama, mlp, signal
from testkit import hub_export

QUICK = {"threads": 1, "warmup": 1, "iterations": 3}


def uneven():
    """Four branches of one size. The output feels the first 30 times as much as the others."""
    torch.manual_seed(0)
    parts = {name: nn.Linear(64, 64) for name in "abcd"}
    return Net(lambda m, x: 30 * m.a(x) + m.b(x) + m.c(x) + m.d(x), **parts).eval()


@dataclass
class Job:
    model: nn.Module
    source: Path
    inputs: Path
    out: Path

    @classmethod
    def of(cls, bench, model, inputs):
        port = bench.export(model, inputs, dynamic_axes={"x": {0: "batch"}})
        return cls(model, *bench.save(port, inputs), bench.folder / "out.onnx")

    @property
    def ledger(self):
        return Path(f"{self.out}.ledger")

    def tune(self, objective="size", **options):
        options = {"inputs": self.inputs, **QUICK, **options}
        return api.tune(self.model, self.source, self.out, objective=objective, **options)

    def fresh_error(self):
        x = torch.randn(200, 5, 64, generator=torch.Generator().manual_seed(9))
        expected = self.model(x).detach().numpy()
        found = onnxruntime.InferenceSession(self.out).run(None, {"x": x.numpy()})[0]
        return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture
def job(bench):
    return Job.of(bench, uneven(), signal(64, 5, 64))


def winner(result):
    return result.data["attempts"][result.data["winner"]]


def command(tmp_path, body):
    """A test whose script sees the model's path as `model`."""
    script = tmp_path / "test.py"
    script.write_text(f"import os, sys, time\nmodel = sys.argv[1]\n{body}\n")
    return shlex.join([sys.executable, "-S", str(script), "{}"])


def test_it_narrows_the_layers_that_matter_least(job, driftline, tmp_path):
    files = {name: tmp_path / f"table.{name}" for name in ("markdown", "csv", "html")}
    result = job.tune(max_error=0.02, **files)
    assert (result.exit_code, result.data["qualified"]) == (0, True)
    best, attempts = winner(result), result.data["attempts"]
    assert (best["precision"], best["layers"]) == ("block8", dict.fromkeys("bcd", "block4"))
    assert best["bytes"] == job.out.stat().st_size
    assert job.fresh_error() < 0.02
    assert (attempts[-1]["set"], attempts[-1]["parent"]) == (1, best["number"])
    for attempt in attempts[1:]:
        parent = attempts[attempt["parent"]]
        assert sum(attempt[key] != parent[key] for key in ("precision", "layers")) <= 1
        assert attempt["mismatch"] or attempt["passed"]
    assert "no bf16 kernels" in result.data["not_run"]["bf16"]
    assert {"contract hash", "checkpoint", "machine", "seed", "check"} < set(
        result.data["baseline"]
    )
    sizes = [attempts[number]["bytes"] for number in result.data["frontier"]]
    assert best["bytes"] in sizes
    assert sizes == sorted(sizes, reverse=True)

    rows = list(csv.DictReader(files["csv"].open(newline="")))
    assert int(rows[best["number"]]["bytes"]) == best["bytes"]
    assert f"| {best['number']} | {best['parent']} | " in files["markdown"].read_text()
    assert "<svg" in files["html"].read_text()
    stored = driftline("inspect", job.ledger).json["attempts"]
    assert [a["digest"] for a in stored] == [a["digest"] for a in attempts]
    assert not list(tmp_path.glob(".*"))


def test_an_impossible_gate_fails_and_leaves_nothing(bench):
    job = Job.of(bench, mlp(), signal())
    result = job.tune(max_error=1e-12)
    assert result.exit_code == 1
    assert "baseline itself misses" in result.data["headline"]
    assert len(result.data["attempts"]) == 1
    assert not job.out.exists()
    assert not job.ledger.exists()


def test_a_gate_that_only_the_original_meets_gives_the_original(job):
    result = job.tune(max_error=1e-6)
    assert (result.exit_code, result.data["winner"]) == (0, 0)
    assert job.out.read_bytes() == job.source.read_bytes()


def test_a_faulty_baseline_is_not_buried_by_a_loose_gate(bench):
    model, inputs = mlp(), signal()
    port = bench.export(model, inputs)
    edit_weight(port, "blocks.1.up.bias", lambda bias: bias * 2)
    job = Job(model, *bench.save(port, inputs), bench.folder / "out.onnx")
    result = job.tune(max_error=0.9)
    assert result.exit_code == 1
    assert result.data["faults"][0]["modules"] == ["blocks.1.up"]
    assert not result.data["attempts"]
    assert not job.out.exists()


def test_what_cannot_run_here_is_said(job):
    result = job.tune(max_error=0.1, precision="bf16")
    assert (result.exit_code, result.data["winner"]) == (0, 0)
    assert "no bf16 kernels" in result.text
    job.ledger.unlink()
    for options, message in [
        ({"max_error": 0.1, "precision": "fp8"}, "`fp8` is not supported"),
        ({"max_error": 0.1, "objective": "device-memory"}, "no device memory"),
        ({"max_kl": 0.1}, "need an output of logits"),
        ({}, "needs a contract"),
    ]:
        with pytest.raises(api.Error, match=message):
            job.tune(**options)


def test_a_request_that_changes_nothing_is_dropped(job):
    result = job.tune(max_error=0.1, keep_fp32="*")
    assert result.data["winner"] == 0
    assert "no layer" in result.data["not_run"]["block4"]


def test_the_users_test_decides_and_sees_whole_files(job, tmp_path):
    body = "sys.exit('too <small>' if os.path.getsize(model) < 16000 else 0)"
    result = job.tune(test=command(tmp_path, body), html=tmp_path / "page.html")
    assert 16000 <= job.out.stat().st_size < 18500
    assert any("too <small>" in attempt["failure"] for attempt in result.data["attempts"])
    assert "<small>" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("objective", ["latency", "throughput", "setup", "memory"])
def test_only_what_passed_is_timed_and_only_a_real_gain_wins(job, objective):
    result = job.tune(objective, max_error=0.02, precision=["int8", "block4"])
    assert result.exit_code == 0
    assert all(attempt["passed"] for attempt in result.data["attempts"] if attempt["cost"])
    better = "higher" if objective == "throughput" else "lower"
    assert result.data["winner"] == 0 or winner(result)["cost"]["outcome"] == better
    assert job.fresh_error() < 0.02


def test_a_winner_that_fails_on_unseen_inputs_is_replaced(bench):
    """Static ranges are fitted to the search's samples, and one of the others is far outside."""
    inputs = signal(8, 5, 64)
    for row in range(8):
        larger = {"x": inputs["x"].clone()}
        larger["x"][row] *= 8
        job = Job.of(bench, uneven(), larger)
        job.ledger.unlink(missing_ok=True)
        result = job.tune(max_error=0.1, precision=["int8-static", "fp16"])
        unseen = [(a["set"], a["passed"]) for a in result.data["attempts"] if a["set"] > 0]
        if not unseen[0][1]:
            break
    assert unseen == [(1, False), (2, True)]
    assert result.data["qualified"]
    assert winner(result)["effective"] != "4 int8-static"


def test_made_up_inputs_leave_a_decoder_unqualified(bench, tmp_path):
    model = llama(attn_implementation="eager")
    hub_export.export_decoder(model, tmp_path / "decoder.onnx")
    job = Job(model, tmp_path / "decoder.onnx", None, tmp_path / "out.onnx")
    result = job.tune(max_kl=0.01, samples=3, precision="block8", tokens=2)
    assert (result.exit_code, result.data["qualified"]) == (0, False)
    assert "unqualified" in result.data["headline"]
    assert api.check(model, job.out, threads=1, max_kl=0.01).exit_code == 0


def test_a_ledger_refuses_other_terms_and_edits(job, tmp_path):
    first = job.tune(max_error=0.02, precision="block8")
    before = job.ledger.read_bytes()
    again = job.tune(max_error=0.02, precision="block8")
    assert again.data["attempts"] == first.data["attempts"]
    assert job.ledger.read_bytes() == before
    np.savez(tmp_path / "other.npz", x=signal(60, 5, 64)["x"].numpy())
    for change, name in [
        ({"max_error": 0.03}, "contract"),
        ({"seed": 1}, "seed"),
        ({"inputs": tmp_path / "other.npz"}, "set of inputs"),
    ]:
        with pytest.raises(api.Error, match=f"under another {name}"):
            job.tune(**{"max_error": 0.02, "precision": "block8", **change})
    job.model.a.weight.data[0, 0] += 1
    with pytest.raises(api.Error, match="under another checkpoint"):
        job.tune(max_error=0.02, precision="block8")
    job.ledger.write_bytes(before.replace(b"at most 0.02", b"at most 0.03"))
    with pytest.raises(api.Error, match="damaged or edited"):
        job.tune(max_error=0.03, precision="block8")
    with pytest.raises(api.Error, match="not a ledger"):
        job.tune(max_error=0.02, ledger=tmp_path / "other.npz")
    assert np.load(tmp_path / "other.npz")["x"].shape == (60, 5, 64)


def test_a_spent_budget_gives_the_original_and_the_search_goes_on_later(job):
    short = job.tune(max_error=0.02, budget=0.001)
    assert (short.exit_code, short.data["winner"]) == (0, 0)
    assert short.data["not_run"]["block4"] == "the budget ran out"
    assert job.tune(max_error=0.02).data["winner"] > 0


def test_a_killed_run_and_a_full_disk_resume_without_repeating(job, driftline, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.ModuleDict):\n"
        "    def forward(m, x): return 30 * m.a(x) + m.b(x) + m.c(x) + m.d(x)\n"
        "def build():\n"
        "    torch.manual_seed(0)\n"
        "    return Net({name: torch.nn.Linear(64, 64) for name in 'abcd'})\n"
    )
    log, hold = tmp_path / "tested", tmp_path / "hold"
    test = command(
        tmp_path,
        f"open({str(log)!r}, 'a').write('.')\n"
        f"while os.path.exists({str(hold)!r}) and os.path.getsize({str(log)!r}) > 2:\n"
        "    time.sleep(0.01)",
    )
    words = ["tune", f"{tmp_path}/net.py:build", job.source, "--inputs", job.inputs, "-o", job.out]
    words += ["--objective", "size", "--max-error", "0.02", "--test", test, "--threads", "1"]
    hold.touch()
    with subprocess.Popen([driftline.binary, *words], env=driftline.environment()) as process:
        while process.poll() is None and (not log.exists() or log.stat().st_size < 3):
            time.sleep(0.01)
        assert "another run" in driftline(*words).json["error"]["what"]
        process.send_signal(signals.SIGKILL)
    hold.unlink()
    kept = job.ledger.read_bytes()
    assert not job.out.exists()

    def fill_disk():
        signals.signal(signals.SIGXFSZ, signals.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(kept) + 100,) * 2)

    environment = driftline.environment()
    full = subprocess.run(
        [driftline.binary, *words], env=environment, preexec_fn=fill_disk, check=False
    )
    assert full.returncode == 2
    job.ledger.write_bytes(job.ledger.read_bytes() + b'{"key":"attempt 0 cut sh')

    result = driftline(*words)
    assert (result.returncode, result.json["resumed"]) == (0, kept.count(b'"key":"attempt'))
    assert job.ledger.read_bytes().startswith(kept)
    tested = [a for a in result.json["attempts"] if a["set"] == 0 and a["passed"]]
    assert log.stat().st_size == len(tested) + 1  # the one that was under way ran twice
    assert all(json.loads(line) for line in job.ledger.read_text().splitlines())
    assert not list(tmp_path.glob(".*"))


def test_a_version_1_ledger_is_read(driftline):
    result = driftline("inspect", ROOT / "tests/data/version1.ledger")
    assert [a["change"] for a in result.json["attempts"]][:2] == ["baseline", "precision block8"]


def test_a_contract_file_gives_limits_inputs_and_a_test(job, tmp_path):
    contract = tmp_path / "contract.toml"
    test = shlex.split(command(tmp_path, "sys.exit(model.endswith('a; b.onnx'))"))
    lines = [
        "version = 1",
        "Max-Error = 0.02",
        'inputs = "inputs.npz"',
        f"test = {json.dumps(test)}",
    ]
    contract.write_bytes(b"\xef\xbb\xbf" + "\r\n".join(lines).encode())
    api.convert(job.source, job.out, "block4")
    loosened = api.check(job.model, job.out, contract=contract, max_error=0.5)
    assert "over --max-error 0.02" in loosened.data["headline"]
    assert "the test passed" in api.check(job.model, job.source, contract=contract).data["notes"]
    refused = api.check(job.model, job.source.rename(tmp_path / "a; b.onnx"), contract=contract)
    assert refused.exit_code == 1
    assert "the test exited with status 1" in refused.data["headline"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_k = 0.1", "unknown key `max_k`"),
        ("max_kl = '0.1'", "not a number"),
        ("max_kl = 0,1", "not valid TOML"),
        ("min_top1 = 95", "out of range"),
        ("max_kl = nan", "out of range"),
        ("seed = 1", "asks for nothing"),
        ("version = 2", "later version"),
        ("test = 'run {} | grep ok'", "needs a shell"),
        ("a" + ".a" * 5000 + " = 1", "nested too deeply"),
    ],
)
def test_a_bad_contract_is_named(driftline, tmp_path, text, message):
    (tmp_path / "contract.toml").write_text(text)
    result = driftline("check", "reference", "port.onnx", "--contract", tmp_path / "contract.toml")
    assert result.returncode == 2
    assert message in result.json["error"]["what"]
    assert "contract.toml" in result.json["error"]["where"]
