"""What a writer is given and what it hands back. Nothing here uses driftline."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

Arrays = dict[str, np.ndarray]
Tensors = dict[str, torch.Tensor]

# The relative error of the plain outputs up to which a port in fp32 is healthy.
FP32_LIMIT = 1e-4
# The same for a port with integer weights. Seeded weights round far worse than trained ones.
QUANTIZED_LIMIT = 0.5


def stable_hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


@dataclass
class Reference:
    module: torch.nn.Module
    inputs: Tensors
    # Inputs of other sizes, for a writer that can leave axes dynamic.
    resized: Tensors | None = None
    tokenizer: Any = None

    def call(self, inputs: Tensors) -> Tensors:
        """The tensors at the top level of the module's result."""
        cached = "use_cache" in inspect.signature(self.module.forward).parameters
        result = self.module(**inputs, **({"use_cache": False} if cached else {}))
        if not isinstance(result, Mapping):
            parts = result if isinstance(result, tuple | list) else [result]
            result = {f"output_{index}": part for index, part in enumerate(parts)}
        found = {k: v for k, v in result.items() if isinstance(v, torch.Tensor) and k != "loss"}
        # In ONNX an output cannot have an input's name, so Optimum calls it `out_sample`.
        return {f"out_{k}" if k in inputs else k: v for k, v in found.items()}

    def varied(self) -> Tensors:
        """Other inputs of the same shapes: noisy signals, and the tokens in another order."""
        generator = torch.Generator().manual_seed(2)

        def vary(name: str, x: torch.Tensor) -> torch.Tensor:
            if x.is_floating_point() and "mask" not in name:
                return x * (1 - 0.5 * torch.rand(x.shape, generator=generator)).to(x.dtype)
            return x.roll(1, -1) if name.endswith("input_ids") else x

        return {name: vary(name, tensor) for name, tensor in self.inputs.items()}

    def digest(self) -> str:
        """Of its weights and inputs."""
        digest = hashlib.sha256()
        for tensor in (*self.module.parameters(), *self.inputs.values()):
            digest.update(tensor.detach().numpy().tobytes())
        return digest.hexdigest()[:16]

    @torch.no_grad()
    def run(self, inputs: Tensors | None = None) -> Arrays:
        copies = {name: tensor.clone() for name, tensor in (inputs or self.inputs).items()}
        return {name: tensor.detach().numpy().copy() for name, tensor in self.call(copies).items()}


@dataclass
class Port:
    # A file in the port's folder, or a folder there.
    path: str
    # Of the plain engine's outputs against PyTorch's. None if the engine cannot run it here.
    error: float | None
    limit: float = FP32_LIMIT
    # The outputs that the port has, if not all of the reference's.
    outputs: list[str] | None = None
    note: str = ""
    # A hub id that stands for the healthy reference, so that driftline's own loader is used.
    reference: str | None = None
    # Keywords for `driftline.check`.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Writer:
    architectures: Callable[[], list[str]]
    variants: tuple[str, ...]
    # From an architecture and a seed. It must give the same model each time.
    reference: Callable[[str, int], Reference]
    # Writes one variant into a folder, and runs it on the plain engine.
    write: Callable[[Reference, str, Path], Port]
    # For a file that is not ONNX: its error on the plain engine, on inputs that nothing has had.
    fresh_error: Callable[[Reference, Path], float] | None = None


def relative_error(expected: Arrays, actual: Arrays) -> float:
    """The relative L2 error of the worst output. Infinite if shapes or non-finite values differ."""
    worst = 0.0
    for name, found in actual.items():
        x, y = expected[name].astype(np.float64), found.astype(np.float64)
        finite = np.isfinite(x)
        if x.shape != y.shape or not np.array_equal(x[~finite], y[~finite], equal_nan=True):
            return float("inf")
        if not np.isfinite(y[finite]).all():
            return float("inf")
        # Masked scores such as -1e9 would otherwise hide every other value.
        ordinary = finite & ((np.abs(x) < 1e8) | (x != y))
        distance = np.linalg.norm(x[ordinary] - y[ordinary])
        worst = max(worst, float(distance / max(np.linalg.norm(x[ordinary]), 1e-30)))
    return worst


@torch.no_grad()
def seed_weights(module: torch.nn.Module, seed: int) -> None:
    """Like trained weights, no two are equal, none is zero, and each layer matters."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        if not parameter.is_floating_point() or not parameter.numel():
            continue
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.squeeze().ndim > 1:
            fan_in = parameter[0].numel() if parameter.ndim > 3 else max(parameter.shape[1:])
            parameter.copy_(noise * 0.8 / fan_in**0.5)
        else:
            parameter.add_(0.1 * noise)
    for name, buffer in module.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            buffer.add_(0.2 * torch.rand(buffer.shape, generator=generator))
