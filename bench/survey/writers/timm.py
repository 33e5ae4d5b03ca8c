"""The smallest model of each of timm's families, with seeded weights."""

import contextlib
import importlib
import re

import torch

from bench.survey import onnx_ports
from bench.survey.port import Reference, Writer, seed_weights

try:
    importlib.import_module("torchvision")
except RuntimeError:
    # Built for another PyTorch, it lacks operators that it names on import. timm calls none.
    for operator in ("nms", "qnms"):
        schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        torch.library.define(f"torchvision::{operator}", schema)
timm = importlib.import_module("timm")

MAX_PARAMETERS = 40_000_000
SMALL = r"test|atto|femto|pico|nano|xxs|tiny|xs|mini|small|_[bst]0|_0[0-5]|_ti?(_|$)"


def _parameters(name: str) -> float:
    with contextlib.suppress(Exception), torch.device("meta"):
        return sum(p.numel() for p in timm.create_model(name).parameters())
    return float("inf")


def build(architecture: str, seed: int) -> Reference:
    """Building every model to count its parameters is slow, so their names narrow the choice."""
    names = timm.list_models(module=architecture.removeprefix("timm."))
    likely = sorted(names, key=lambda name: not re.search(SMALL, name))[:4]
    name = min(likely, key=_parameters)
    torch.manual_seed(seed)
    if MAX_PARAMETERS < (count := _parameters(name)) < float("inf"):
        raise ValueError(f"{name} has {count} parameters")
    model = timm.create_model(name, num_classes=16).eval()
    seed_weights(model, seed)
    channels, *sides = model.pretrained_cfg["input_size"]
    for shape in ((64, 64), sides):
        reference = Reference(model, {"x": torch.randn(2, channels, *shape)})
        with contextlib.suppress(AssertionError, RuntimeError):
            reference.run()
            break
    return reference


def families() -> list[str]:
    return [f"timm.{module}" for module in timm.list_modules()]


WRITERS = {"timm": Writer(families, onnx_ports.EXPORTERS, build, onnx_ports.write)}
