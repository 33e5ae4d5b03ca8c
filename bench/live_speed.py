"""Times a live check of SmolLM2 in an SGLang that has started, beside running both sides once.

    python -m bench.live_speed [--tokens 128] [--steps 4] [--rounds 3]

The plain script runs the prompt and its steps in PyTorch, and has the stock server generate as many
tokens. Both are timed as whole commands, and again in a process that has the reference loaded.
Exits with 1 if the command takes over twice the script's time.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

import driftline
from testkit import http_servers, hub_export
from testkit.servers.resident import Resident, interpreter

RUN_BOTH = """
import json, urllib.request, uuid, torch
def run_both(model, ids, steps, url):
    sampling = {"temperature": 0, "max_new_tokens": steps + 1, "ignore_eos": True}
    body = {"input_ids": ids[0].tolist(), "sampling_params": sampling}
    body["cache_salt"] = uuid.uuid4().hex
    kind = {"Content-Type": "application/json"}
    request = urllib.request.Request(url + "/generate", json.dumps(body).encode(), kind)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    cache = None
    with torch.inference_mode():
        for _ in range(steps + 1):
            result = model(ids, past_key_values=cache, use_cache=True)
            ids, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
"""
AS_COMMAND = """
import sys, numpy, transformers
name, inputs, steps, url = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
run_both(model, torch.from_numpy(numpy.load(inputs)["input_ids"]), int(steps), url)
"""


def run(*words: object) -> None:
    subprocess.run(list(map(str, words)), check=True, capture_output=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--driftline", default="driftline")
    given = parser.parse_args()

    def seconds(work: Callable[[], object]) -> float:
        """The first run, which starts the engine, is left out."""
        return statistics.median(timeit.repeat(work, number=1, repeat=given.rounds + 1)[1:])

    name, script = http_servers.smol(), {}
    model, ids = hub_export.load(str(name)), hub_export.tokens(1, given.tokens)["input_ids"]
    exec(RUN_BOTH, script)
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder, "inputs.npz")
        np.savez(inputs, input_ids=ids.numpy())
        with http_servers.sglang_server(interpreter("sglang"), name) as url:
            command = [sys.executable, "-c", RUN_BOTH + AS_COMMAND, name, inputs, given.steps, url]
            theirs = seconds(lambda: run(*command))
            theirs_loaded = seconds(lambda: script["run_both"](model, ids, given.steps, url))
        with Resident("sglang") as resident:
            command = [given.driftline, "check", name, name, "--inputs", inputs]
            command += ["--engine", "sglang", "--engine-python", resident.python]
            ours = seconds(lambda: run(*command, "--decode", given.steps))
            options = {"engine": "sglang", "engine_python": resident.python, "decode": given.steps}
            ours_loaded = seconds(lambda: driftline.check(model, name, inputs, **options))
    for what, check, plain in (("command", ours, theirs), ("loaded", ours_loaded, theirs_loaded)):
        print(f"{what}: {check:.1f} s, {check / plain:.2f} times the script's {plain:.1f} s")
    return int(ours > 2 * theirs)


if __name__ == "__main__":
    sys.exit(main())
