"""Steps and clipping ranges that are far from what the data needs."""

import numpy as np

from testkit.corpus.calibrated import read_levels, write_levels
from testkit.corpus.fault import kind
from testkit.corpus.graph import Graph, NotApplicableError
from testkit.corpus.survey import Survey


def _names(graph: Graph, path: str) -> tuple[str, str]:
    if path not in graph.products:
        raise NotApplicableError(f"{path} has no product with a constant weight")
    return graph.products[path]


def _rescale_weight(graph: Graph, path: str, factor: float) -> None:
    """Rounds an 8-bit weight again, with its step multiplied by the factor."""
    name, _ = _names(graph, path)
    levels, zero = graph.array(f"{name}_quantized"), graph.array(f"{name}_zero_point")
    # Only weights with one step for the whole tensor have a zero point other than zero.
    offset = float(zero.flat[0])
    limits = np.iinfo(levels.dtype)
    rounded = np.round((levels - offset) / factor) + offset
    graph.set_array(f"{name}_quantized", np.clip(rounded, limits.min, limits.max))
    graph.set_array(f"{name}_scale", graph.array(f"{name}_scale") * factor)


def _rescale_output(graph: Graph, path: str, factor: float) -> None:
    name = f"{_names(graph, path)[1]}_scale"
    graph.set_array(name, graph.array(name) * factor)


@kind("int8", "quantization", Survey.linears, common=True)
def weight_step_large(graph: Graph, path: str, _: object) -> None:
    """The step of an 8-bit weight is 32 times too large."""
    _rescale_weight(graph, path, 32)


@kind("int8", "quantization", Survey.linears, common=True)
def weight_range_small(graph: Graph, path: str, _: object) -> None:
    """An 8-bit weight is clipped to an eighth of its range."""
    _rescale_weight(graph, path, 1 / 8)


@kind("int8-static", "quantization", Survey.linears, common=True)
def activation_step_large(graph: Graph, path: str, _: object) -> None:
    """The step of a layer's 8-bit output is 32 times too large."""
    _rescale_output(graph, path, 32)


@kind("int8-static", "quantization", Survey.linears, common=True)
def activation_range_small(graph: Graph, path: str, _: object) -> None:
    """A layer's 8-bit output is clipped to a tenth of its range."""
    _rescale_output(graph, path, 1 / 10)


@kind("block4", "quantization", Survey.linears, common=True)
def block_step_large(graph: Graph, path: str, _: object) -> None:
    """The steps of a 4-bit weight are 6 times too large."""
    name, _output = _names(graph, path)
    write_levels(graph, name, np.round(read_levels(graph, name) / 6))
    graph.set_array(f"{name}_scales", graph.array(f"{name}_scales") * 6)
