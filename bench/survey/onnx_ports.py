"""Exports with `torch.onnx`, and runs ONNX files on plain ONNX Runtime."""

import contextlib
import functools
import io
from pathlib import Path
from unittest import mock

import onnxruntime
import torch
from transformers import masking_utils

from bench.survey.port import FP32_LIMIT, Arrays, Port, Reference, Tensors, relative_error

EXPORTERS = ("torchscript", "dynamo")


class _Positional(torch.nn.Module):
    def __init__(self, reference: Reference) -> None:
        super().__init__()
        self.model, self.reference = reference.module, reference

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.reference.inputs, tensors, strict=True))
        return tuple(self.reference.call(inputs).values())


def session(path: Path, optimize: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def run(path: Path, inputs: Tensors, optimize: bool = True) -> Arrays:
    engine = session(path, optimize)
    feed = {value.name: inputs[value.name].numpy() for value in engine.get_inputs()}
    names = [value.name for value in engine.get_outputs()]
    return dict(zip(names, engine.run(names, feed), strict=True))


def write(reference: Reference, exporter: str, folder: Path) -> Port:
    """With dynamic axes if that port holds at a second size, and else with fixed ones."""
    path, expected = folder / "model.onnx", reference.run()
    if reference.resized and exporter == "torchscript":
        with contextlib.suppress(Exception):
            _export(reference, exporter, path, list(expected), dynamic=True)
            resized = relative_error(reference.run(reference.resized), run(path, reference.resized))
            error = relative_error(expected, run(path, reference.inputs))
            if max(error, resized) <= FP32_LIMIT:
                return Port(path.name, error, note="dynamic")
    _export(reference, exporter, path, list(expected), dynamic=False)
    try:
        error = relative_error(expected, run(path, reference.inputs))
    except Exception as refusal:
        return Port(path.name, float("inf"), note=f"the engine refuses it: {refusal}"[:400])
    if error <= FP32_LIMIT:
        return Port(path.name, error, note="static")
    unoptimized = relative_error(expected, run(path, reference.inputs, optimize=False))
    return Port(path.name, error, note=f"{unoptimized:.1e} off with the optimiser off")


@functools.cache
def warm_up() -> None:
    """The dynamo exporter's first use takes seconds, which each fork would pay again."""
    model = torch.nn.Linear(2, 2).eval()
    with contextlib.redirect_stderr(io.StringIO()):
        torch.onnx.export(model, (torch.ones(1, 2),), dynamo=True, verbose=False)


def _export(
    reference: Reference, exporter: str, path: Path, outputs: list[str], dynamic: bool
) -> None:
    options = {"dynamo": True, "verbose": False, "external_data": False}
    patch = contextlib.nullcontext()
    if exporter == "torchscript":
        options = {"dynamo": False, "opset_version": 18}
        # It cannot export the search for packed sequences, and the inputs have none.
        patch = mock.patch.object(masking_utils, "find_packed_sequence_indices", return_value=None)
    if dynamic:
        options["dynamic_axes"] = {
            name: {
                axis: "batch" if axis == 0 else f"length_{size}"
                for axis, size in enumerate(tensor.shape)
                if size != reference.resized[name].shape[axis]
            }
            for name, tensor in reference.inputs.items()
        }
    with torch.no_grad(), patch:
        torch.onnx.export(
            _Positional(reference).eval(),
            tuple(tensor.clone() for tensor in reference.inputs.values()),
            str(path),
            input_names=list(reference.inputs),
            output_names=outputs,
            **options,
        )
