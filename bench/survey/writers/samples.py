"""The samples that PyTorch tests its own operators and modules on: one seeded choice for each."""

import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

from bench.survey import onnx_ports
from bench.survey.port import Arrays, Reference, Writer, seed_weights

OPERATORS = {
    f"op.{info.full_name}": info
    for info in op_db
    if torch.float32 in info.supported_dtypes("cpu") and not info.has_nondeterministic_output
}
MODULES = {info.name: info for info in module_db}
MAX_INPUTS = 6


class _Call(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


class Sample(torch.nn.Module):
    """Takes the sample's float tensors as inputs, and keeps its other arguments as they are."""

    def __init__(self, inner: torch.nn.Module, arguments: Any, keywords: Any) -> None:
        super().__init__()
        self.inner = inner
        self.leaves, self.tree = pytree.tree_flatten((tuple(arguments), dict(keywords)))
        self.places = [
            place
            for place, leaf in enumerate(self.leaves)
            if isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float32
        ][:MAX_INPUTS]

    def inputs(self) -> dict[str, torch.Tensor]:
        return {f"x{n}": self.leaves[at].detach().contiguous() for n, at in enumerate(self.places)}

    def forward(
        self,
        x0: Any,
        x1: Any = None,
        x2: Any = None,
        x3: Any = None,
        x4: Any = None,
        x5: Any = None,
    ) -> tuple[Any, ...]:
        given = dict(zip(self.places, (x0, x1, x2, x3, x4, x5), strict=False))
        leaves = [given.get(place, leaf) for place, leaf in enumerate(self.leaves)]
        arguments, keywords = pytree.tree_unflatten(leaves, self.tree)
        return tuple(pytree.tree_leaves(self.inner(*arguments, **keywords)))


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)  # some samples draw their settings from it


def operator(name: str, seed: int) -> Reference:
    info = OPERATORS[name]
    _seed(seed)
    samples = info.sample_inputs("cpu", torch.float32, set_seed=False)
    return _choose((Sample(_Call(info.op), (s.input, *s.args), s.kwargs) for s in samples), seed)


def module(name: str, seed: int) -> Reference:
    info = MODULES[name]
    _seed(seed)
    samples = []
    for sample in info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=False
    ):
        made, called = sample.constructor_input, sample.forward_input
        inner = info.module_cls(*made.args, **made.kwargs)
        if not any(map(torch.nn.parameter.is_lazy, inner.parameters())):
            seed_weights(inner, seed)
        samples.append(Sample(inner, called.args, called.kwargs))
    return _choose(samples, seed)


def _choose(samples: Iterable[Sample], seed: int) -> Reference:
    """Among the larger half, since many samples are scalars or empty."""
    ranked = sorted(samples, key=lambda s: -sum(x.numel() for x in s.inputs().values()))
    larger = ranked[: len(ranked) // 2 + 1]
    random.Random(seed).shuffle(larger)
    for sample in larger:
        reference = Reference(sample.eval(), sample.inputs())
        try:
            runs = [_run_seeded(reference, attempt) for attempt in range(4)]
        except (RuntimeError, TypeError):
            continue
        same = partial(np.array_equal, equal_nan=True)
        if runs[0] and all(
            array.size
            and not np.iscomplexobj(array)
            and np.isfinite(array).any()
            and all(same(array, run[name]) for run in runs)
            for name, array in runs[0].items()
        ):
            return reference
    raise ValueError("no sample takes floats and gives real, finite and repeatable tensors")


def _run_seeded(reference: Reference, seed: int) -> Arrays:
    """PyTorch's samples reset the seed before a random operator, which would hide that it is."""
    _seed(seed)
    with mock.patch.object(torch, "manual_seed"):
        return reference.run()


WRITERS = {
    "operators": Writer(lambda: list(OPERATORS), onnx_ports.EXPORTERS, operator, onnx_ports.write),
    "modules": Writer(lambda: list(MODULES), onnx_ports.EXPORTERS, module, onnx_ports.write),
}
