"""Small models that trigger publicly reported wrong-number bugs of ONNX Runtime's CPU provider.

Each ONNX file is a faithful port of its PyTorch model: onnx.reference agrees with PyTorch, so any
difference is the engine's. The graphs are built node by node because an exporter may rewrite the
pattern that triggers the bug. Initializers carry their state_dict names.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

WIDTH = 16
EPSILON = 1e-5
REPORTS = "https://github.com/microsoft/onnxruntime"


class PadMaxPool(nn.Module):
    """A stem that pads with zeros before pooling, so border maxima are never negative."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.pad = nn.ZeroPad2d(1)
        self.pool = nn.MaxPool2d(3, stride=2)
        self.head = nn.Conv2d(8, 4, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.pool(self.pad(self.stem(image))))


class DroppedAxisNorm(nn.Module):
    """RMS norm's arithmetic without keepdim: row statistics broadcast along the columns."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x / (x.pow(2).mean(-1) + EPSILON).sqrt() * self.weight


class NormBlock(nn.Module):
    """Takes exactly WIDTH rows, which the norm's broadcast needs."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.norm = DroppedAxisNorm()
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.embed(tokens)))


class IdentityPermute(nn.Module):
    """An MLP with a permute that keeps the axis order, as layout-generic code leaves behind."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.embed(tokens).tanh().permute(0, 1))


class NearestUpsample(nn.Module):
    """Stretches 26 frames to 64, so output frame 32 falls exactly on input frame 13."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv1d(3, 8, 3, padding=1)
        self.upsample = nn.Upsample(size=64, mode="nearest")
        self.head = nn.Conv1d(8, 4, 1)

    def forward(self, signal: Tensor) -> Tensor:
        return self.head(self.upsample(self.stem(signal)))


def _seeded(model: nn.Module) -> nn.Module:
    """Fill the weights from NumPy's frozen legacy stream, which no library release changes."""
    random = np.random.RandomState(0)
    with torch.no_grad():
        for parameter in model.parameters():
            values = random.standard_normal(tuple(parameter.shape)) / parameter[0].numel() ** 0.5
            parameter.copy_(torch.from_numpy(values))
    return model.eval()


def pad_maxpool() -> nn.Module:
    return _seeded(PadMaxPool())


def rmsnorm_keepdims() -> nn.Module:
    return _seeded(NormBlock())


def gemm_identity_transpose() -> nn.Module:
    return _seeded(IdentityPermute())


def resize_nearest() -> nn.Module:
    return _seeded(NearestUpsample())


def _normal(*shape: int) -> np.ndarray:
    return np.random.RandomState(1).standard_normal(shape).astype(np.float32)


def _node(operator: str, inputs: Sequence[str], output: str, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(operator, inputs, [output], name=f"{output}_{operator}", **attributes)


def _layer(operator: str, module: str, x: str, output: str, **attributes: Any) -> onnx.NodeProto:
    return _node(operator, [x, f"{module}.weight", f"{module}.bias"], output, **attributes)


def _write(
    folder: Path,
    model: nn.Module,
    inputs: Mapping[str, Any],
    nodes: Sequence[onnx.NodeProto],
    opset: int,
    constants: Mapping[str, np.ndarray] | None = None,
) -> None:
    with torch.no_grad():
        output = model(**{name: torch.from_numpy(array) for name, array in inputs.items()})
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    weights.update(constants or {})
    float32 = onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        nodes,
        type(model).__name__,
        [helper.make_tensor_value_info(name, float32, x.shape) for name, x in inputs.items()],
        [helper.make_tensor_value_info("output", float32, tuple(output.shape))],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    # The oldest IR version that fits the opset, so that older releases can load the file.
    proto = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    onnx.checker.check_model(proto, full_check=True)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **inputs)


def write_pad_maxpool(folder: Path) -> None:
    """The fusion moves the zeros into MaxPool's own padding, which acts as minus infinity."""
    nodes = [
        _layer("Conv", "stem", "image", "features", pads=[1, 1, 1, 1]),
        _node("Pad", ["features", "pads"], "padded"),
        _node("MaxPool", ["padded"], "pooled", kernel_shape=[3, 3], strides=[2, 2]),
        _layer("Conv", "head", "pooled", "output"),
    ]
    constants = {"pads": np.array([0, 0, 1, 1, 0, 0, 1, 1], np.int64)}
    _write(folder, pad_maxpool(), {"image": _normal(1, 3, 12, 12)}, nodes, 18, constants)


def write_rmsnorm_keepdims(folder: Path) -> None:
    """The fusion ignores keepdims=0 and puts a true row-wise RMS norm in the pattern's place."""
    nodes = [
        _layer("Gemm", "embed", "tokens", "hidden", transB=1),
        _node("Pow", ["hidden", "two"], "squared"),
        _node("ReduceMean", ["squared"], "power", axes=[-1], keepdims=0),
        _node("Add", ["power", "epsilon"], "safe_power"),
        _node("Sqrt", ["safe_power"], "rms"),
        _node("Div", ["hidden", "rms"], "unit"),
        _node("Mul", ["unit", "norm.weight"], "normed"),
        _layer("Gemm", "head", "normed", "output", transB=1),
    ]
    constants = {"two": np.array(2, np.float32), "epsilon": np.array(EPSILON, np.float32)}
    _write(folder, rmsnorm_keepdims(), {"tokens": _normal(WIDTH, 8)}, nodes, 17, constants)


def write_gemm_identity_transpose(folder: Path) -> None:
    """The fusion sets transA without reading perm; a square operand keeps that silent."""
    nodes = [
        _layer("Gemm", "embed", "tokens", "hidden", transB=1),
        _node("Tanh", ["hidden"], "activated"),
        _node("Transpose", ["activated"], "permuted", perm=[0, 1]),
        _layer("Gemm", "head", "permuted", "output", transB=1),
    ]
    _write(folder, gemm_identity_transpose(), {"tokens": _normal(WIDTH, 8)}, nodes, 18)


def write_resize_nearest(folder: Path) -> None:
    """The kernel divides by a float32 scale, lands just under 13 and takes frame 12."""
    nodes = [
        _layer("Conv", "stem", "signal", "features", pads=[1, 1]),
        _node(
            "Resize",
            ["features", "", "", "sizes"],
            "upsampled",
            mode="nearest",
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        ),
        _layer("Conv", "head", "upsampled", "output"),
    ]
    constants = {"sizes": np.array([1, 8, 64], np.int64)}
    _write(folder, resize_nearest(), {"signal": _normal(1, 3, 26)}, nodes, 18, constants)


@dataclass(frozen=True)
class Case:
    """One reported bug and the diagnosis that a checker should reach."""

    name: str
    report: str
    version: str
    """An onnxruntime release on which the case reproduces."""
    cause: Literal["optimizer", "kernel"]
    culprit: str
    """The name to put in optimization.disable_specified_optimizers, or the operator type."""
    factory: Callable[[], nn.Module]
    write: Callable[[Path], None]
    """Writes model.onnx and inputs.npz, keyed by forward argument name, into a folder."""


CASES: tuple[Case, ...] = (
    Case(
        name="pad_maxpool",
        report=f"{REPORTS}/issues/24737",
        version="1.27.0",
        cause="optimizer",
        culprit="Pad_Fusion",
        factory=pad_maxpool,
        write=write_pad_maxpool,
    ),
    Case(
        name="rmsnorm_keepdims",
        report=f"{REPORTS}/pull/31144",
        version="1.32.0",
        cause="optimizer",
        culprit="SimplifiedLayerNormFusion",
        factory=rmsnorm_keepdims,
        write=write_rmsnorm_keepdims,
    ),
    Case(
        name="gemm_identity_transpose",
        report=f"{REPORTS}/issues/32228",
        version="1.27.0",
        cause="optimizer",
        culprit="GemmTransposeFusion",
        factory=gemm_identity_transpose,
        write=write_gemm_identity_transpose,
    ),
    Case(
        name="resize_nearest",
        report=f"{REPORTS}/issues/12098",
        version="1.32.0",
        cause="kernel",
        culprit="Resize",
        factory=resize_nearest,
        write=write_resize_nearest,
    ),
)
