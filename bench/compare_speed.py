"""Times the whole `driftline compare` command beside `cat` and a PyTorch loop, on one core.

    python -m bench.compare_speed [--gib 1] [--dtype float32] [--driftline COMMAND]

Both files are in the page cache. The contenders take turns, so that the ratios come from one run.
PyTorch is timed over its loop alone: its start-up and import are not counted against it. Exits
with 1 if a target is missed.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

TENSOR_BYTES = 32 << 20
WIDTH = 4096
LEAST_SPEEDUP_OVER_PYTORCH = 10
MOST_TIMES_CAT = 1


def write_dumps(reference: Path, candidate: Path, gib: float, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    rows = TENSOR_BYTES // dtype.itemsize // WIDTH
    count = round(gib * 2**30 / TENSOR_BYTES)
    tensors = {f"layers.{i}": torch.randn(rows, WIDTH).to(dtype) for i in range(count)}
    save_file(tensors, reference)
    for tensor in tensors.values():
        tensor.mul_(1 + torch.finfo(dtype).eps * torch.randn(rows, WIDTH))
    save_file(tensors, candidate)


def pytorch_loop(reference: Path, candidate: Path) -> dict[str, dict[str, float]]:
    """The statistics that driftline reports, as an engineer's script takes them."""
    results = {}
    with safe_open(reference, "pt") as references, safe_open(candidate, "pt") as candidates:
        for name in references.keys():  # noqa: SIM118 (not a dict)
            a = references.get_tensor(name).float().flatten()
            b = candidates.get_tensor(name).float().flatten()
            error = b - a
            a_norm, b_norm = a.norm(), b.norm()
            results[name] = {
                "max_abs": error.abs().max().item(),
                "relative_l2": (error.norm() / a_norm).item(),
                "cosine": (a.dot(b) / (a_norm * b_norm)).item(),
                "norm_ratio": (b_norm / a_norm).item(),
                "unequal": (a != b).count_nonzero().item(),
                "nonfinite": (~(a.isfinite() & b.isfinite())).count_nonzero().item(),
            }
    return results


def require_same_statistics(report: Path, expected: dict[str, dict[str, float]]) -> None:
    for row in json.loads(report.read_text())["tensors"]:
        for key, value in expected[row["reference"]].items():
            if not math.isclose(row[key], value, rel_tol=1e-2):  # PyTorch sums in fp32
                sys.exit(f"{row['reference']}: {key} is {row[key]}, but {value} in PyTorch")


def main() -> int:
    parser = argparse.ArgumentParser(description="Time `driftline compare` on one core.")
    parser.add_argument("--gib", type=float, default=1, help="size of each file")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--driftline", default="driftline", help="the installed command")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="also write the seconds to this file")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "reference.safetensors"), Path(folder, "candidate.safetensors")
        report = Path(folder, "report.json")
        write_dumps(*files, arguments.gib, getattr(torch, arguments.dtype))
        os.sync()

        def run(*command: str | Path) -> None:
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)

        contenders = {
            "driftline": lambda: run(arguments.driftline, "compare", *files, "--json", report),
            "cat": lambda: run("cat", *files),
            "PyTorch": lambda: pytorch_loop(*files),
        }
        contenders["driftline"]()
        require_same_statistics(report, pytorch_loop(*files))
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(arguments.rounds):
            for name, contender in contenders.items():
                start = time.perf_counter()
                contender()
                seconds[name].append(time.perf_counter() - start)

    print(f"two {arguments.gib:g} GiB {arguments.dtype} files, one core, {arguments.rounds} rounds")
    median = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name:10} median {median[name]:.3f} s ({min(times):.3f} to {max(times):.3f})")
    if arguments.json:
        arguments.json.write_text(json.dumps(median))
    speedup = median["PyTorch"] / median["driftline"]
    times_cat = median["driftline"] / median["cat"]
    print(f"{speedup:.1f} times faster than PyTorch (target: {LEAST_SPEEDUP_OVER_PYTORCH} or more)")
    print(f"{times_cat:.2f} times as long as cat (target: {MOST_TIMES_CAT} or less)")
    return int(speedup < LEAST_SPEEDUP_OVER_PYTORCH or times_cat > MOST_TIMES_CAT)


if __name__ == "__main__":
    sys.exit(main())
