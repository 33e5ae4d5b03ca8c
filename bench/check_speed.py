"""Times the whole `driftline check` command beside a plain script and Polygraphy, on one core.

    python -m bench.check_speed [--model ID] [--cores 1] [--driftline COMMAND]

The plain script loads both sides, runs each once and compares only the logits. Memory is the peak
of resident memory summed over each contender's processes, which counts pages that driftline's
processes share once for each of them. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from polygraphy.json import save_json

from bench.real_models import drop_mask
from testkit import hub_export
from testkit.processes import resident_bytes

MOST_TIME = 1.3
MOST_MEMORY = 1.5
MOST_TIME_TO_DIAGNOSE = 2
MOST_BYTES_AT_LENGTH = 6e9

PLAIN_SCRIPT = """
import sys
import numpy as np, onnxruntime, torch, transformers
name, port, inputs = sys.argv[1:]
feeds = dict(np.load(inputs))
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = torch.get_num_threads()
session = onnxruntime.InferenceSession(port, options)
with torch.inference_mode():
    expected = model(**{key: torch.from_numpy(value) for key, value in feeds.items()}).logits
print(np.abs(session.run(None, feeds)[0] - expected.numpy()).max())
"""


def measure(command: list[object], exit_code: int) -> tuple[float, int]:
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        if process.returncode != exit_code:
            log.seek(0)
            sys.exit(f"{command[0]} exited with {process.returncode}:\n{log.read()[-2000:]}")
    return seconds, peak


def write_files(name: str, folder: Path, lengths: list[int]) -> None:
    hub_export.export(
        hub_export.load(name), hub_export.tokens(2, 16), "logits", folder / "port.onnx"
    )
    for length in lengths:
        feeds = {key: value.numpy() for key, value in hub_export.tokens(1, length).items()}
        np.savez(folder / f"{length}.npz", **feeds)
        save_json([feeds], str(folder / f"{length}.json"))
    # The same fault in every layer is the most that diagnosis has to do.
    model = onnx.load(folder / "port.onnx")
    scores = {node.input[0] for node in model.graph.node if node.op_type == "Softmax"}
    for node in (node for node in model.graph.node if node.output[0] in scores):
        drop_mask(model.graph, node)
    onnx.save(model, folder / "faulty.onnx")


def main() -> int:
    parser = argparse.ArgumentParser(description="Time `driftline check`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--driftline", default="driftline", help="the installed command")
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", type=int, default=2048, help="tokens of a last run; 0 for none")
    parser.add_argument("--json", type=Path, help="also write the seconds and bytes to this file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, name = Path(temporary), arguments.model
        write_files(name, folder, [128, arguments.long or 128])
        os.sync()
        every_core = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(every_core)[-arguments.cores :])
        os.environ["OMP_NUM_THREADS"] = str(arguments.cores)
        port, inputs = folder / "port.onnx", folder / "128.npz"
        check = [arguments.driftline, "check", name]
        contenders = {
            "plain script": ([sys.executable, "-c", PLAIN_SCRIPT, name, port, inputs], 0),
            "driftline": ([*check, port, "--inputs", inputs], 0),
            "driftline, faulty": ([*check, folder / "faulty.onnx", "--inputs", inputs], 1),
        }
        runs: dict[str, list[tuple[float, int]]] = {title: [] for title in contenders}
        for _ in range(arguments.rounds):
            for title, contender in contenders.items():
                runs[title].append(measure(*contender))
        # Polygraphy cannot run PyTorch: it saves a run of the graph, and compares another with it.
        polygraphy = [Path(sys.executable).with_name("polygraphy"), "run", port, "--onnxrt"]
        polygraphy += ["--onnx-outputs", "mark", "all", "--load-inputs", folder / "128.json"]
        saving = measure([*polygraphy, "--save-outputs", folder / "saved.json"], 0)
        comparing = measure([*polygraphy, "--load-outputs", folder / "saved.json"], 0)
        runs["Polygraphy mark all"] = [(saving[0] + comparing[0], max(saving[1], comparing[1]))]
        os.sched_setaffinity(0, every_core)
        long_inputs = folder / f"{arguments.long}.npz"
        long_run = measure([*check, port, "--inputs", long_inputs], 0) if arguments.long else None

    print(f"{name}, 128 tokens, {arguments.cores} core(s), medians of {arguments.rounds} rounds")
    seconds = {title: statistics.median(s for s, _ in each) for title, each in runs.items()}
    memory = {title: statistics.median(m for _, m in each) for title, each in runs.items()}
    for title in runs:
        print(f"{title:20} {seconds[title]:6.1f} s {memory[title] / 1e9:6.2f} GB")
    figures = [
        (
            "time, over the plain script's",
            seconds["driftline"] / seconds["plain script"],
            MOST_TIME,
        ),
        (
            "memory, over the plain script's",
            memory["driftline"] / memory["plain script"],
            MOST_MEMORY,
        ),
        (
            "time with a fault in every layer, over none",
            seconds["driftline, faulty"] / seconds["driftline"],
            MOST_TIME_TO_DIAGNOSE,
        ),
    ]
    if long_run:
        title = f"GB at {arguments.long:,} tokens ({long_run[0]:.0f} s, all cores)"
        figures.append((title, long_run[1] / 1e9, MOST_BYTES_AT_LENGTH / 1e9))
    if arguments.json:
        arguments.json.write_text(json.dumps({"seconds": seconds, "bytes": memory}))
    for title, figure, most in figures:
        print(f"{title}: {figure:.2f} (target: {most:g} or less)")
    return int(any(figure > most for _, figure, most in figures))


if __name__ == "__main__":
    sys.exit(main())
