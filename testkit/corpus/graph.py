"""Finds the nodes that a reference module became, and edits them in place."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper


class NotApplicableError(Exception):
    """This model or graph has no place for the edit."""


class Graph:
    def __init__(self, model: onnx.ModelProto, scopes: dict[str, str]) -> None:
        self.model = model
        self.scopes = scopes
        self._serial = itertools.count(10_000)
        # For each module, the names of its weight and its product before quantization.
        self.products: dict[str, tuple[str, str]] = {}

    @property
    def nodes(self) -> Any:
        return self.model.graph.node

    def module_of(self, node: NodeProto) -> str | None:
        if node.op_type == "Conv" and not node.name.startswith("/"):
            # Dynamo gives a convolution the metadata of the BatchNorm folded into it.
            return node.input[1].removeprefix("model.").rpartition(".")[0]
        for entry in node.metadata_props:
            if entry.key == "pkg.torch.onnx.name_scopes":
                scopes = ["", *ast.literal_eval(entry.value)]
                return scopes[-2].removeprefix("model").removeprefix(".")
        scope = node.name.rpartition("/")[0]
        return self.scopes.get(scope, self.scopes.get(re.sub(r"_\d+$", "", scope)))

    def nodes_of(self, path: str, *op_types: str) -> list[NodeProto]:
        """The module's own nodes, optionally of the given types; never empty."""
        nodes = [n for n in self.nodes if not op_types or n.op_type in op_types]
        nodes = [n for n in nodes if self.module_of(n) == path]
        if not nodes:
            raise NotApplicableError(f"no {' or '.join(op_types) or 'node'} in {path}")
        return nodes

    def product(self, path: str) -> NodeProto:
        """The node that multiplies by the module's weight."""
        return self.nodes_of(path, "MatMul", "Gemm", "Conv")[0]

    def has_array(self, name: str) -> bool:
        return any(tensor.name == name for tensor in self.model.graph.initializer)

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._initializer(name)).copy()

    def set_array(self, name: str, array: np.ndarray) -> None:
        """Overwrites an initializer, keeping its type."""
        array = np.asarray(array, dtype=self.array(name).dtype)
        self._initializer(name).CopyFrom(numpy_helper.from_array(array, name))

    def constant(self, array: np.ndarray) -> str:
        name = self.new_name()
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def new_name(self) -> str:
        return f"val_{next(self._serial)}"

    def weight(self, path: str) -> np.ndarray:
        """A copy of the module's weight, output channels first."""
        node = self.product(path)
        array = self.array(node.input[1])
        return array.T if _inputs_first(node) else array

    def set_weight(self, path: str, weight: np.ndarray) -> None:
        node = self.product(path)
        self.set_array(node.input[1], weight.T if _inputs_first(node) else weight)

    def insert(
        self, anchor: NodeProto, op_type: str, inputs: list[str], **attributes: Any
    ) -> NodeProto:
        """Adds a node just before the anchor, with a name and metadata like the anchor's."""
        scope, slash, _ = anchor.name.rpartition("/")
        name = f"{scope}{slash or 'node_'}{op_type}_{next(self._serial)}"
        node = helper.make_node(op_type, inputs, [self.new_name()], name, **attributes)
        node.metadata_props.extend(anchor.metadata_props)
        index = next(i for i, n in enumerate(self.nodes) if n.output[0] == anchor.output[0])
        self.nodes.insert(index, node)
        return self.nodes[index]

    def append(self, node: NodeProto, op_type: str, *operands: str, **attributes: Any) -> NodeProto:
        """Passes the node's output through one more operation, which is returned."""
        moved = self.insert(node, node.op_type, list(node.input), domain=node.domain)
        moved.attribute.extend(node.attribute)
        name = node.name.replace(node.op_type, op_type) + f"_{next(self._serial)}"
        replacement = helper.make_node(
            op_type, [moved.output[0], *operands], list(node.output), name, **attributes
        )
        replacement.metadata_props.extend(node.metadata_props)
        node.CopyFrom(replacement)
        return node

    def remove(self, nodes: list[NodeProto]) -> None:
        outputs = {node.output[0] for node in nodes}
        for index in reversed(range(len(self.nodes))):
            if self.nodes[index].output[0] in outputs:
                del self.nodes[index]

    def drop_unused_initializers(self) -> None:
        graph = self.model.graph
        used = {name for body in bodies(graph) for node in body.node for name in node.input}
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]

    def _initializer(self, name: str) -> onnx.TensorProto:
        for tensor in self.model.graph.initializer:
            if tensor.name == name:
                return tensor
        raise NotApplicableError(f"{name} is not an initializer")


def bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, then every If and Loop body inside it."""
    yield graph
    for node in graph.node:
        for entry in node.attribute:
            if entry.HasField("g"):
                yield from bodies(entry.g)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    kept = [entry for entry in node.attribute if entry.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(name, value)])


def _inputs_first(node: NodeProto) -> bool:
    return node.op_type != "Conv" and not attribute(node, "transB", 0)
