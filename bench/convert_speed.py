"""Times `driftline convert` beside ONNX Runtime's Python converters, and measures both results.

    python -m bench.convert_speed [--rounds 3] [--driftline COMMAND] [--work DIR]

Times are the best of the rounds, for the whole command. Memory is the peak summed over its
processes. KL is against PyTorch, on inputs that calibrated neither. Exits with 1 if a target is
missed.
"""

import argparse
import json
import sys
from pathlib import Path

from bench.check_speed import measure
from bench.confirm_contract import Judge
from bench.precision_files import LANGUAGE, PICTURES, Files

LEAST_SPEED_UP = 5
MOST_MEMORY = 0.25
STOCK = [sys.executable, "-m", "bench.stock_convert"]
CASES = {LANGUAGE: ("fp16", "int8", "block8", "block4"), PICTURES: ("int8-static",)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the precisions to measure")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    files = Files(parser)
    figures = {}
    ours, theirs = files.folder / "ours.onnx", files.folder / "stock.onnx"
    missed = False
    print("| Precision | Seconds | Stock | Peak MB | Stock | File MB | Stock | KL | Stock |")
    for name, known in CASES.items():
        precisions = [p for p in known if p in (files.arguments.only or known)]
        if not precisions:
            continue
        model, judge = files.export(name), Judge(name, files.inputs(name, fresh=True))
        for precision in precisions:
            calibration = [files.inputs(name)] if precision == "int8-static" else []
            own = [
                files.arguments.driftline,
                "convert",
                model,
                "--precision",
                precision,
                "-o",
                ours,
            ]
            own += ["--inputs", *calibration] if calibration else []
            stock = [*STOCK, precision, model, theirs, *calibration]
            runs = [[measure(c, 0) for c in (own, stock)] for _ in range(files.arguments.rounds)]
            seconds = [min(run[side][0] for run in runs) for side in (0, 1)]
            memory = [max(run[side][1] for run in runs) / 1e6 for side in (0, 1)]
            sizes = [path.stat().st_size / 1e6 for path in (ours, theirs)]
            kl = [judge.measure(path)["kl"] for path in (ours, theirs)]
            figures[precision] = {"seconds": seconds, "MB": memory, "kl": kl}
            cells = [f"{x:.2f}" for x in seconds] + [f"{x:.0f}" for x in memory + sizes]
            print("|", " | ".join([precision, *cells, *(f"{x:.3g}" for x in kl)]), "|", flush=True)
            missed |= seconds[0] * LEAST_SPEED_UP > seconds[1] or kl[0] > kl[1]
            missed |= memory[0] > MOST_MEMORY * memory[1]
    if files.arguments.json:
        files.arguments.json.write_text(json.dumps(figures))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
