"""Converts an fp32 graph with ONNX Runtime's own tools, as users do."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.onnx_model import OnnxModel

from testkit.corpus.architecture import Arrays
from testkit.corpus.graph import NotApplicableError

BLOCK = 32


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    converter = OnnxModel(model)
    converter.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converter.topological_sort(is_deterministic=True)
    return converter.model


def to_dynamic_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    # The tool stops at a convolution whose weight is computed.
    stored = {tensor.name for tensor in model.graph.initializer}
    computed = [
        n.name for n in model.graph.node if n.op_type == "Conv" and n.input[1] not in stored
    ]
    # Unsigned weights, since signed ones saturate on CPUs without VNNI: the port would be
    # healthy on one machine and faulty on another.
    return _quantize(
        quantization.quantize_dynamic,
        model,
        weight_type=QuantType.QUInt8,
        nodes_to_exclude=computed,
    )


def to_static_int8(model: onnx.ModelProto, batches: Iterable[Arrays]) -> onnx.ModelProto:
    # Seven-bit weights, for the same reason.
    return _quantize(
        quantization.quantize_static,
        model,
        calibration_data_reader=_Calibration(batches),
        op_types_to_quantize=["MatMul", "Gemm", "Conv"],
        activation_type=QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )


def to_block4(model: onnx.ModelProto) -> onnx.ModelProto:
    quantizer = MatMulNBitsQuantizer(model, block_size=BLOCK, is_symmetric=True)
    quantizer.process()
    if not any(node.op_type == "MatMulNBits" for node in quantizer.model.model.graph.node):
        raise NotApplicableError("no MatMul with a constant weight")
    return quantizer.model.model


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Arrays]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Arrays | None:
        return next(self._batches, None)


def _quantize(tool: Callable[..., None], model: onnx.ModelProto, **options: Any) -> onnx.ModelProto:
    # The tools transpose Gemm weights and then trip over the shapes recorded for them.
    del model.graph.value_info[:]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source.onnx"), Path(folder, "target.onnx")
        onnx.save(model, source)
        tool(source, target, **options)
        return onnx.load(target)
