"""Plants one fault with a known module. The reference is changed, so any format of port serves."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from bench.survey.port import Port, Reference, relative_error

ATTEMPTS = 8
SMALLEST_EFFECT = 1e-3
FACTOR = 1.5


@dataclass(frozen=True)
class Fault:
    # `weight` adds noise to the module's largest weight, and `scale` multiplies its result.
    kind: str
    module: str
    # How far it moves the outputs in plain PyTorch.
    effect: float = 0.0


def choose(reference: Reference, port: Port, seed: int) -> Fault | None:
    """A fault that moves the outputs further than the port's own error does."""
    generator = random.Random(seed)
    weights, scales = _places(reference)
    kinds = [weights, scales] if generator.random() < 0.5 else [scales, weights]
    healthy = reference.run()
    for places in kinds:
        for fault in generator.sample(places, min(len(places), ATTEMPTS)):
            with planted(reference.module, fault):
                try:
                    moved = reference.run()
                except (RuntimeError, ValueError, IndexError):
                    continue
            effect = relative_error(healthy, {k: moved[k] for k in port.outputs or healthy})
            if max(SMALLEST_EFFECT, port.error or 0) < effect < float("inf"):
                return replace(fault, effect=effect)
    return None


def plant(model: torch.nn.Module, fault: Fault) -> None:
    module = model.get_submodule(fault.module)
    if fault.kind == "scale":
        forward = module.forward

        def scaled(*arguments: Any, **keywords: Any) -> torch.Tensor:
            return forward(*arguments, **keywords) * FACTOR

        scaled.__wrapped__ = forward
        module.forward = scaled
        return
    weight = _largest(module)
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    weight.data.add_(0.5 * weight.data.square().mean().sqrt() * noise)


@contextmanager
def planted(model: torch.nn.Module, fault: Fault) -> Iterator[None]:
    module = model.get_submodule(fault.module)
    saved = _largest(module).data.clone() if fault.kind == "weight" else None
    plant(model, fault)
    try:
        yield
    finally:
        if saved is None:
            del module.forward
        else:
            _largest(module).data.copy_(saved)


def _largest(module: torch.nn.Module) -> torch.nn.Parameter:
    return max(module.parameters(recurse=False), key=torch.numel)


def _places(reference: Reference) -> tuple[list[Fault], list[Fault]]:
    """Among the innermost modules that run, and that share nothing with another."""
    model, results = reference.module, {}
    with ExitStack() as hooks:
        for module in model.modules():
            hook = module.register_forward_hook(lambda m, _, result: results.update({m: result}))
            hooks.enter_context(hook)
        reference.run()
    uses = Counter(id(m) for _, m in model.named_modules(remove_duplicate=False))
    uses.update(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    weights, scales = [], []
    for path, module in model.named_modules():
        if module not in results or uses[id(module)] > 1 or any(module.children()):
            continue
        if any(True for _ in module.parameters()) and uses[id(_largest(module))] == 1:
            weights.append(Fault("weight", path))
        # A module that does nothing leaves no trace in a port, so the place would be a guess.
        idle = isinstance(module, torch.nn.Identity) or "Drop" in type(module).__name__
        result = results[module]
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not idle:
            scales.append(Fault("scale", path))
    return weights, scales
