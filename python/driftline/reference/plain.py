"""Runs the reference as its users do, without recording: for contracts, and for timing."""

import time
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from driftline.errors import Error, summarize
from driftline.reference import cache, entry, media, preflight
from driftline.reference.binding import Inputs
from driftline.reference.loading import Model, parameters_of

_WEIGHTS_SAMPLED = 4096


def _run(model: Model, inputs: Inputs, cached: bool) -> tuple[torch.nn.Module, entry.Tensors, Any]:
    """The first part of the model that takes the inputs, its outputs and its cache."""
    failures = []
    for path, part in model.entry_points():
        if not path or set(inputs.arguments) <= set(parameters_of(part)):
            arguments = {name: tensor.clone() for name, tensor in inputs.arguments.items()}
            past = cache.Arguments(inputs.state_arguments) if inputs.state_arguments else None
            try:
                return part, *entry.Call(part, arguments, cached, cache.fork(past)).run()
            except Exception as error:
                failures.append(error)
    raise Error(
        "the reference cannot run on these inputs",
        note=summarize(failures[0]),
        help="check their shapes and values",
    )


def forward(model: Model, inputs: Inputs, cached: bool) -> list[tuple[str, torch.Tensor]]:
    """The model's outputs, then those of the models inside it, at which a port may stop."""
    inner: list[tuple[str, torch.Tensor]] = []

    def keep(_module: torch.nn.Module, _arguments: Any, result: Any) -> None:
        if isinstance(result, Mapping):
            inner.extend((str(k), t.clone()) for k, t in result.items() if torch.is_tensor(t))

    with ExitStack() as hooks, torch.inference_mode():
        for module in model.module.modules():
            if module is not model.module and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(keep))
        _, outputs, present = _run(model, inputs, cached)
    states = [(f"present.{state.name}", state.tensor) for state in cache.states_of(present)]
    return [*outputs.items(), *entry.last_logits(outputs).items(), *states, *inner]


def time_request(model: Model, inputs: Inputs, tokens: int, repeats: int) -> dict[str, Any]:
    """Mean seconds of a pass, and of `tokens` more steps if the model gives a cache."""
    first = rest = 0.0
    steps = 0
    with torch.inference_mode():
        for _ in range(repeats):
            started = time.perf_counter()
            part, _, past = _run(model, inputs, tokens > 0)
            first += time.perf_counter() - started
            ids = inputs.arguments.get("input_ids")
            if past is None or ids is None or "decoder_input_ids" in inputs.arguments:
                continue
            steps = tokens
            mask = inputs.arguments.get("attention_mask")
            for _ in range(steps):
                arguments = {"input_ids": ids[:, -1:]}
                if mask is not None:
                    mask = arguments["attention_mask"] = torch.cat([mask, mask[:, -1:] * 0 + 1], 1)
                started = time.perf_counter()
                _, past = entry.Call(part, arguments, True, past).run()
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
