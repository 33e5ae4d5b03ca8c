"""Runs each fuzz target, seeded with the dumps that the tests of the formats write.

    PYTHONPATH=. python tests/fuzz/run.py build/fuzz [SECONDS] [TARGET...]

A crash is left in that folder. Fix it, and add it to tests/test_dump_formats.py.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save

from testkit.quantized import FORMATS

TESTS = Path(__file__).resolve().parent.parent
LARGEST = 100_000


def seeds(written: Path) -> dict[str, list[bytes]]:
    paths = [path for root in (written, TESTS / "data") for path in root.rglob("*")]
    files = [path for path in paths if path.is_file()]
    folders = [
        b"".join(
            bytes(file.relative_to(folder)) + b"\n" + file.read_bytes() + b"\n=====\n"
            for file in files
            if folder in file.parents
        )
        for folder in paths
        if folder.is_dir()
    ]
    archives = [zipfile.ZipFile(f) for f in files if f.suffix == ".pt" and zipfile.is_zipfile(f)]
    stored = [write(torch.randn(8, 32), torch.tensor(3.0), None)[0] for write in FORMATS.values()]
    return {
        "file": [file.read_bytes() for file in files],
        "folder": folders,
        "pickle": [a.read(n) for a in archives for n in a.namelist() if n.endswith(".pkl")],
        "checkpoint": [save({f"a.{k}": t.contiguous() for k, t in s.items()}) for s in stored],
    }


def main(build: str, seconds: str = "60", *only: str) -> int:
    folder = Path(build).resolve()
    tests = [TESTS / "test_dump_formats.py", f"--basetemp={folder / 'written'}", "-q"]
    subprocess.run([sys.executable, "-m", "pytest", *tests], check=True)
    failed = 0
    for target, inputs in seeds(folder / "written").items():
        if only and target not in only:
            continue
        (corpus := folder / target).mkdir(exist_ok=True)
        for index, seed in enumerate(seed for seed in inputs if len(seed) <= LARGEST):
            (corpus / f"seed{index}").write_bytes(seed)
        limits = [f"-max_total_time={seconds}", "-timeout=10", f"-artifact_prefix={corpus}-"]
        command = [folder / "driftline_fuzz", corpus, *limits]
        failed |= subprocess.call(command, env={**os.environ, "DRIFTLINE_FUZZ_TARGET": target})
    return int(failed != 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
