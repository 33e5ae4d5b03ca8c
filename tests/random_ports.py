"""Tiny random models with one local fault, whose sizes collide so that no axis can be told by its
length, on inputs that may leave little to compare."""

import copy
import math
import random
from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
from torch import nn

# Where each kind's output has its tokens.
TOKEN_AXES = {"mlp": 1, "attention": 1, "heads": 1, "heads-first": 2, "conv": 2, "pooling": None}
AXES = ("row", "token", "head", "channel")
MASKS = ("none", "ones", "zeros", "left", "left", "right", "right")
VALUES = ("normal", "normal", "normal", "zeros", "huge", "nan", "nan-column", "inf")


class Model(nn.Module):
    """Every kind passes through [rows, tokens, heads, size], which is where `fault` strikes."""

    def __init__(self, kind, heads, size, width):
        super().__init__()
        self.kind, self.split, self.fault = kind, (heads, size), lambda hidden: hidden
        inner = heads * size
        self.up = (
            nn.Conv1d(width, inner, 3, padding=1) if kind == "conv" else nn.Linear(width, inner)
        )
        if kind in ("attention", "heads", "heads-first"):
            self.query, self.key = nn.Linear(width, inner), nn.Linear(width, inner)
        if not kind.startswith("heads"):
            self.down = nn.Linear(inner, width)

    def forward(self, x, attention_mask=None):
        real = torch.ones_like(x[..., 0]) if attention_mask is None else attention_mask.to(x.dtype)
        hidden = self.fault(self.mix(x, real))
        if self.kind.startswith("heads"):
            return hidden if self.kind == "heads" else hidden.transpose(1, 2)
        y = self.down(hidden.flatten(2))
        if self.kind == "pooling":
            return (y * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        return y.transpose(1, 2) if self.kind == "conv" else y

    def mix(self, x, real):
        def by_head(tensor):
            return tensor.reshape(*x.shape[:2], *self.split)

        if hasattr(self, "query"):
            q, k, v = (by_head(part(x)).transpose(1, 2) for part in (self.query, self.key, self.up))
            scores = q @ k.transpose(2, 3) / self.split[1] ** 0.5 + (real[:, None, None] - 1) * 1e9
            return (scores.softmax(-1) @ v).transpose(1, 2)
        x = x * real[..., None]
        hidden = self.up(x.transpose(1, 2)).transpose(1, 2) if self.kind == "conv" else self.up(x)
        return by_head(hidden.relu())


@dataclass
class Case:
    title: str
    reference: Model
    port: Model
    inputs: dict
    ordinary: bool  # whether the inputs are normal values, with some real tokens


def draw(seed):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    common = dice.choice([4, 6, 8, 12])
    *shape, width = (common if dice.random() < 0.75 else dice.randint(3, 9) for _ in range(5))
    kind, mask, values = (dice.choice(choices) for choices in (list(TOKEN_AXES), MASKS, VALUES))
    reference = Model(kind, *shape[2:], width).eval()
    port = copy.deepcopy(reference)
    fault = _plant(port, shape, dice)
    inputs = {"x": _values(values, *shape[:2], width)}
    if mask != "none":
        inputs["attention_mask"] = _mask(mask, *shape[:2], dice)
    title = f"seed {seed}: {kind} {shape}, width {width}, mask {mask}, {values} inputs, {fault}"
    return Case(title, reference, port, inputs, values == "normal" and mask != "zeros")


def _plant(port, shape, dice):
    change = dice.choice(["scale", "offset", "weight"])
    axis = dice.randrange(2 if change == "weight" else 0, 4)
    # The ends are where padding lies, on whichever axis is taken for the tokens.
    index = dice.choice([0, shape[axis] - 1, dice.randrange(shape[axis])])
    place = torch.zeros(shape)
    place.select(axis, index).fill_(1)
    if change == "weight":
        port.up.weight.data[place[0, 0].flatten() == 1] *= -1
    elif change == "scale":
        gain = 1 + place
        port.fault = lambda hidden: hidden * gain
    else:
        port.fault = lambda hidden: hidden + place
    return f"wrong {change} in {AXES[axis]} {index}"


def _values(kind, *shape):
    x = torch.randn(shape) * {"zeros": 0, "huge": 1e18}.get(kind, 1)
    if kind == "nan-column":
        x[..., 0] = math.nan
    elif kind in ("nan", "inf"):
        x[torch.rand(shape) < 0.03] = float(kind)
    return x


def _mask(kind, rows, tokens, dice):
    if kind in ("zeros", "ones"):
        return torch.full((rows, tokens), int(kind == "ones"))
    lengths = torch.tensor([dice.randint(tokens // 2, tokens - 1) for _ in range(rows)])
    mask = (torch.arange(tokens) < lengths[:, None]).long()
    return mask.flip(1) if kind == "left" else mask


def true_error(case, port):
    """Relative L2 of plain ONNX Runtime against plain PyTorch, at the real tokens where PyTorch is
    finite. None if there is no such value."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(port.SerializeToString(), options)
    (actual,) = session.run(None, {name: t.numpy() for name, t in case.inputs.items()})
    with torch.no_grad():
        expected = case.reference(**case.inputs).double().numpy()
    axis = TOKEN_AXES[case.reference.kind]
    if axis and "attention_mask" in case.inputs:
        real = case.inputs["attention_mask"].numpy() == 1
        expected, actual = (np.moveaxis(t, axis, 1)[real] for t in (expected, actual))
    finite = np.isfinite(expected)
    if not finite.any():
        return None
    error = np.linalg.norm(actual[finite] - expected[finite])
    return error / max(np.linalg.norm(expected[finite]), 1e-30) if np.isfinite(error) else math.inf
