"""Ties the candidate's inputs to the reference's arguments, and fills in those not given."""

import difflib
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from driftline.errors import Error
from driftline.reference import samples
from driftline.reference.exchange import DTYPES
from driftline.reference.loading import Model
from driftline.reference.samples import Slot

_CACHE = re.compile(r"past(_key_values|_key|_value|_\d|$)|use_cache_branch")


@dataclass
class Inputs:
    arguments: dict[str, torch.Tensor] = field(default_factory=dict)  # the reference's
    feeds: dict[str, torch.Tensor] = field(default_factory=dict)  # the candidate's
    notes: list[str] = field(default_factory=list)


def is_token_mask(name: str, tensor: torch.Tensor) -> bool:
    """Whether this argument marks real tokens with ones and padding with zeros."""
    return name.endswith("attention_mask") and tensor.dim() == 2


def parameters_of(module: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):
        return {}


def entry_points(model: Model) -> Iterator[tuple[str, torch.nn.Module]]:
    """The model, then its parts that are models themselves, outermost first."""
    yield "", model.module
    for path, part in sorted(model.module.named_modules(), key=lambda item: item[0].count(".")):
        tower = path.endswith(("text_model", "vision_model"))
        if path and model.config is not None and (tower or hasattr(part, "main_input_name")):
            yield path, part


def prepare(
    model: Model,
    given: dict[str, torch.Tensor],
    signature: list[dict[str, Any]] | None,
    **sources: Any,
) -> Inputs:
    """`signature` lists the candidate's inputs; with none, the reference gets its usual ones."""
    names = _argument_names(model)
    media = samples.Media(**sources)
    if not given and not media and model.examples is not None:
        given = _examples(model.examples, names)
    if signature is None:
        slots = [Slot(name, t.dtype, list(t.shape)) for name, t in given.items()]
        slots = slots or samples.usual_slots(model, names)
    else:
        slots = [Slot(s["name"], DTYPES[s["dtype"]], s["shape"]) for s in signature]
    caches = [slot for slot in slots if _CACHE.match(slot.name)]
    slots = [slot for slot in slots if slot not in caches]
    given = {name: t for name, t in given.items() if not _is_empty_cache(name, t)}
    _reject_unknown(given, names, slots)
    bound = _bind(model, slots, names, given)
    inputs = Inputs()
    made = {argument: given[slot.name] for argument, slot in bound.items() if slot.name in given}
    made |= {name: tensor for name, tensor in given.items() if name in names}
    for argument in bound.keys() & made.keys():
        _check_fit(argument, made[argument], bound[argument])
    inputs.notes += samples.complete(model, bound, made, media)
    for argument, slot in bound.items():
        _check_fit(argument, made[argument], slot)
        inputs.feeds[slot.name] = made[argument].to(slot.dtype)
        if slot.dtype.is_floating_point:
            made[argument] = inputs.feeds[slot.name]  # both sides start from the rounded values
    rows = next((len(tensor) for tensor in made.values() if tensor.dim() > 0), 1)
    inputs.feeds |= {slot.name: _empty_cache(slot, rows) for slot in caches}
    order = sorted(made, key=lambda name: names.index(name) if name in names else len(names))
    inputs.arguments = {name: _for_reference(model, made[name]) for name in order}
    return inputs


def _argument_names(model: Model) -> list[str]:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    parameters = [p for _, part in entry_points(model) for p in parameters_of(part).values()]
    return list(dict.fromkeys(p.name for p in parameters if p.kind not in variadic))


def _examples(examples: Any, names: list[str]) -> dict[str, torch.Tensor]:
    if isinstance(examples, Mapping):
        return dict(examples)
    tensors = [examples] if isinstance(examples, torch.Tensor) else examples
    return dict(zip(names, tensors, strict=False))


def _is_empty_cache(name: str, tensor: torch.Tensor) -> bool:
    if not _CACHE.match(name):
        return False
    if tensor.numel() > 0 and (tensor.dim() > 1 or tensor.any()):
        raise Error(
            f"input `{name}` asks for a decode step, and only prefill is checked",
            help="leave the cache out of the inputs; empty ones are made",
        )
    return True


def _reject_unknown(given: dict[str, torch.Tensor], names: list[str], slots: list[Slot]) -> None:
    wanted = [slot.name for slot in slots]
    for name in given:
        if name not in names and name not in wanted:
            near = difflib.get_close_matches(name.lower(), [*wanted, *names], 1)
            raise Error(
                f"neither model has an input named `{name}`",
                note=f"the candidate takes {', '.join(wanted)}",
                help=f"did you mean `{near[0]}`?" if near else "key the inputs by argument name",
            )


def _bind(
    model: Model, slots: list[Slot], names: list[str], given: dict[str, torch.Tensor]
) -> dict[str, Slot]:
    """Pairs by name. Exporters often invent names, so the rest pair by kind and order."""
    bound = {slot.name: slot for slot in slots if slot.name in names or not names}
    usual = samples.usual_slots(model, names, optional=True) if model.config is not None else []
    kinds = {slot.name: slot.dtype.is_floating_point for slot in usual}
    kinds |= {name: tensor.is_floating_point() for name, tensor in given.items()}
    order = [name for name in names if name in given]
    order += [slot.name for slot in usual] or names
    for slot in slots:
        if bound.get(slot.name) is slot:
            continue
        floating = slot.dtype.is_floating_point
        free = [name for name in order if name not in bound]
        fitting = [name for name in free if kinds.get(name, floating) == floating]
        hinted = [
            n for n in free for word in ("mask", "type", "pos") if word in n and word in slot.name
        ]
        choices = hinted or fitting or [name for name in free if name in given]
        if not choices:
            raise Error(
                f"the candidate's input `{slot.name}` matches no argument of the reference",
                note=f"the reference takes {', '.join(names)}",
                help="export with input_names that are the reference's argument names",
            )
        bound[choices[0]] = slot
    return bound


def _check_fit(argument: str, tensor: torch.Tensor, slot: Slot) -> None:
    if tensor.is_floating_point() != slot.dtype.is_floating_point and "mask" not in argument:
        raise Error(
            f"input `{argument}` has the wrong dtype",
            note=f"the candidate takes {slot.dtype}; found {tensor.dtype}".replace("torch.", ""),
            help="save it with the dtype that the model takes",
        )
    if slot.shape is None:
        return
    sizes = zip(slot.shape, tensor.shape, strict=False)
    if len(slot.shape) != tensor.dim() or any(a != b for a, b in sizes if isinstance(a, int)):
        raise Error(
            f"input `{argument}` has the wrong shape",
            note=f"the candidate takes {slot.describe_shape()}; found {list(tensor.shape)}",
            help="give it that shape, or export the model with dynamic axes",
        )


def _empty_cache(slot: Slot, rows: int) -> torch.Tensor:
    if slot.dtype == torch.bool:
        return torch.zeros([1] * len(slot.shape or []), dtype=torch.bool)
    shape = [size if isinstance(size, int) else 0 for size in slot.shape or []]
    if shape.count(0) > 1:
        shape[shape.index(0)] = rows
    if 0 not in shape:
        raise Error(
            f"the candidate's cache `{slot.name}` has a fixed length, and only prefill is checked",
            help="export the model with a dynamic cache length, or with no cache",
        )
    return torch.zeros(shape, dtype=slot.dtype)


def _for_reference(model: Model, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        weights = (p.dtype for p in model.module.parameters() if p.is_floating_point())
        return tensor.to(next(weights, torch.float32))
    return tensor if tensor.dtype in (torch.bool, torch.uint8) else tensor.long()
