"""Measures what checking decode steps costs, and what `--layers` saves.

    python -m bench.decode_speed [--only steps|layers] [--driftline COMMAND]

Steps: the time that 64 steps add to a check, over the time that a plain script takes to generate
them on both sides. Layers: the memory of `--layers 2` on a seeded 4 GB model, over the full
check's. Exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from bench.check_speed import measure
from testkit import hub_export
from testkit.corpus import decoders

STEPS = 64
MOST_TIME = 3
MOST_MEMORY = 0.25

# Prints the seconds from the end of loading: the same two prompts, then each step on both sides.
PLAIN_SCRIPT = """
import sys, time
import numpy as np, onnxruntime, torch, transformers
name, port, steps = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = torch.get_num_threads()
session = onnxruntime.InferenceSession(port, options)
caches = [i for i in session.get_inputs() if i.name.startswith("past")]
past = {i.name: np.zeros((2, i.shape[1], 0, i.shape[3]), np.float32) for i in caches}
ids, cache, total = torch.randint(5, 30000, (2, 37)), None, 0
times = []
for _ in range(int(steps) + 1):
    times.append(time.perf_counter())
    total += ids.size(1)
    feeds = {"input_ids": ids, "attention_mask": torch.ones(2, total, dtype=torch.long)}
    feeds["position_ids"] = torch.arange(total - ids.size(1), total).repeat(2, 1)
    with torch.inference_mode():
        result = model(**feeds, past_key_values=cache)
    _, *presents = session.run(None, {name: t.numpy() for name, t in feeds.items()} | past)
    past, cache = dict(zip(past, presents)), result.past_key_values
    ids = result.logits[:, -1:].argmax(-1)
print(time.perf_counter() - times[1], time.perf_counter() - times[0])
"""


def time_steps(command: str, name: str, folder: Path) -> bool:
    port = decoders.export(hub_export.load(name), decoders.Style(), folder / "port.onnx")
    os.sync()
    script = [sys.executable, "-c", PLAIN_SCRIPT, name, port, str(STEPS)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    printed = subprocess.run(script, env=environment, capture_output=True, check=True).stdout
    steps_alone, with_prefill = map(float, printed.split())
    check = [command, "check", name, port, "--threads", 1, "--decode"]
    runs = {steps: measure([*check, steps], 0) for steps in (0, STEPS, 4 * STEPS)}
    print(f"{name}, two rows, one thread")
    print(f"generating on both sides: {steps_alone:.1f} s; with the prefill, {with_prefill:.1f} s")
    for steps, (seconds, peak) in runs.items():
        print(f"check --decode {steps:<3} {seconds:6.1f} s {peak / 1e9:6.2f} GB")
    # Loading varies by seconds, so the longer run is a second, steadier estimate.
    added = max(runs[STEPS][0] - runs[0][0], (runs[4 * STEPS][0] - runs[0][0]) / 4)
    ratio = added / steps_alone
    print(f"{STEPS} steps, over generating them: {ratio:.2f} (target: {MOST_TIME} or less)")
    return ratio <= MOST_TIME


def weigh_layers(command: str, folder: Path) -> bool:
    torch.manual_seed(0)
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 40}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**sizes, **heads, vocab_size=8000)
    model = transformers.LlamaForCausalLM(config).eval()
    size = sum(weight.nbytes for weight in model.parameters())
    model.save_pretrained(folder / "reference")
    port = decoders.export(model, decoders.Style(), folder / "large.onnx")
    del model
    check = [command, "check", folder / "reference", port]
    (few_seconds, few), (seconds, whole) = measure([*check, "--layers", 2], 0), measure(check, 0)
    print(f"a seeded Llama of {size / 1e9:.1f} GB")
    print(f"--layers 2 {few_seconds:6.1f} s {few / 1e9:6.2f} GB")
    print(f"all layers {seconds:6.1f} s {whole / 1e9:6.2f} GB")
    print(f"memory, over the full check's: {few / whole:.2f} (target: {MOST_MEMORY} or less)")
    return few / whole <= MOST_MEMORY


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure `--decode` and `--layers`.")
    parser.add_argument("--only", choices=["steps", "layers"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--driftline", default="driftline", help="the installed command")
    arguments = parser.parse_args()
    met = True
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "layers":
            met &= time_steps(arguments.driftline, arguments.model, Path(folder))
        if arguments.only != "steps":
            met &= weigh_layers(arguments.driftline, Path(folder))
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
