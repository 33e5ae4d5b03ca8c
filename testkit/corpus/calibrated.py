"""Healthy 4-bit methods that move or rescale weights on purpose, guided by calibration data."""

from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from testkit.corpus.architecture import Arrays
from testkit.corpus.export import Port
from testkit.corpus.graph import Graph, NotApplicableError
from testkit.corpus.precision import BLOCK
from testkit.corpus.survey import Survey, matrix


def linear_inputs(port: Port, survey: Survey, batches: list[Arrays]) -> dict[str, Tensor]:
    """What each linear layer reads over the batches, as [token, channel]."""
    seen: dict[str, list[Tensor]] = defaultdict(list)
    with ExitStack() as hooks:
        for path in survey.linears():
            hooks.enter_context(
                survey.modules[path].register_forward_pre_hook(
                    lambda _, args, path=path: seen[path].append(args[0].flatten(0, -2))
                )
            )
        for batch in batches:
            port.run(batch)
    return {path: torch.cat(rows) for path, rows in seen.items()}


def read_levels(graph: Graph, weight: str) -> np.ndarray:
    """A symmetric MatMulNBits weight as levels from -8 to 7, in [output, block, input]."""
    packed = graph.array(f"{weight}_Q4")
    nibbles = np.stack((packed & 15, packed >> 4), axis=-1)
    return nibbles.reshape(len(packed), -1, BLOCK).astype(np.int8) - 8


def write_levels(graph: Graph, weight: str, levels: np.ndarray) -> None:
    nibbles = (levels + 8).astype(np.uint8)
    graph.set_array(f"{weight}_Q4", nibbles[..., 0::2] | nibbles[..., 1::2] << 4)


def feed_errors_forward(graph: Graph, survey: Survey, inputs: dict[str, Tensor]) -> None:
    """Rounds the 4-bit weights again as GPTQ does, keeping their steps.

    Columns are rounded in order, and each one's error is spread over the later ones so as to
    least disturb the layer's output. Weights can end more than half a step from the original.
    """
    names = {p: name for p, (name, _) in graph.products.items() if graph.has_array(f"{name}_Q4")}
    if not names:
        raise NotApplicableError("no 4-bit weight inside the layers")
    for path, name in names.items():
        weight = matrix(survey.modules[path]).double().numpy().copy()
        if weight.shape[1] % BLOCK:
            continue
        steps = graph.array(f"{name}_scales").reshape(len(weight), -1)
        rows = inputs[path].double().numpy()
        hessian = rows.T @ rows
        hessian += 0.01 * hessian.diagonal().mean() * np.eye(len(hessian))
        spread = np.linalg.cholesky(np.linalg.inv(hessian)).T
        levels = np.empty_like(weight)
        for column in range(weight.shape[1]):
            step = steps[:, column // BLOCK]
            levels[:, column] = np.clip(np.round(weight[:, column] / step), -8, 7)
            error = (weight[:, column] - levels[:, column] * step) / spread[column, column]
            weight[:, column:] -= np.outer(error, spread[column, column:])
        write_levels(graph, name, levels.reshape(len(weight), -1, BLOCK))
