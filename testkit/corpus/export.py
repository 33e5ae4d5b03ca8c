"""Runs a PyTorch model, or exports it with either exporter."""

import contextlib
import inspect
import io
from dataclasses import dataclass
from unittest import mock

import onnx
import torch
from torch import nn
from transformers import masking_utils

from testkit.corpus.architecture import Arrays

OPSET = 18


@dataclass(frozen=True)
class Form:
    """How a port is produced. The exporter `contrib` writes the graph node by node."""

    exporter: str = "torchscript"
    attention: str = "eager"
    dynamic: bool = False


class Port(nn.Module):
    """The usual export wrapper: positional tensors in, a tuple of tensors out, no cache."""

    def __init__(self, model: nn.Module, inputs: Arrays, outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.model = model
        self.input_names = list(inputs)
        self.output_names = list(outputs)
        parameters = inspect.signature(model.forward).parameters
        self.options = {"use_cache": False} if "use_cache" in parameters else {}
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.input_names, tensors, strict=True)), **self.options)
        return tuple(result[name] for name in self.output_names)

    def arguments(self, inputs: Arrays) -> tuple[torch.Tensor, ...]:
        tensors = (torch.from_numpy(array) for array in inputs.values())
        return tuple(t.to(self.model.dtype) if t.is_floating_point() else t for t in tensors)

    @torch.no_grad()
    def run(self, inputs: Arrays) -> Arrays:
        outputs = (tensor.float().numpy() for tensor in self(*self.arguments(inputs)))
        return dict(zip(self.output_names, outputs, strict=True))


def export(port: Port, inputs: Arrays, form: Form) -> onnx.ModelProto:
    axes = {name: _dynamic_axes(name) if form.dynamic else {} for name in inputs}
    names = {"input_names": port.input_names, "output_names": port.output_names}
    arguments = port.arguments(inputs)
    with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
        if form.exporter == "dynamo":
            shapes = tuple(dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in inputs)
            program = torch.onnx.export(
                port,
                arguments,
                dynamo=True,
                dynamic_shapes=(shapes,) if form.dynamic else None,
                verbose=False,
                **names,
            )
            return program.model_proto
        file = io.BytesIO()
        # TorchScript cannot export the search for packed sequences, and the inputs have none.
        with mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=None):
            torch.onnx.export(
                port, arguments, file, dynamo=False, opset_version=OPSET, dynamic_axes=axes, **names
            )
    model = onnx.load_from_string(file.getvalue())
    if port.model.dtype == torch.bfloat16:
        # Conv and the pools take bf16 from opset 22 on, which this exporter cannot be asked for.
        # No operator that it writes here changed its meaning in between.
        model.opset_import[0].version = 22
        model.ir_version = 10
    return model


def _dynamic_axes(name: str) -> dict[int, str]:
    if name in ("input_ids", "attention_mask"):
        return {0: "batch", 1: "sequence"}
    if name == "decoder_input_ids":
        return {0: "batch", 1: "decoder_sequence"}
    return {0: "batch"}
