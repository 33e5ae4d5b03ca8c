"""Times `driftline compare` on large dumps, beside `cat`, SGLang's comparator and Polygraphy.

    python -m bench.compare_peers [--gb 5] [--peer-gb 1] [--driftline COMMAND]

Each peer gets 16-bit tensors in its own format, and driftline reads those same files. Whole
commands are timed, on one core, with the files in the page cache. Times are user plus system
seconds, which other work on the machine disturbs least. See sglang_tools.py for SGLang. Exits with
1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

TENSOR_BYTES = 32 << 20
SIDES = ("a", "b")
# A child inherits its parent's peak memory, so a small process starts each command.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ,
    file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]), 0)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)
"""


def measure(commands: dict[str, list], rounds: int) -> dict[str, tuple[float, float]]:
    """The median seconds and the peak megabytes of each. They take turns."""
    found = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            line = subprocess.check_output(
                [sys.executable, "-S", "-c", MEASURE, *map(str, command)]
            )
            status, *figures = map(float, line.split())
            if status != 0:
                sys.exit(f"{name} did not pass")
            found[name].append(figures)
    results = {}
    for name, runs in found.items():
        results[name] = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
        print(f"  {name:10} {results[name][0]:7.3f} s {results[name][1]:7.0f} MB", flush=True)
    return results


def sides(dtype: torch.dtype) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    values = torch.randn(TENSOR_BYTES // 2 // 4096, 4096)
    return {"a": values.to(dtype), "b": (values * (1 + 2e-4 * torch.randn_like(values))).to(dtype)}


def write_sglang(folder: Path, gb: float) -> list[Path]:
    for side, tensor in sides(torch.bfloat16).items():
        (folder / side).mkdir(parents=True)
        for index in range(-(-int(gb * 1e9) // TENSOR_BYTES)):
            tags = {"step": 0, "rank": 0, "dump_index": index, "name": f"t{index}"}
            name = "___".join(f"{key}={value}" for key, value in tags.items())
            torch.save({"value": tensor, "meta": tags}, folder / side / f"{name}.pt")
    return [folder / side for side in SIDES]


def write_polygraphy(folder: Path, gb: float) -> list[Path]:
    from polygraphy.comparator import IterationResult, RunResults

    folder.mkdir()
    for side, tensor in sides(torch.float16).items():
        outputs = {f"t{i}": tensor.numpy() for i in range(round(gb * 1e9 / TENSOR_BYTES))}
        results = RunResults()
        results.append((side, [IterationResult(outputs)]))
        results.save(str(folder / f"{side}.json"))
    return [folder / f"{side}.json" for side in SIDES]


def write_small(folder: Path, count: int) -> list[Path]:
    values = np.random.default_rng(0).standard_normal((count, 64), np.float32)
    for side, factor in zip(SIDES, (1, 1 + 2e-7), strict=True):
        tensors = {f"layers.{i}": row * np.float32(factor) for i, row in enumerate(values)}
        save_file(tensors, folder / f"{side}{count}")
    return [folder / f"{side}{count}" for side in SIDES]


def main() -> int:
    parser = argparse.ArgumentParser(description="Time `driftline compare` beside its peers.")
    parser.add_argument("--gb", type=float, default=5, help="of each dump, beside cat")
    parser.add_argument("--peer-gb", type=float, default=1, help="of each dump, beside a peer")
    parser.add_argument("--driftline", default="driftline", help="the installed command")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    ours, rounds, met = [arguments.driftline, "compare"], arguments.rounds, []

    def hold(text: str, figure: float, least: float = 0, most: float = 1e9) -> None:
        print(f"{figure:.2f} {text} (target: {f'{least} or more' if least else f'{most} or less'})")
        met.append(least <= figure <= most)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        few, many = (write_small(folder, count) for count in (10_000, 100_000))
        took = measure({"10,000": ours + few, "100,000": ours + many}, 3 * rounds)
        hold(
            "times as long for ten times the tensors",
            took["100,000"][0] / took["10,000"][0],
            most=12,
        )

        a, b = write_sglang(folder / "sglang", arguments.peer_gb)
        peer = [sys.executable, "-m", "bench.sglang_tools"]
        peer += ["--baseline-path", a, "--target-path", b, "--report-path", ""]
        took = measure({"driftline": [*ours, a, b], "SGLang": peer}, 1)
        hold("times faster than SGLang", took["SGLang"][0] / took["driftline"][0], least=10)

        files = write_polygraphy(folder / "polygraphy", arguments.peer_gb / 4)
        peer = [Path(sys.executable).with_name("polygraphy"), "run", "--load-outputs", *files]
        took = measure({"driftline": ours + files, "Polygraphy": [*peer, "--atol", "0.02"]}, 1)
        hold("times faster than Polygraphy", took["Polygraphy"][0] / took["driftline"][0], least=10)

        for name in ("sglang", "polygraphy"):
            shutil.rmtree(folder / name)
        dumps = write_sglang(folder / "large", arguments.gb)
        os.sync()
        every = [file for dump in dumps for file in dump.iterdir()]
        took = measure({"driftline": ours + dumps, "cat": ["cat", *every]}, rounds)
        hold("times as long as cat", took["driftline"][0] / took["cat"][0], most=1.25)
        hold("MB resident", took["driftline"][1], most=256)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
