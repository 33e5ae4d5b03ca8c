"""Tunes three real models for size and for latency, and confirms each contract on fresh inputs.

    python -m bench.tune_models [--only CASE] [--peers] [--driftline COMMAND] [--work DIR]

The language model's gate is a quarter of the KL of its uniform block4 conversion. With --peers,
its size is also held against every uniform conversion, and onnxconverter-common's search. Exits
with 1 if a contract or a target is missed.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import time
from pathlib import Path

import onnx
import onnxruntime
import torch

from bench.confirm_contract import Judge, with_empty_cache
from bench.precision_files import LANGUAGE, PICTURES, SENTENCES, Files

LEAST_SAVING = 0.15
MOST_SECONDS = 300
STOCK = [sys.executable, "-m", "bench.stock_convert"]
MODELS = {"language": LANGUAGE, "sentences": SENTENCES, "pictures": PICTURES}


def gate_for(files: Files, name: str, judge: Judge) -> tuple[str, float]:
    if name != LANGUAGE:
        return ("error", 0.05) if name == SENTENCES else ("kl", 0.05)
    uniform = files.folder / "uniform.onnx"
    files.driftline("convert", files.export(name), "--precision", "block4", "-o", uniform)
    return "kl", float(f"{judge.measure(uniform)['kl'] / 4:.3g}")


def smallest_uniform(files: Files, judge: Judge, gate: float) -> int:
    """Prints each uniform conversion, and returns the size of the smallest that passes."""
    model, out = files.export(LANGUAGE), files.folder / "uniform.onnx"
    passing = [model.stat().st_size]

    def judge_output(label: str) -> None:
        kl, size = judge.measure(out)["kl"], out.stat().st_size
        passing.extend([size] if kl <= gate else [])
        print(f"  {label}: {size / 1e6:.1f} MB, KL {kl:.3g}", flush=True)

    calibrated = ["--inputs", files.inputs(LANGUAGE), "--reference", LANGUAGE]
    ours = [["fp16"], ["int8"], ["block4"], ["block4", *calibrated], ["block4", "--block-size", 16]]
    for options in [*ours, ["block8"], ["block8", "--block-size", 64]]:
        files.driftline("convert", model, "-o", out, "--precision", *options)
        judge_output("ours, " + " ".join(map(str, options[:2] if len(options) > 3 else options)))
    for precision in ("fp16", "int8", "block8", "block4"):
        command = [*STOCK, precision, model, out]
        subprocess.run(command, check=True, capture_output=True)
        judge_output(f"stock, {precision}")
    return min(passing)


def peer_search(files: Files, judge: Judge, gate: float) -> None:
    """onnxconverter-common's search for the nodes that can be fp16, on the one input it takes."""
    from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

    def within_gate(expected: list, found: list) -> bool:
        p, q = (torch.from_numpy(r[0]).double().log_softmax(-1) for r in (expected, found))
        return bool((p.exp() * (p - q)).sum(-1).mean() <= gate)

    model, out = files.export(LANGUAGE), files.folder / "peer.onnx"
    feeds = with_empty_cache(onnxruntime.InferenceSession(model), judge.samples[0])
    started = time.perf_counter()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            mixed = auto_convert_mixed_precision(
                onnx.load(model), feeds, validate_fn=within_gate, keep_io_types=True
            )
        onnx.save(mixed, out)
        seconds = time.perf_counter() - started
        result = f"{out.stat().st_size / 1e6:.1f} MB, KL {judge.measure(out)['kl']:.3g}"
    except Exception as error:
        seconds, result = time.perf_counter() - started, f"failed: {str(error)[:200]}"
    print(f"  onnxconverter-common, after {seconds:.0f} s: {result}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases = [f"{model}:{objective}" for model in MODELS for objective in ("size", "latency")]
    parser.add_argument("--only", choices=cases, action="append")
    parser.add_argument("--peers", action="store_true")
    files = Files(parser)
    missed = False
    print("| Model | Objective | Gate | Winner | Against fp32 | Attempts | Seconds | Fresh |")
    for case in files.arguments.only or cases:
        name, objective = MODELS[case.split(":")[0]], case.split(":")[1]
        judge = Judge(name, files.inputs(name, fresh=True))
        figure, gate = gate_for(files, name, judge)
        out = files.folder / f"{case.replace(':', '-')}.onnx"
        Path(f"{out}.ledger").unlink(missing_ok=True)
        words = ["tune", name, files.export(name), "--inputs", files.inputs(name), "-o", out]
        started = time.perf_counter()
        report = files.driftline(*words, "--objective", objective, f"--max-{figure}", gate)
        seconds = time.perf_counter() - started
        winner, fresh = report["attempts"][report["winner"]], judge.measure(out)[figure]
        ratio = winner["cost"]["ratio"]["median"] if winner["cost"] else 1
        print(
            f"| {name} | {objective} | {figure} {gate:g} | {winner['effective']} | {ratio:.3f} "
            f"| {len(report['attempts'])} | {seconds:.0f} | {fresh:.3g} |",
            flush=True,
        )
        missed |= fresh > gate or not report["qualified"]
        if case == "language:size" and files.arguments.peers:
            saving = 1 - out.stat().st_size / smallest_uniform(files, judge, gate)
            print(
                f"  tuned: {out.stat().st_size / 1e6:.1f} MB, {saving:.1%} under the best uniform"
            )
            missed |= saving < LEAST_SAVING or seconds > MOST_SECONDS
            peer_search(files, judge, gate)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
