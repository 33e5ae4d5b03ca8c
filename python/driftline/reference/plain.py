"""Runs the reference as its users do, without recording: for timing."""

import time
import zlib
from dataclasses import replace
from typing import Any

import torch

from driftline.reference import cache, entry, media, preflight
from driftline.reference.binding import Inputs
from driftline.reference.feeding import Progress
from driftline.reference.loading import Model

_WEIGHTS_SAMPLED = 4096


def _run(model: Model, inputs: Inputs, cached: bool) -> tuple[torch.nn.Module, entry.Tensors, Any]:
    """The first part of the model that takes the inputs, its outputs and its cache."""
    past = cache.Arguments(inputs.state_arguments) if inputs.state_arguments else None

    def run(part: torch.nn.Module) -> tuple[torch.nn.Module, entry.Tensors, Any]:
        arguments = {name: tensor.clone() for name, tensor in inputs.arguments.items()}
        return part, *entry.Call(part, arguments, cached, cache.fork(past)).run()

    return entry.on_first_part(model, None, inputs.arguments, run)[1]


def time_request(model: Model, inputs: Inputs, tokens: int, repeats: int) -> dict[str, Any]:
    """Mean seconds of a pass, and of `tokens` more steps if the model gives a cache."""
    first = rest = 0.0
    steps = 0
    with torch.inference_mode():
        for _ in range(repeats):
            started = time.perf_counter()
            part, _, past = _run(model, inputs, tokens > 0)
            first += time.perf_counter() - started
            ids, progress = inputs.arguments.get("input_ids"), inputs.progress
            if past is None or ids is None or progress is None or inputs.prefix:
                continue
            steps, step = tokens, replace(inputs, arguments=dict(inputs.arguments))
            grows = any(state.grows for state in cache.states_of(past))
            for _ in range(steps):
                mask = torch.nn.functional.pad(progress.mask, (0, 1), value=1)
                progress = Progress(mask, 1)
                step.advance(model, ids[:, -1:], progress, grows)
                new = {n: t for n, t in step.arguments.items() if t is not inputs.arguments[n]}
                started = time.perf_counter()
                _, past = entry.Call(part, new, True, past).run()
                rest += time.perf_counter() - started
    with open("/proc/self/status", encoding="utf-8", errors="replace") as status:
        peak = next((int(line.split()[1]) for line in status if line.startswith("VmHWM:")), 0)
    return {"first": first / repeats, "rest": rest / repeats, "steps": steps, "memory": 1024 * peak}


def fingerprint(model: Model) -> dict[str, Any]:
    """What tells this checkpoint from another: its commit, and a checksum of sampled weights."""
    checksum = 0
    for tensor in model.module.state_dict().values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            flat = tensor.detach().flatten()
            sample = flat[:: len(flat) // _WEIGHTS_SAMPLED + 1].float()
            checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
    return {
        "revision": preflight.identify(model)["revision"],
        "weights": f"{checksum:08x}",
        "bytes": sum(p.numel() * p.element_size() for p in model.module.parameters()),
        "torch": str(torch.__version__),
        "tokenizer": media.tokenizer(model, needed=False) is not None,
    }
