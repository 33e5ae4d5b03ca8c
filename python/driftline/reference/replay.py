"""Runs recorded operations on given tensors, as recorded, edited or with rounding noise."""

import functools
from typing import Any

import torch

from driftline.reference.graph import Graph, Ref, tensors_in

# Drawing is slow, so noise is read from a random place in one long draw, and a large tensor's
# repeats. The period is a prime, so that no two rows get the same.
_PERIOD, _PLACES = 262_147, 1 << 18


@torch.inference_mode()
def run(
    graph: Graph, steps: list[Any], values: dict[int, torch.Tensor], wants: list[int], seed: int
) -> list[torch.Tensor]:
    """Runs `steps` in order. A value in `values` is used as given, even if a step makes it."""
    for value in graph.complex.intersection(values):
        values[value] = torch.view_as_complex(values[value])
    generator = torch.Generator().manual_seed(seed)

    def look_up(value: int) -> torch.Tensor:
        for home in (values, graph.stored, graph.outputs):
            if value in home:
                return home[value]
        raise KeyError(f"value {value} was neither given nor computed")

    def resolve(argument: Any, noise: dict[int, float]) -> Any:
        if not isinstance(argument, Ref):
            return argument
        return disturbed(look_up(argument.value), noise.get(argument.value, 0), 0, generator)

    for step in steps:
        operation = graph.operations[step["operation"]]
        noise = dict(step.get("input_noise", ()))
        arguments = {
            name: [resolve(x, noise) for x in item]
            if isinstance(item, list)
            else resolve(item, noise)
            for name, item in operation.arguments.items()
        }
        arguments.update(step.get("edits", ()))
        factor: Any = arguments.pop("result.factor", 1)
        cap: Any = arguments.pop("result.cap", 0)
        for name in operation.written:
            item = arguments[name]
            arguments[name] = [t.clone() for t in item] if isinstance(item, list) else item.clone()
        result = operation.function(**arguments)
        results = tensors_in([arguments[name] for name in operation.written] or result)
        if factor != 1:
            results[0] = results[0] * factor
        if cap:
            results[0] = torch.tanh(results[0] / cap) * cap
        relative, absolute = step.get("output_noise", (0, 0))
        for value, tensor in zip(operation.outputs, results, strict=True):
            if value not in values:
                values[value] = disturbed(tensor, relative, absolute, generator)
        for value, shift, fill in step.get("shifts", ()):
            values[value] = _shifted(values[value], shift, fill)
        for value in step.get("drop", ()):
            values.pop(value, None)
    return [look_up(value) for value in wants]


def _shifted(tensor: torch.Tensor, shift: torch.Tensor, fill: float | None) -> torch.Tensor:
    """See Shift in src/reference/reference.h. Values up to `fill` are a mask's."""
    if tensor.is_complex():
        return tensor + torch.view_as_complex(shift)
    if not tensor.is_floating_point():
        return shift
    ordinary = tensor.isfinite() if fill is None else tensor.isfinite() & (tensor > fill)
    return torch.where(ordinary, tensor + shift, shift)


@functools.cache
def _draw() -> torch.Tensor:
    return torch.empty(_PLACES + _PERIOD).uniform_(
        -1, 1, generator=torch.Generator().manual_seed(0)
    )


def disturbed(
    tensor: torch.Tensor, relative: float, absolute: float, generator: torch.Generator
) -> torch.Tensor:
    """Moves each element by up to `relative` of itself, plus up to `absolute`."""
    if not tensor.is_floating_point() or (relative == 0 and absolute == 0):
        return tensor
    size = tensor.abs()
    masks = size > 1e30 if size.numel() and not size.amax() <= 1e30 else None
    size.mul_(relative).add_(absolute)
    if masks is not None:
        size.masked_fill_(masks, 0)
    start = int(torch.randint(_PLACES, (), generator=generator))
    shares = _draw()[start : start + _PERIOD]
    flat, rest = size.reshape(-1), size.numel() % _PERIOD
    flat[:rest].mul_(shares[:rest])
    flat[rest:].view(-1, _PERIOD).mul_(shares)
    return flat.view(tensor.shape).add_(tensor)
