"""The ONNX operators that exporters write for a float model, as PyTorch calls.

Each takes the node's attributes, then its inputs; one that was left out is None.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Attributes = dict[str, Any]
Operator = Callable[..., Any]

# By ONNX's number. Narrow floats are widened, as they are for any reference.
TYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32}
TYPES |= {7: torch.int64, 9: torch.bool, 10: torch.float32, 11: torch.float64, 16: torch.float32}

_SAME = {"Add": "add", "Sub": "sub", "Mul": "mul", "Pow": "pow", "Sqrt": "sqrt", "Neg": "neg"}
_SAME |= {"Abs": "abs", "Exp": "exp", "Log": "log", "Erf": "erf", "Tanh": "tanh", "Relu": "relu"}
_SAME |= {"Sigmoid": "sigmoid", "Sin": "sin", "Cos": "cos", "Reciprocal": "reciprocal"}
_SAME |= {"Floor": "floor", "Ceil": "ceil", "Where": "where", "MatMul": "matmul", "IsNaN": "isnan"}
_SAME |= {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}
_SAME |= {"And": "logical_and", "Or": "logical_or", "Not": "logical_not", "Sign": "sign"}


def _listed(given: Any, otherwise: Any = None) -> Any:
    """An input or attribute that holds sizes or axes."""
    return given.tolist() if isinstance(given, Tensor) else otherwise if given is None else given


def _divide(_: Attributes, a: Tensor, b: Any) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _reduce(function: Operator) -> Operator:
    def run(at: Attributes, x: Tensor, axes: Any = None) -> Any:
        axes = _listed(axes, at.get("axes"))
        if not axes and at.get("noop_with_empty_axes"):
            return x
        return function(x, dim=axes or list(range(x.dim())), keepdim=bool(at.get("keepdims", 1)))

    return run


def _gemm(at: Attributes, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b = a.t() if at.get("transA") else a, b.t() if at.get("transB") else b
    alpha = at.get("alpha", 1)
    return a @ b * alpha if c is None else torch.addmm(c, a, b, alpha=alpha, beta=at.get("beta", 1))


def _window(at: Attributes, x: Tensor) -> Attributes:
    """The strides and padding of a convolution or pool."""
    rank = x.dim() - 2
    pads = at.get("pads", [0] * 2 * rank)
    if at.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID") or pads[:rank] != pads[rank:]:
        raise NotImplementedError("its padding differs between the two sides of an axis")
    return {"stride": at.get("strides", 1), "padding": pads[:rank]}


def _convolve(at: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    more = {"dilation": at.get("dilations", 1), "groups": at.get("group", 1)}
    return getattr(functional, f"conv{x.dim() - 2}d")(x, weight, bias, **_window(at, x), **more)


def _pool(at: Attributes, x: Tensor, kind: str, **more: Any) -> Any:
    pool = getattr(functional, f"{kind}_pool{x.dim() - 2}d")
    return pool(
        x, at["kernel_shape"], **_window(at, x), ceil_mode=bool(at.get("ceil_mode")), **more
    )


def _softmax(function: Operator) -> Operator:
    def run(at: Attributes, x: Tensor) -> Any:
        if at["opset"] >= 13:
            return function(x, at.get("axis", -1))
        return function(x.flatten(at.get("axis", 1)), -1).reshape(x.shape)

    return run


def _reshape(at: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    copied = not at.get("allowzero")
    return x.reshape([x.size(i) if n == 0 and copied else n for i, n in enumerate(shape.tolist())])


def _unsqueeze(at: Attributes, x: Tensor, axes: Any = None) -> Tensor:
    axes = _listed(axes, at.get("axes"))
    axes = [axes] if isinstance(axes, int) else axes
    return functools.reduce(torch.unsqueeze, sorted(a % (x.dim() + len(axes)) for a in axes), x)


def _squeeze(at: Attributes, x: Tensor, axes: Any = None) -> Tensor:
    axes = _listed(axes, at.get("axes"))
    return x.squeeze() if axes is None else x.squeeze(axes)


def _split(at: Attributes, x: Tensor, sizes: Any = None) -> Any:
    axis = at.get("axis", 0)
    return torch.split(
        x, _listed(sizes, at.get("split")) or math.ceil(x.size(axis) / at["outputs"]), axis
    )


def _slice(
    _: Attributes, x: Tensor, starts: Tensor, ends: Tensor, axes: Any = None, steps: Any = None
) -> Tensor:
    count = len(starts)
    places = zip(
        starts.tolist(),
        ends.tolist(),
        _listed(axes, range(count)),
        _listed(steps, [1] * count),
        strict=True,
    )
    for start, end, axis, step in places:
        kept = range(x.size(axis))[start:end:step]
        if step > 0:
            x = torch.ops.aten.slice(x, axis, kept.start, kept.stop, step)
        else:
            x = x.index_select(axis, torch.tensor(list(kept), dtype=torch.long))
    return x


def _gather(at: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    axis = at.get("axis", 0) % x.dim()
    if axis == 0 and x.dim() == 2 and isinstance(x, torch.nn.Parameter) and not (indices < 0).any():
        return functional.embedding(indices, x)
    if indices.dim() == 0:
        return x.select(axis, int(indices))
    where: list[Any] = [slice(None)] * axis
    return x[(*where, indices.long())]


def _gather_points(at: Attributes, x: Tensor, indices: Tensor) -> Tensor:
    if at.get("batch_dims"):
        raise NotImplementedError("it has batch_dims")
    return x[indices.unbind(-1)]


def _scatter_points(at: Attributes, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    if at.get("reduction", b"none") not in (b"none", b"add"):
        raise NotImplementedError("its reduction is not a sum")
    return x.index_put(indices.unbind(-1), updates, at.get("reduction") == b"add")


def _pad(at: Attributes, x: Tensor, pads: Tensor, fill: Any = None, axes: Any = None) -> Tensor:
    axes = [axis % x.dim() for axis in _listed(axes, range(x.dim()))]
    before, after = pads.tolist()[: len(axes)], pads.tolist()[len(axes) :]
    by_axis = {axis: pair for axis, *pair in zip(axes, before, after, strict=True) if any(pair)}
    sizes = [
        n
        for axis in reversed(range(min(by_axis, default=x.dim()), x.dim()))
        for n in by_axis.get(axis, (0, 0))
    ]
    mode = (
        at.get("mode", b"constant")
        .decode()
        .replace("edge", "replicate")
        .replace("wrap", "circular")
    )
    return functional.pad(
        x, sizes, mode, None if fill is None or mode != "constant" else float(fill)
    )


def _sum_along(at: Attributes, x: Tensor, axis: Tensor) -> Tensor:
    if at.get("exclusive") or at.get("reverse"):
        raise NotImplementedError("it is exclusive or reversed")
    return x.cumsum(int(axis), dtype=x.dtype)


def _plain(name: str) -> Operator:
    return lambda _, *inputs: getattr(torch, name)(*inputs)


OPERATORS: dict[str, Operator] = {name: _plain(own) for name, own in _SAME.items()} | {
    "Div": _divide,
    "Mod": lambda at, a, b: torch.fmod(a, b) if at.get("fmod") else torch.remainder(a, b),
    "Min": lambda _, *tensors: functools.reduce(torch.minimum, tensors),
    "Max": lambda _, *tensors: functools.reduce(torch.maximum, tensors),
    "Clip": lambda at, x, low=None, high=None: x.clamp(
        _listed(low, at.get("min")), _listed(high, at.get("max"))
    ),
    "Gelu": lambda at, x: functional.gelu(x, approximate=at.get("approximate", b"none").decode()),
    "LeakyRelu": lambda at, x: functional.leaky_relu(x, at.get("alpha", 0.01)),
    "Elu": lambda at, x: functional.elu(x, at.get("alpha", 1.0)),
    "Softplus": lambda _, x: functional.softplus(x),
    "HardSwish": lambda _, x: functional.hardswish(x),
    "HardSigmoid": lambda at, x: (x * at.get("alpha", 0.2) + at.get("beta", 0.5)).clamp(0, 1),
    "Softmax": _softmax(torch.softmax),
    "LogSoftmax": _softmax(torch.log_softmax),
    "Gemm": _gemm,
    "Einsum": lambda at, *tensors: torch.einsum(at["equation"].decode(), *tensors),
    "Conv": _convolve,
    "MaxPool": lambda at, x: _pool(at, x, "max", dilation=at.get("dilations", 1)),
    "AveragePool": lambda at, x: _pool(
        at, x, "avg", count_include_pad=bool(at.get("count_include_pad"))
    ),
    "GlobalAveragePool": lambda _, x: x.mean(list(range(2, x.dim())), keepdim=True),
    "BatchNormalization": lambda at, x, gain, bias, mean, variance: functional.batch_norm(
        x, mean, variance, gain, bias, eps=at.get("epsilon", 1e-5)
    ),
    "InstanceNormalization": lambda at, x, gain, bias: functional.instance_norm(
        x, weight=gain, bias=bias, eps=at.get("epsilon", 1e-5)
    ),
    "LayerNormalization": lambda at, x, gain, bias=None: functional.layer_norm(
        x, x.shape[at.get("axis", -1) :], gain, bias, at.get("epsilon", 1e-5)
    ),
    "RMSNormalization": lambda at, x, gain: functional.rms_norm(
        x, x.shape[at.get("axis", -1) :], gain, at.get("epsilon", 1e-5)
    ),
    "ReduceMean": _reduce(torch.mean),
    "ReduceSum": _reduce(torch.sum),
    "ReduceMax": _reduce(torch.amax),
    "ReduceMin": _reduce(torch.amin),
    "ReduceL2": _reduce(torch.linalg.vector_norm),
    "CumSum": _sum_along,
    "Identity": lambda _, x: x,
    "Cast": lambda at, x: x.to(TYPES[at["to"]]),
    "CastLike": lambda _, x, like: x.to(like.dtype),
    "Shape": lambda at, x: torch.tensor(
        x.shape[at.get("start", 0) : at.get("end")], dtype=torch.long
    ),
    "ConstantOfShape": lambda at, shape: (
        at.get("value", torch.zeros(1)).reshape(()).expand(shape.tolist())
    ),
    "Range": lambda _, *tensors: torch.arange(*(t.item() for t in tensors), dtype=tensors[0].dtype),
    "Trilu": lambda at, x, k=None: (torch.triu if at.get("upper", 1) else torch.tril)(
        x, 0 if k is None else int(k)
    ),
    "Reshape": _reshape,
    "Flatten": lambda at, x: x.reshape(
        math.prod(x.shape[: at.get("axis", 1)]), math.prod(x.shape[at.get("axis", 1) :])
    ),
    "Transpose": lambda at, x: x.permute(at.get("perm", list(reversed(range(x.dim()))))),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Expand": lambda _, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Tile": lambda _, x, repeats: x.repeat(repeats.tolist()),
    "Concat": lambda at, *tensors: torch.cat(tensors, at["axis"]),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Gather": _gather,
    "GatherND": _gather_points,
    "ScatterND": _scatter_points,
}
