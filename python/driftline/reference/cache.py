"""Finds the tensors in whatever a model keeps between steps: keys, values and recurrent state."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# The arguments that take a cache; a result holds the new one under the same name.
ARGUMENTS = ("cache", "past_key_values", "cache_params", "past_key_value", "kv_cache", "past")
_KINDS = {"keys": "key", "values": "value", "key_cache": "key", "value_cache": "value"}
_SIDES = {"self_attention_cache": "decoder", "cross_attention_cache": "encoder"}
_BY_POSITION = ("key", "value", "encoder.key", "encoder.value")


@dataclass
class State:
    """One tensor of a cache, and the place that holds it."""

    name: str  # "0.key", "3.encoder.value", "1.conv_states"
    holder: Any
    key: Any
    axis: int = -1  # along which it holds a row for each token; -1 if it has none
    grows: bool = False  # it keeps every token, not just the last few

    @property
    def tensor(self) -> torch.Tensor:
        found: torch.Tensor = self.holder[self.key]
        return found

    @property
    def fixed(self) -> bool:
        """Whether it is written once, as the keys of an encoder's output are."""
        return ".encoder." in self.name

    def last_rows(self, count: int) -> torch.Tensor:
        """What a step of `count` tokens wrote."""
        return self.tensor.narrow(self.axis, -count, count) if self.grows else self.tensor

    def overwrite(self, rows: torch.Tensor) -> None:
        """Replaces the last rows, or all. The old tensor may be shared, so it is left alone."""
        rows = rows.to(self.tensor.dtype)
        if self.grows:
            kept = self.tensor.size(self.axis) - rows.size(self.axis)
            rows = torch.cat([self.tensor.narrow(self.axis, 0, kept), rows], self.axis)
        self.holder[self.key] = rows if self.grows else rows.clone()


class Arguments(dict[str, torch.Tensor]):
    """A cache that a plain module takes as tensors, and returns as its last outputs."""

    def __init__(self, tensors: Any = (), axes: dict[str, int] | None = None) -> None:
        super().__init__(tensors)
        self.axes = axes or {
            name: list(t.shape).index(0) for name, t in self.items() if 0 in t.shape
        }


def states_of(cache: Any) -> list[State]:
    if isinstance(cache, Arguments):
        return [State(n, cache, n, cache.axes.get(n, -1), n in cache.axes) for n in cache]
    return [_state(path, holder, key) for path, holder, key in _tensors(cache, ())]


def _tensors(item: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    holder = item if isinstance(item, list | dict) else getattr(item, "__dict__", {})
    if len(path) > 5 or isinstance(item, torch.nn.Module) or hasattr(item, "to_json_string"):
        return
    for key, part in enumerate(holder) if isinstance(holder, list) else holder.items():
        if not isinstance(part, torch.Tensor):
            yield from _tensors(part, (*path, key))
        elif part.is_floating_point() and part.dim() >= 2:
            yield (*path, key), holder, key


def _state(path: tuple[Any, ...], holder: Any, key: Any) -> State:
    numbers = [part for part in path if isinstance(part, int)] or [0]
    words = [part for part in path if isinstance(part, str) and part != "layers"]
    names = [_SIDES.get(word, _KINDS.get(word, word)) for word in words]
    if not names and len(numbers) == 2 and numbers[1] < len(_BY_POSITION):
        names = [_BY_POSITION[numbers.pop()]]
    name = ".".join(map(str, [numbers[0], *names, *filter(None, numbers[1:])]))
    state = State(name, holder, key)
    if "conv" in name:
        state.axis = state.tensor.dim() - 1
    elif not state.fixed and (name.endswith((".key", ".value")) or not names):
        state.axis, state.grows = state.tensor.dim() - 2, True
    return state


def split(result: Any, opaque: bool = False) -> tuple[Any, Any]:
    """A model's result without its cache, and the cache, which is None if it holds none.

    With `opaque`, any object may be the cache, though no tensor can be found in it.
    """
    if isinstance(result, Mapping):
        name = next((name for name in ARGUMENTS if name in result), None)
        return {key: item for key, item in result.items() if key != name}, result.get(name)
    for at, item in enumerate(result if isinstance(result, tuple) else ()):
        is_object = opaque and hasattr(item, "__dict__")
        if not isinstance(item, torch.Tensor) and (is_object or states_of(writable(item))):
            return result[:at] + result[at + 1 :], item
    return result, None


def writable(cache: Any) -> Any:
    """Older models return nested tuples, and take lists just as well."""
    return [writable(part) for part in cache] if isinstance(cache, list | tuple) else cache


def fork(cache: Any) -> Any:
    """A copy to run a step on. Keys and values are only ever added to, so they are shared."""
    shared = {id(s.tensor): s.tensor for s in states_of(cache) if s.grows or s.fixed}
    return copy.deepcopy(cache, shared)


def unbounded(config: Any) -> Any:
    """An empty cache that keeps the rows past a sliding window, or None if none slides.

    The mask hides those rows. A port that wrongly reads one can be imitated only if it is there.
    """
    try:
        import transformers

        cache = transformers.DynamicCache(config=config)
        sliding = [layer for layer in cache.layers if hasattr(layer, "sliding_window")]
    except Exception:
        return None
    for layer in sliding:
        layer.sliding_window = 1 << 30
    return cache if sliding and not config.is_encoder_decoder else None
