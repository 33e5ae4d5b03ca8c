"""`check` on bad input, a broken installation, and an engine that is wrong, crashes or hangs."""

import json
import os
import signal as signals
import subprocess
import time
import venv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import driftline as package
from ports import Net, faults, llama, mlp, model_of, signal, tokens
from testkit import engine_bugs

IDENTITY = "import torch\n\ndef build():\n    return torch.nn.Identity()\n"


@pytest.fixture
def files(bench):
    (bench.folder / "model.py").write_text(IDENTITY)
    return f"{bench.folder}/model.py:build", *bench.save(bench.export(mlp(), signal()), signal())


def assert_refused(result, *words):
    assert result.returncode == 2
    assert all(word in result.stderr for word in ("error: ", "help: ", *words)), result.stderr
    assert result.json["error"]["what"]


def test_missing_and_damaged_files(driftline, files, tmp_path):
    reference, port, _ = files
    assert_refused(
        driftline("check", reference, tmp_path / "absent.onnx"), "no such file", "absent.onnx"
    )
    assert_refused(driftline("check", reference, port, "--inputs", "absent.npz"), "absent.npz")
    assert_refused(driftline("check", f"{tmp_path}/absent.py:build", port), "no such file")
    port.write_bytes(port.read_bytes()[:5000])
    assert_refused(driftline("check", reference, port), "truncated", "byte ")


def test_external_data_is_read_and_its_absence_named(bench, driftline, files):
    reference, port, inputs = files
    onnx.save(
        onnx.load(port), port, save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    assert package.check(mlp(), port, inputs).exit_code == 0
    os.truncate(bench.folder / "weights.bin", 100)
    assert_refused(driftline("check", reference, port), "truncated", "weights.bin")
    (bench.folder / "weights.bin").unlink()
    assert_refused(
        driftline("check", reference, port), "external data file is missing", "weights.bin"
    )
    model = onnx.load(port, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../model.py"
    port.write_bytes(model.SerializeToString())
    assert_refused(driftline("check", reference, port), "outside its folder")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: {"input_id": x["input_ids"]}, "did you mean `input_ids`"),
        (
            lambda x: {**x, "input_ids": x["input_ids"][:, :5]},
            r"wrong shape\n.*\[2, 13\]; found \[2, 5\]",
        ),
        (lambda x: {**x, "input_ids": x["input_ids"].float()}, "wrong dtype"),
        (lambda x: {"attention_mask": x["attention_mask"]}, "`input_ids` is missing"),
        (lambda x: {**x, "input_ids": x["input_ids"] + 1000}, "cannot run"),
    ],
)
def test_wrong_inputs(bench, edit, message):
    with pytest.raises(package.Error, match=message):
        bench.check(llama(), bench.export(llama(), tokens()), edit(tokens()))


def test_another_model_or_checkpoint_is_incomparable(bench):
    retrained = llama()
    for weight in retrained.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    for port, inputs in ((retrained, tokens()), (mlp(), signal())):
        result = bench.check(llama(), port, inputs)
        assert (result.exit_code, faults(result)) == (3, [])
        assert "another model or checkpoint" in result.text


def test_a_missing_pytorch_or_engine_is_named(driftline, files, tmp_path):
    venv.create(tmp_path / "bare")
    bare = {"DRIFTLINE_PYTHON": str(tmp_path / "bare/bin/python")}
    assert_refused(
        driftline("check", *files[:2], env=bare), "ONNX Runtime", "pip install onnxruntime"
    )
    library = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))
    assert_refused(
        driftline("check", *files[:2], "--ort-library", library, env=bare),
        "PyTorch",
        "pip install torch",
    )
    assert_refused(
        driftline("check", *files[:2], env={"DRIFTLINE_PYTHON": "absent"}), "cannot start"
    )
    with pytest.raises(package.Error, match="cannot load ONNX Runtime"):
        package.check(mlp(), files[1], ort_library=files[2])


def test_remote_code_runs_only_when_trusted(bench):
    folder = bench.folder / "custom"
    llama().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "custom", "architectures": ["Custom"]}
    config["auto_map"] = {"AutoConfig": "code.CustomConfig", "AutoModelForCausalLM": "code.Custom"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "code.py").write_text(
        "import pathlib\nimport transformers\n"
        f"pathlib.Path({str(bench.folder / 'ran')!r}).touch()\n"
        "class CustomConfig(transformers.LlamaConfig):\n    model_type = 'custom'\n"
        "class Custom(transformers.LlamaForCausalLM):\n    config_class = CustomConfig\n"
    )
    with pytest.raises(package.Error, match="--trust-remote-code"):
        bench.check(folder, llama(), tokens())
    assert not (bench.folder / "ran").exists()
    assert bench.check(folder, llama(), tokens(), trust_remote_code=True).exit_code == 0


def test_outputs_never_replace_inputs(driftline, files):
    reference, port, _ = files
    before = port.read_bytes()
    assert driftline("check", reference, port, "--json", port).returncode == 2
    assert driftline("check", reference, port, "--reproducer", port.parent).returncode == 2
    assert port.read_bytes() == before


def test_names_from_a_model_cannot_drive_the_terminal(bench):
    port = model_of([helper.make_node("Sin", ["x"], ["y"], "evil\x1b[2J\n")], signal())
    result = bench.check(Net(lambda _, x: x.exp()), port, signal())
    assert "evil\\x1b[2J\\x0a" in result.text
    assert result.data["faults"][0]["node"] == "evil\x1b[2J\n"


@pytest.mark.parametrize("case", engine_bugs.CASES, ids=lambda case: case.name)
def test_the_engine_is_blamed_exactly_when_its_release_has_the_bug(bench, case):
    case.write(bench.folder)
    port, inputs = bench.folder / "model.onnx", bench.folder / "inputs.npz"
    feeds = dict(np.load(inputs))
    expected = case.factory()(**{k: torch.from_numpy(v) for k, v in feeds.items()}).detach()
    actual = onnxruntime.InferenceSession(port).run(None, feeds)[0]
    result = package.check(case.factory(), port, inputs)
    if np.allclose(actual, expected, atol=1e-4):
        assert result.exit_code == 0
    else:
        assert [(cause, proven) for _, cause, proven in faults(result)] == [(case.cause, True)]
        assert case.culprit in result.text


@pytest.fixture
def endless(bench, driftline):
    """Starts a check whose engine never returns; gives the process, its workers and its files."""
    number, flag, carried = (
        helper.make_tensor_value_info(n, t, s)
        for n, t, s in (("i", 7, []), ("on", 9, []), ("a", 1, None))
    )
    steps = [helper.make_node("Sin", ["a"], ["b"]), helper.make_node("Identity", ["on"], ["still"])]
    results = [
        helper.make_tensor_value_info("still", 9, []),
        helper.make_tensor_value_info("b", 1, None),
    ]
    body = helper.make_graph(steps, "body", [number, flag, carried], results)
    nodes = [
        helper.make_node("Neg", ["x"], ["n"]),
        helper.make_node("Loop", ["count", "", "n"], ["y"], "spin", body=body),
    ]
    port, _ = bench.save(
        model_of(nodes, signal(), [numpy_helper.from_array(np.array(2**60), "count")]), {}
    )
    (bench.folder / "model.py").write_text(IDENTITY)
    scratch = bench.folder / "scratch"
    scratch.mkdir()
    command = [
        driftline.binary,
        "check",
        f"{bench.folder}/model.py:build",
        port,
        "--json",
        scratch / "report.json",
    ]
    started = []

    def start(*options):
        environment = {**driftline.environment(), "TMPDIR": str(scratch)}
        started.append(
            subprocess.Popen([*command, *options], env=environment, stdout=subprocess.DEVNULL)
        )
        return started[0], scratch

    yield start
    started[0].kill()


def workers(process):
    """The command's children once both are up, by whether they are the engine."""
    for _ in range(3000):
        lists = Path(f"/proc/{process.pid}/task").glob("*/children")
        children = [int(pid) for listed in lists for pid in listed.read_text().split()]
        found = {b"--serve" in Path(f"/proc/{pid}/cmdline").read_bytes(): pid for pid in children}
        if len(found) == 2:
            return found
        time.sleep(0.02)
    raise AssertionError("the workers did not start")


def test_a_hang_is_reported_with_its_node(endless):
    process, scratch = endless("--timeout", "3")
    assert process.wait(120) == 1
    fault = json.loads((scratch / "report.json").read_text())["faults"][0]
    assert (fault["node"], fault["cause"]) == ("spin", "kernel")
    assert "hung" in fault["summary"]


def test_a_crash_is_a_finding(endless):
    process, scratch = endless("--timeout", "3")
    os.kill(workers(process)[True], signals.SIGSEGV)
    assert process.wait(120) == 1
    assert "crashed" in json.loads((scratch / "report.json").read_text())["headline"]


def test_ctrl_c_leaves_no_process_and_no_file(endless):
    process, scratch = endless()
    children = workers(process).values()
    process.send_signal(signals.SIGINT)
    assert process.wait(60) == -signals.SIGINT
    assert not any(Path(f"/proc/{pid}").exists() for pid in children)
    assert list(scratch.iterdir()) == []


def test_a_config_that_cannot_be_read_is_named_on_either_side(bench):
    model, saved = llama(), bench.folder / "saved"
    model.save_pretrained(saved)
    port, config = bench.export(model, tokens()), (saved / "config.json").read_text()
    (bench.folder / "config.json").write_text("// mine\n" + config)
    assert "no setting can be read" in bench.check(saved, port, tokens()).warnings[0]
    (saved / "config.json").write_text(config, encoding="utf-8-sig")
    with pytest.raises(package.Error, match=r"config\.json.*BOM"):
        bench.check(saved, port, tokens())
