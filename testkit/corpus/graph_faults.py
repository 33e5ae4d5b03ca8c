"""Faults planted in an exported fp32 graph: extra nodes, wrong attributes and wrong weights."""

import numpy as np
from numpy.random import Generator
from onnx import NodeProto
from torch import nn

from testkit.corpus.fault import kind
from testkit.corpus.graph import Graph, attribute, set_attribute
from testkit.corpus.survey import Survey, matrix, parent

_VALUE_FOR_KEY = {"k_proj": "v_proj", "key": "value", "k": "v"}


def _convolutions(survey: Survey) -> list[str]:
    return survey.of_class("Conv[12]d")


def _weighted(survey: Survey) -> list[str]:
    chosen = {*survey.linears(), *_convolutions(survey)}
    return [path for path in survey.modules if path in chosen]


def _biased(survey: Survey) -> list[str]:
    return [path for path in _weighted(survey) if survey.modules[path].bias is not None]


def _square(survey: Survey) -> list[str]:
    return [p for p in survey.linears() if len(set(matrix(survey.modules[p]).shape)) == 1]


def _padded(survey: Survey) -> list[str]:
    paths = survey.of_class("Conv[12]d|MaxPool2d")
    return [path for path in paths if np.any(survey.modules[path].padding)]


def _key_projections(survey: Survey) -> list[str]:
    return [path for path in survey.linears() if path.rpartition(".")[2] in _VALUE_FOR_KEY]


def _value_projection(path: str) -> str:
    attention, _, key = path.rpartition(".")
    return f"{attention}.{_VALUE_FOR_KEY[key]}"


def _with_value_projections(_: Survey, paths: list[str]) -> list[list[str]]:
    return [[name for path in paths for name in (path, _value_projection(path))]]


def _or_folded_norm(survey: Survey, paths: list[str]) -> list[list[str]]:
    """A convolution's node also holds the BatchNorm after it."""
    norms = [survey.following(path) for path in paths]
    folded = all(isinstance(survey.modules[norm], nn.BatchNorm2d) for norm in norms)
    return [paths, norms] if folded else [paths]


def _or_enclosing(survey: Survey, paths: list[str]) -> list[list[str]]:
    return [*_or_folded_norm(survey, paths), [parent(path) for path in paths]]


def _product(graph: Graph, path: str) -> NodeProto:
    """The last node of a linear layer or convolution."""
    return graph.nodes_of(path, "MatMul", "Gemm", "Conv", "Add")[-1]


@kind("graph", "scale", _weighted, _or_folded_norm, common=True)
def output_doubled(graph: Graph, path: str, _: Generator) -> None:
    """The layer's output is doubled."""
    graph.append(_product(graph, path), "Mul", graph.constant(np.array(2, np.float32)))


@kind("graph", "scale", _weighted, _or_folded_norm)
def output_slightly_large(graph: Graph, path: str, _: Generator) -> None:
    """The layer's output is 0.5% too large."""
    graph.append(_product(graph, path), "Mul", graph.constant(np.array(1.005, np.float32)))


@kind("graph", "offset", _biased, _or_folded_norm)
def bias_dropped(graph: Graph, path: str, _: Generator) -> None:
    """The layer's bias is not added."""
    node = _product(graph, path)
    if node.op_type == "Add":
        node.input[:] = [name for name in node.input if not graph.has_array(name)]
        node.op_type = "Identity"
    else:
        del node.input[2:]


@kind("graph", "offset", _weighted, _or_folded_norm, common=True)
def bias_added(graph: Graph, path: str, rng: Generator) -> None:
    """A small bias that the reference does not have is added."""
    weight = graph.weight(path)
    bias = rng.normal(0, 0.01, (len(weight), *[1] * (weight.ndim - 2))).astype(np.float32)
    graph.append(_product(graph, path), "Add", graph.constant(bias))


@kind("graph", "zeros", _weighted, _or_folded_norm, common=True)
def tail_unwritten(graph: Graph, path: str, _: Generator) -> None:
    """The last 40 elements of the layer's output are zero."""
    node = graph.append(_product(graph, path), "Reshape", graph.integers(-1))
    shape = graph.insert(node, "Shape", [node.input[0]]).output[0]
    node = graph.append(node, "Slice", graph.integers(0), graph.integers(-40))
    node = graph.append(node, "Pad", graph.integers(0, 40))
    graph.append(node, "Reshape", shape)


@kind("graph", "layout", lambda survey: survey.of_class("Conv2d"), _or_enclosing)
def height_and_width_swapped(graph: Graph, path: str, _: Generator) -> None:
    """The convolution's output has its rows and columns exchanged."""
    graph.append(graph.product(path), "Transpose", perm=[0, 1, 3, 2])


@kind("graph", "padding", _padded)
def padding_one_sided(graph: Graph, path: str, _: Generator) -> None:
    """One unit of padding moves from the start of each axis to its end."""
    node = graph.nodes_of(path, "Conv", "MaxPool")[0]
    before, after = np.reshape(attribute(node, "pads"), (2, -1))
    set_attribute(node, "pads", [*(before - 1).tolist(), *(after + 1).tolist()])


@kind("graph", "padding", lambda survey: [p for p in _padded(survey) if p in _convolutions(survey)])
def padding_reflected(graph: Graph, path: str, _: Generator) -> None:
    """The convolution's input is padded by reflection, where the reference pads with zeros."""
    node = graph.product(path)
    before, after = np.reshape(attribute(node, "pads"), (2, -1))
    pads = graph.integers(0, 0, *before, 0, 0, *after)
    node.input[0] = graph.insert(node, "Pad", [node.input[0], pads], mode="reflect").output[0]
    set_attribute(node, "pads", [0] * 2 * len(before))


@kind("graph", "weights", _square, common=True)
def weight_transposed(graph: Graph, path: str, _: Generator) -> None:
    """A square weight is transposed."""
    graph.set_weight(path, graph.weight(path).T)


@kind("graph", "weights", _key_projections, _with_value_projections, common=True)
def weights_swapped(graph: Graph, path: str, _: Generator) -> None:
    """The key and value weights are exchanged."""
    other = _value_projection(path)
    key, value = graph.weight(path), graph.weight(other)
    graph.set_weight(path, value)
    graph.set_weight(other, key)


@kind("graph", "weights", _weighted, _or_folded_norm, common=True)
def weight_rows_wrong(graph: Graph, path: str, rng: Generator) -> None:
    """Two output channels have other weights."""
    weight = graph.weight(path)
    rows = rng.choice(len(weight), 2, replace=False)
    weight[rows] = rng.normal(0, weight.std(), weight[rows].shape)
    graph.set_weight(path, weight)


@kind("graph", "weights", _weighted, _or_folded_norm, common=True)
def weight_noise(graph: Graph, path: str, rng: Generator) -> None:
    """The weight carries noise of 1% of its spread."""
    weight = graph.weight(path)
    graph.set_weight(path, weight + rng.normal(0, 0.01 * weight.std(), weight.shape))
