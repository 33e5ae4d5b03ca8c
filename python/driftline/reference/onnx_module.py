"""An ONNX file as a reference: a module that computes its nodes in PyTorch, in fp32."""

import inspect
import re
from typing import Any

import torch
from torch import nn

from driftline.errors import Error, require, summarize
from driftline.reference.onnx_operators import OPERATORS

NOTE = "the reference is an export, not a golden one: a fault that both files share is not seen"
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")


class _Scope(nn.Module):
    """Stands for a module of the exported model, so that its nodes are reported under its name."""

    def forward(self, function: Any, *arguments: Any) -> Any:
        return function(*arguments)


def _scope_of(node: Any) -> list[str]:
    """From the newer exporter's metadata, or else from a name such as /encoder/layer.0/Add."""
    scopes = [p.value for p in node.metadata_props if p.key == "pkg.torch.onnx.name_scopes"]
    quoted = re.findall(r"'([^']*)'", scopes[0])[:-1] if scopes else []
    path = quoted[-1] if quoted else node.name.rpartition("/")[0]
    return [word for word in re.split(r"[./]", path) if word]


class OnnxModule(nn.Module):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._onnx = require("onnx", "for an ONNX reference")
        try:
            inliner = require("onnx.inliner", "for an ONNX reference")
            loaded = self._onnx.load(path)
            graph = (inliner.inline_local_functions(loaded) if loaded.functions else loaded).graph
        except Exception as error:
            raise Error(
                "cannot load the reference",
                where=path,
                note=summarize(error),
                help="export it again",
            ) from error
        opset = next(
            entry.version for entry in loaded.opset_import if entry.domain in ("", "ai.onnx")
        )
        self._stored: dict[str, torch.Tensor] = {}
        for tensor in graph.initializer:
            self._store(tensor.name, self._tensor(tensor))
        self._inputs = [port.name for port in graph.input if port.name not in self._stored]
        self._outputs = [port.name for port in graph.output]
        self._nodes = [self._read(node, opset, path) for node in graph.node]
        self._last_reader = {name: at for at, node in enumerate(self._nodes) for name in node[3]}
        tables = [
            self._stored.get(n[3][0])
            for n in self._nodes
            if n[0] == "Gather" and n[3][1] == "input_ids"
        ]
        self.vocabulary = next((len(table) for table in tables if table is not None), None)
        self.arguments = [re.sub(r"\W|^(?=\d)", "_", name) for name in self._inputs]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.signature = inspect.Signature(
            [inspect.Parameter(name, kind) for name in self.arguments]
        )

    def _tensor(self, stored: Any) -> torch.Tensor:
        values = self._onnx.numpy_helper.to_array(stored)
        narrow = stored.data_type in (10, 16)
        return torch.from_numpy(values.astype("float32") if narrow else values.copy())

    def _store(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point() and tensor.numel() > 1:
            tensor = self._parameters[name] = nn.Parameter(tensor, requires_grad=False)
        self._stored[name] = tensor

    def _read(self, node: Any, opset: int, path: str) -> tuple[Any, ...]:
        known = node.op_type in OPERATORS or node.op_type == "Constant"
        if not known or node.domain not in ("", "ai.onnx"):
            raise Error(
                f"an ONNX reference cannot hold {node.op_type} nodes",
                where=path,
                help="the reference comes before the candidate; give the PyTorch model, or an "
                "export that is not optimised or quantized",
            )
        attributes: dict[str, Any] = {"opset": opset, "outputs": len(node.output)}
        for attribute in node.attribute:
            value = self._onnx.helper.get_attribute_value(attribute)
            attributes[attribute.name] = (
                self._tensor(value) if attribute.type == attribute.TENSOR else value
            )
        if node.op_type == "Constant":
            self._store(node.output[0], torch.as_tensor(attributes[node.attribute[0].name]))
        scope: nn.Module = self
        for word in _scope_of(node) or ["graph"]:
            scope = scope._modules.setdefault(word, _Scope()) or scope
        return node.op_type, scope, attributes, list(node.input), list(node.output)

    def forward(self, *positional: torch.Tensor, **named: torch.Tensor) -> dict[str, torch.Tensor]:
        given = self.signature.bind(*positional, **named).arguments.values()
        values: dict[str, Any] = self._stored | dict(zip(self._inputs, given, strict=True))
        for at, (operator, scope, attributes, reads, makes) in enumerate(self._nodes):
            if operator == "Constant":
                continue
            inputs = [values[name] if name else None for name in reads]
            # As a number, a factor or epsilon is one that a diagnosis can change.
            if operator in _ARITHMETIC and reads[1] in self._stored and values[reads[1]].dim() == 0:
                inputs[1] = values[reads[1]].item()
            result = scope(OPERATORS[operator], attributes, *inputs)
            values.update(
                zip(makes, result if isinstance(result, tuple) else [result], strict=False)
            )
            for name in {name for name in reads if self._last_reader[name] == at} - {
                *self._outputs,
                "",
            }:
                del values[name]
        return {name: values[name] for name in self._outputs}
