"""A kind of fault, and the label that planting it earns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from testkit.corpus.survey import Survey, family, parent

Targets = Callable[[Survey], list[str]]
# The answers that count as right. Each is the whole list of modules that a report should name.
Blame = Callable[[Survey, list[str]], list[list[str]]]


def planted_modules(_: Survey, paths: list[str]) -> list[list[str]]:
    return [paths]


def or_parents(_: Survey, paths: list[str]) -> list[list[str]]:
    """For a wrong value on its way into or out of a module, which either side could own."""
    return [paths, [parent(path) for path in paths]]


@dataclass(frozen=True)
class Kind:
    name: str
    stage: str
    cause: str
    description: str
    targets: Targets
    blame: Blame
    # Called once for each module, with that module's path and a generator.
    plant: Callable[[Any, str, np.random.Generator], None]
    # Whether most architectures have a place for it, so that each takes only a share of these.
    common: bool


KINDS: dict[str, Kind] = {}

# Converting a reference with large enough values is all it takes, so there is nothing to plant.
OVERFLOW = Kind(
    name="overflow",
    stage="conversion",
    cause="overflow",
    description="The layer's output passes the largest fp16 value.",
    targets=Survey.linears,
    blame=planted_modules,
    plant=lambda *_: None,
    common=False,
)


def kind(
    stage: str, cause: str, targets: Targets, blame: Blame = planted_modules, common: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Registers a planting function under its name, with its docstring as the description.

    Stage `code` edits the PyTorch model before export. `graph` edits the exported fp32 graph,
    `contrib` a fused operator in it, and a precision's name the graph quantized that way.
    """

    def register(plant: Callable[..., None]) -> Callable[..., None]:
        name = plant.__name__.replace("_", "-")
        KINDS[name] = Kind(name, stage, cause, plant.__doc__ or "", targets, blame, plant, common)
        return plant

    return register


@dataclass(frozen=True)
class Fault:
    kind: Kind
    paths: tuple[str, ...]


def choose(kind: Kind, survey: Survey, where: str, rng: np.random.Generator) -> Fault:
    """Picks `any` module, one of the `first` or `last` third, or one module in `all` layers."""
    targets = kind.targets(survey)
    third = max(1, len(targets) // 3)
    pool = {"first": targets[:third], "last": targets[-third:]}.get(where, targets)
    path = pool[rng.integers(len(pool))]
    if where == "all":
        return Fault(kind, tuple(other for other in targets if family(other) == family(path)))
    return Fault(kind, (path,))
