"""Weights that are not in this process's memory: on disk, or on another device.

To the model, a deferred weight is an ordinary tensor on the CPU. An operation that reads one
fetches it, runs where it is, and lets it go again. What only rearranges or retypes weights gives
another deferred one, so a loader may rename, cast and stack them without reading a byte.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from driftline.errors import Error

_COPIES = {"_to_copy", "clone", "cat", "stack"}


class Deferred(torch.Tensor):
    fetch: Callable[[], torch.Tensor]
    fill: Callable[[torch.Tensor], torch.Tensor] | None = None  # copies it out, never held whole
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: torch.Tensor, fetch: Callable[[], torch.Tensor]) -> "Deferred":
        """Has the shape, strides and type of `like`, as what `fetch` returns must."""
        with torch.inference_mode(False):  # PyTorch cannot make a view of two kinds of tensor
            made: Deferred = torch.Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
            )
        made.fetch = fetch
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = (args, kwargs or {})
        tensors = [item for item in tree_leaves(given) if isinstance(item, torch.Tensor)]
        rearranges = func.is_view or func.overloadpacket.__name__ in _COPIES
        if rearranges and all(isinstance(tensor, Deferred) for tensor in tensors):
            return _defer(func, given)
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], Deferred):
            target, source = args[:2]
            if source.fill and source.shape == target.shape and target.is_contiguous():
                return source.fill(target)
        if func._schema.is_mutable and isinstance(args[0], Deferred):
            raise Error("it writes to a weight, which --memory and --device cannot follow")
        args, kwargs = tree_map_only(Deferred, lambda weight: weight.fetch(), given)
        devices = [t.device for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        device = next((device for device in devices if device.type != "cpu"), None)
        if device is None:
            return func(*args, **kwargs)
        place = "cpu" if func._schema.is_mutable else device
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(place), (args, kwargs))
        return tree_map_only(torch.Tensor, lambda t: t.cpu(), func(*args, **kwargs))


def fetch_for_good(homes: list[dict[Any, Any]]) -> None:
    """Puts an ordinary parameter in the place of each deferred one. Tied ones stay tied."""
    weights = {id(w): w for home in homes for w in home.values() if isinstance(w, Deferred)}
    with torch.inference_mode(False):
        fetched = {key: torch.nn.Parameter(w.fetch(), False) for key, w in weights.items()}
    for home in homes:
        home.update({name: fetched[id(w)] for name, w in home.items() if id(w) in fetched})


def _outline(item: Any) -> Any:
    if isinstance(item, Deferred):
        return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta")
    return torch.device("meta") if isinstance(item, torch.device) else item


def _defer(func: Any, given: tuple[Any, Any]) -> Any:
    args, kwargs = tree_map(_outline, given)
    outline = func(*args, **kwargs)
    if func.overloadpacket.__name__ in ("detach", "alias"):
        twin = Deferred(outline, given[0][0].fetch)
        twin.fill = given[0][0].fill
        return twin
    if outline is args[0]:
        return given[0][0]

    def fetch() -> Any:
        args, kwargs = tree_map_only(Deferred, lambda weight: weight.fetch(), given)
        return func(*args, **kwargs)

    if isinstance(outline, torch.Tensor):
        return Deferred(outline, fetch)
    return [Deferred(part, lambda i=i: fetch()[i]) for i, part in enumerate(outline)]  # type: ignore[misc]
