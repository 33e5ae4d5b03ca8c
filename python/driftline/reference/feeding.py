"""Derives what a cached candidate takes besides tokens: empty caches, lengths and wide masks."""

import re
from dataclasses import dataclass

import torch

from driftline.errors import Error
from driftline.reference.loading import Model
from driftline.reference.samples import Slot

_CACHE_NAME = re.compile(r"past|cache|(?<!hidden_)state|(^|[._])kv", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"len|pos|past|index|idx|offset|step|start", re.IGNORECASE)


@dataclass
class Progress:
    """How far a generation has come, with the tokens of the present pass counted in."""

    mask: torch.Tensor  # [rows, tokens so far]; zero marks padding
    new: int

    @property
    def past(self) -> int:
        return self.mask.size(1) - self.new

    def positions(self) -> torch.Tensor:
        return (self.mask.long().cumsum(-1) - 1).clamp(min=0)[:, self.past :]


def is_named_as_cache(slot: Slot) -> bool:
    signal = slot.dtype.is_floating_point and "mask" not in slot.name
    return signal and _CACHE_NAME.search(slot.name) is not None


def has_rotary_axes(slot: Slot) -> bool:
    """Positions as [axes, rows, tokens]. Text has the same on each axis."""
    return slot.name == "position_ids" and len(slot.shape or []) == 3 and slot.size(0) is not None


def is_derived(slot: Slot, tokens: Slot | None) -> bool:
    """Whether the input describes the step in a form that the reference has no argument for."""
    if slot.name == "use_cache_branch" or has_rotary_axes(slot):
        return True
    rank = len(slot.shape or [])
    if "mask" in slot.name and "encoder" not in slot.name:
        width = slot.size(rank - 1) if rank else None
        return rank > 2 or (tokens is not None and width not in (None, tokens.size(1)))
    counts = not slot.dtype.is_floating_point and _LENGTH_NAME.search(slot.name) is not None
    return counts and slot is not tokens and (rank < 2 or "len" in slot.name)


def derive(slot: Slot, progress: Progress) -> torch.Tensor:
    name, rank, (rows, total) = slot.name.lower(), len(slot.shape or []), progress.mask.shape
    if name == "use_cache_branch":
        return torch.full([1] * rank, progress.past > 0)
    if "mask" in name:
        return _mask(slot, progress)
    if has_rotary_axes(slot):
        return progress.positions().repeat(slot.size(0) or 1, 1, 1).to(slot.dtype)
    if "seqlens" in name:
        counts = progress.mask.sum(1) - 1
    elif "pos" in name and "start" not in name and rank == 1:
        counts = torch.arange(progress.past, total)
    else:
        by_row = rank > 0 and slot.size(0) in (None, rows)
        counts = torch.full([rows if by_row else 1], total if "total" in name else progress.past)
    return counts.reshape([-1, *[1] * (rank - 1)] if rank else []).to(slot.dtype)


def real_tokens(mask: torch.Tensor, count: int) -> torch.Tensor:
    """Of a prompt of `count` tokens, from a mask in any form that `derive` gives."""
    if mask.dim() <= 2:
        return mask[..., :count]
    seen = mask == 0 if mask.is_floating_point() else mask != 0
    return seen.flatten(1, -2).any(1)[:, :count].long()


def _mask(slot: Slot, progress: Progress) -> torch.Tensor:
    """As wide as a fixed cache. With more than two axes it is causal, and additive if float."""
    rank, total = len(slot.shape or []), progress.mask.size(1)
    width = slot.size(rank - 1) or total
    if width < total:
        raise Error(f"the candidate's `{slot.name}` has room for only {width} tokens")
    seen = torch.nn.functional.pad(progress.mask != 0, (0, width - total))
    if rank == 2:
        return seen.to(slot.dtype)
    causal = torch.arange(width) <= torch.arange(progress.past, total)[:, None]
    seen = (seen[:, None] & causal).reshape(len(seen), *[1] * (rank - 3), progress.new, width)
    if not slot.dtype.is_floating_point:
        return seen.to(slot.dtype)
    return torch.zeros(seen.shape, dtype=slot.dtype).masked_fill(~seen, torch.finfo(slot.dtype).min)


def longest_prompt(model: Model, derived: list[Slot], caches: list[Slot], steps: int) -> int:
    """One that leaves room for `steps` more tokens among the positions, and in a fixed buffer."""
    limit = model.setting("max_position_embeddings", 0)
    rooms = [limit - 2] if limit > 2 else []
    widths = [slot.size(len(slot.shape or [0]) - 1) for slot in derived if "mask" in slot.name]
    fixed = [s for s in caches if len(s.shape or []) == 4 and None not in map(s.size, (1, 2, 3))]
    rooms += [width for width in widths if width] or [
        max(slot.size(1) or 0, slot.size(2) or 0) for slot in fixed[:1]
    ]
    room = min(rooms, default=1 << 30)
    return max(room - steps, min(room // 2, 3), 1)


def empty_cache(model: Model, slot: Slot, rows: int, batch: object, room: int) -> torch.Tensor:
    """Zeros, `room` long where the length is free. `batch` is what the graph calls that axis."""
    if slot.shape is None:
        raise Error(
            f"the candidate's cache `{slot.name}` declares no shape",
            help="export the model with the shapes of its inputs",
        )
    sizes = {axis: size for axis, size in enumerate(slot.shape) if isinstance(size, int)}
    free = [axis for axis in range(len(slot.shape)) if axis not in sizes]
    named = [a for a in free if "batch" in str(slot.shape[a]) or slot.shape[a] == (batch or None)]
    heads = model.setting("num_attention_heads", 1)
    for axis in named[:1] or (free[:1] if len(free) > 1 else []):
        sizes[axis] = rows * (heads if "heads" in str(slot.shape[axis]) else 1)
        free.remove(axis)
    if len(free) > 1 and free[-1] == len(slot.shape) - 1:
        sizes[free.pop()] = model.setting("head_dim") or model.setting("hidden_size", 0) // heads
    if len(free) > 1:
        sizes[free.pop(0)] = model.setting("num_key_value_heads", heads)
    return torch.zeros([sizes.get(axis, room) for axis in range(len(slot.shape))], dtype=slot.dtype)
