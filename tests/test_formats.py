"""Files from each format's real writer, read back through `inspect` and `compare`."""

import io
import json
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from polygraphy.comparator import IterationResult, RunResults
from polygraphy.json import save_json
from safetensors.torch import save_file

from dumps import write_trace

DATA = Path(__file__).parent / "data"
ARRAY = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 5


def npy_bytes(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def safetensors_bytes(header, data=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def assert_same_values(driftline, a, b):
    result = driftline("compare", a, b)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {row["unequal"] for row in result.json["tensors"]} == {0}
    assert result.json["coverage"]["unmatched"] == []


def test_every_safetensors_type(driftline, tmp_path):
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 bool"
    names += " int64 int32 int16 int8 uint64 uint32 uint16 uint8"
    values = torch.arange(100) * 1.25
    tensors = {name: values.to(getattr(torch, name)) for name in names.split()}
    save_file(tensors, tmp_path / "typed", metadata={"engine": "tést"})
    np.savez(tmp_path / "wide", **{name: t.double().numpy() for name, t in tensors.items()})
    assert_same_values(driftline, tmp_path / "wide.npz", tmp_path / "typed")
    assert driftline("inspect", tmp_path / "typed").json["metadata"] == {"engine": "tést"}


def test_an_unpadded_header_keeps_capture_order(driftline, tmp_path):
    header = {"a": entry([24], 96, 192), "b": entry([24], 0, 96)}
    (tmp_path / "dump").write_bytes(safetensors_bytes(header, ARRAY.tobytes() * 2))
    found = driftline("inspect", tmp_path / "dump").json
    assert [(t["name"], t["max"]) for t in found["tensors"]] == [("b", 18), ("a", 18)]
    assert found["ordered"]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    "array", [np.asfortranarray(ARRAY), ARRAY.astype(">f8", order="F"), ARRAY.astype(">i2")]
)
def test_npy_orders_and_versions(driftline, tmp_path, version, array):
    np.save(tmp_path / "plain.npy", ARRAY)
    (tmp_path / "other.bin").write_bytes(npy_bytes(array, version))
    assert_same_values(driftline, tmp_path / "plain.npy", tmp_path / "other.bin")


def test_deflated_npz_larger_than_the_memory_buffer(driftline, tmp_path):
    arrays = {"a": np.arange(3_000_000) % 251, "scalar": np.float32(2), "empty": ARRAY[:0]}
    np.savez(tmp_path / "stored", **arrays)
    np.savez_compressed(tmp_path / "deflated", **arrays)
    assert_same_values(driftline, tmp_path / "stored.npz", tmp_path / "deflated.npz")


def test_zip64(driftline, tmp_path, monkeypatch):
    np.savez(tmp_path / "small", a=ARRAY, b=-ARRAY)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    np.savez(tmp_path / "wide", a=ARRAY, b=-ARRAY)
    assert b"PK\x06\x06" in (tmp_path / "wide.npz").read_bytes()
    assert_same_values(driftline, tmp_path / "small.npz", tmp_path / "wide.npz")


def test_a_folder_of_files(driftline, tmp_path):
    (tmp_path / "dump").mkdir()
    np.save(tmp_path / "dump/a.npy", ARRAY)
    np.savez(tmp_path / "dump/more.npz", b=-ARRAY)
    (tmp_path / "dump/log.txt").write_text("done")
    np.savez(tmp_path / "all", a=ARRAY, b=-ARRAY)
    assert_same_values(driftline, tmp_path / "all.npz", tmp_path / "dump")


def test_polygraphy_outputs(driftline, tmp_path):
    results = RunResults()
    for runner in ("onnxrt-runner-N0-12/25/26-05:03:03", "trt-runner-N0-12/25/26-05:03:03"):
        results.append((runner, [IterationResult({"y": ARRAY * step}) for step in (1, 2)]))
    results.save(str(tmp_path / "outputs.json"))
    found = driftline("inspect", tmp_path / "outputs.json").json
    assert [(t["stream"], t["step"], t["max"]) for t in found["tensors"]] == [
        ("onnxrt-runner-N0", 0, 18),
        ("onnxrt-runner-N0", 1, 36),
        ("trt-runner-N0", 0, 18),
        ("trt-runner-N0", 1, 36),
    ]


def test_polygraphy_inputs(driftline, tmp_path):
    save_json([{"x": ARRAY, "array": ARRAY > 0}], str(tmp_path / "inputs.json"))
    np.savez(tmp_path / "inputs", x=ARRAY, array=ARRAY > 0)
    assert_same_values(driftline, tmp_path / "inputs.npz", tmp_path / "inputs.json")
    assert driftline("inspect", tmp_path / "inputs.json").json["tensors"][0]["role"] == "input"


def test_version_1_traces_stay_readable(driftline):
    found = driftline("inspect", DATA / "version1.trace").json
    assert found["metadata"] == {"model": "toy"}
    fields = ("name", "role", "module", "node", "stream", "step", "rank", "dtype", "shape", "max")
    assert [tuple(tensor[field] for field in fields) for tensor in found["tensors"]] == [
        ("input_ids", "input", None, None, None, 0, 0, "i64", [1, 3], 7),
        ("hidden", "intermediate", "layers.0", "node_1", None, 0, 0, "f32", [2, 3], 5),
        ("hidden", "output", None, None, "draft", 1, 2, "f16", [2], 0.5),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade driftline"),
        ('"tensors-00000', '"../tensors-00000', "own folder"),
        ('"tensors-00000', '"tensors-00001', "no such file"),
        ('"hidden#2"', '"gone"', "holds no tensor `gone`"),
    ],
)
def test_bad_manifests(driftline, tmp_path, old, new, message):
    manifest = shutil.copytree(DATA / "version1.trace", tmp_path / "run") / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    result = driftline("inspect", tmp_path / "run")
    assert result.returncode == 2
    assert message in result.stderr


def test_an_emptied_manifest_is_damage(driftline, tmp_path):
    (shutil.copytree(DATA / "version1.trace", tmp_path / "run") / "manifest.json").write_text("")
    result = driftline("inspect", tmp_path / "run")
    assert result.returncode == 2
    assert "JSON is truncated" in result.stderr


BAD_FILES = {
    "is empty": b"",
    "no known tensor format": b"1.0, 2.0, 3.0\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "pickles are never loaded": pickle.dumps(ARRAY, protocol=2),
    "pickled objects": npy_bytes(np.array([print], dtype=object)),
    "unsupported type `<c8`": npy_bytes(ARRAY.astype(np.complex64)),
    "exactly half": npy_bytes(ARRAY)[:-48],
    "bytes follow": npy_bytes(ARRAY) * 2,
    "header is too large": struct.pack("<Q", 2**63) + b"{}",
    "header is truncated": safetensors_bytes({"a": entry([1], 0, 4)})[:20],
    "`a` is truncated": safetensors_bytes({"a": entry([2], 0, 8)}, b"1234"),
    "is impossible": safetensors_bytes({"a": entry([2**40, 2**40], 0, 4)}, b"1234"),
    "longer than its shape": safetensors_bytes({"a": entry([1], 0, 8)}, b"12345678"),
    "overlaps": safetensors_bytes({"a": entry([1], 0, 4), "b": entry([1], 0, 4)}, b"1234"),
    "declared twice": safetensors_bytes(
        '{{"a": {0}, "a": {0}}}'.format(json.dumps(entry([0], 0, 0)))
    ),
    "archive is truncated": (DATA / "stored.npz").read_bytes()[:-30],
    "JSON is truncated": (DATA / "polygraphy.json").read_bytes()[:-30],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_exit_2_and_say_why(driftline, tmp_path, message):
    (tmp_path / "bad").write_bytes(BAD_FILES[message])
    result = driftline("compare", DATA / "stored.npz", tmp_path / "bad")
    assert result.returncode == 2
    assert message in result.stderr
    assert result.json["error"]["where"].startswith(str(tmp_path / "bad"))


@pytest.mark.parametrize(("size", "message"), [(2**31, "zip bomb"), (10, "does not inflate")])
def test_a_member_that_inflates_too_far(driftline, tmp_path, size, message):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", npy_bytes(np.zeros(100_000)))
        archive.filelist[0].file_size = size
    result = driftline("inspect", tmp_path / "bomb.npz")
    assert result.returncode == 2
    assert message in result.stderr


def test_entries_that_neither_side_can_read_block_a_pass(driftline, tmp_path):
    np.savez(tmp_path / "a", x=ARRAY, z=ARRAY.astype(np.complex64))
    result = driftline("compare", tmp_path / "a.npz", tmp_path / "a.npz")
    assert result.returncode == 3
    assert "z (unsupported type" in result.stdout


def test_names_cannot_drive_the_terminal(driftline, tmp_path):
    trace = write_trace(tmp_path / "run", [{"name": "\x1b[2Jx", "tensor": ARRAY}])
    for arguments in (["inspect", trace], ["compare", trace, trace, "--all"]):
        assert "\\x1b[2Jx" in driftline(*arguments).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_large_files_do_not_stay_resident(driftline, tmp_path):
    path = tmp_path / "large.npy"
    np.lib.format.open_memmap(path, "w+", np.float32, (2**28,)).flush()  # sparse, 1 GiB
    # Started from a small process, since a child inherits its parent's peak.
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, driftline.binary, "compare", path, path, "--threads=2"]
    peak_kib = int(subprocess.check_output(command).split()[-1])
    assert peak_kib < 128 * 1024
