"""Runs a model's own attention code a block of queries at a time, so no matrix of scores is held.

The product of queries and keys is only promised. So is whatever is done to it row by row, until a
product with the values needs the rows. Any other use computes it whole.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

LONG = 512  # queries, from which this pays
_BLOCK = 64
_PRODUCTS = ("matmul", "bmm")
_BY_ENTRY = ("to", "_to_copy", "masked_fill", "where")
Rows = Callable[[slice], torch.Tensor]


class _Scores(torch.Tensor):
    rows: Rows
    whole: torch.Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, rows: Rows, count: int) -> "_Scores":
        first = rows(slice(1))
        shape = (*first.shape[:-2], count, first.size(-1))
        made: _Scores = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype)
        made.rows, made.whole = rows, None
        return made

    def computed(self) -> torch.Tensor:
        if self.whole is None:
            self.whole = self.rows(slice(None))
        return self.whole

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        promised = [item for item in args if isinstance(item, _Scores) and item.whole is None]
        if promised and not func._schema.is_mutable:
            scores, count = promised[0], promised[0].size(-2)
            if _name(func) in _PRODUCTS and scores is args[0] and args[1].dim() > 1:
                blocks = (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))
                return torch.cat([func(scores.rows(block), args[1]) for block in blocks], -2)
            if _keeps_rows_apart(func, args):
                parts = [_rows_of(item, count) for item in args]
                return _Scores(lambda at: func(*(p(at) for p in parts), **(kwargs or {})), count)
        args, kwargs = tree_map_only(_Scores, _Scores.computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__)


def _keeps_rows_apart(func: Any, args: Any) -> bool:
    if _name(func) in ("softmax", "_softmax", "_safe_softmax"):
        return args[1] in (-1, args[0].dim() - 1)
    if _name(func) == "dropout":
        return not args[2]
    return _name(func) in _BY_ENTRY or torch.Tag.pointwise in func.tags


def _rows_of(item: Any, count: int) -> Callable[[slice], Any]:
    if isinstance(item, _Scores) and item.whole is None:
        return item.rows
    if isinstance(item, torch.Tensor) and item.dim() > 1 and item.size(-2) == count:
        return lambda at: item[..., at, :]
    return lambda _: item


class InBlocks(TorchDispatchMode):
    """Use it inside torch.inference_mode(), where composite operations arrive whole."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _name(func) in _PRODUCTS and all(type(t) is torch.Tensor and t.dim() > 2 for t in args):
            queries, keys = args
            if not kwargs and min(queries.size(-2), keys.size(-1)) >= max(LONG, 2 * keys.size(-2)):
                keys = keys.contiguous()
                return _Scores(lambda at: func(queries[..., at, :], keys), queries.size(-2))
        return func(*args, **(kwargs or {}))
