"""One forward pass of the reference, noting the places where a fault or a rewrite can go."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from testkit.corpus.architecture import Arrays
from testkit.corpus.attention import Call, intercept
from testkit.corpus.export import Port


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    options: dict[str, Any]
    causal: bool
    padded: bool
    # The furthest that a query sees, if a sliding window limits it.
    reach: int | None


class Survey:
    """The modules under `part` that ran, in order of first call, and what their attention saw."""

    def __init__(self, port: Port, inputs: Arrays, part: str) -> None:
        self.model = port.model
        self.modules: dict[str, nn.Module] = {}
        self.attention: dict[str, Attention] = {}
        # From the scope in a TorchScript node's name to the module's path.
        self.scopes: dict[str, str] = {}
        paths = {module: path for path, module in self.model.named_modules()}
        stack = [""]

        def enter(module: nn.Module, _: Any) -> None:
            path = paths[module]
            last_name = re.findall(r"[^.]+(?:\.\d+)*", f"model.{path}")[-1]
            stack.append(f"{stack[-1]}/{last_name}")
            self.scopes[stack[-1]] = path
            if path.startswith(part):
                self.modules.setdefault(path, module)

        def leave(*_: Any) -> None:
            stack.pop()

        def attend(call: Call) -> Tensor:
            if paths[call.module] in self.modules:
                self.attention[paths[call.module]] = _describe(call)
            return call.run()

        with ExitStack() as hooks, intercept(list(paths), attend):
            for module in paths:
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            port.run(inputs)

    def of_class(self, pattern: str) -> list[str]:
        """Paths of the modules whose class name matches."""
        return [p for p, m in self.modules.items() if re.fullmatch(pattern, type(m).__name__)]

    def linears(self) -> list[str]:
        """Linear layers inside the repeated blocks, whose weights are never tied."""
        return [path for path in self.of_class("Linear|Conv1D") if family(path) != path]

    def following(self, path: str) -> str:
        order = [*self.modules, ""]
        return order[order.index(path) + 1]

    def mlps(self) -> list[tuple[list[str], str]]:
        """Each MLP as the linear layers that widen, and the one that narrows again."""
        found = []
        widening: list[str] = []
        for path in self.linears():
            outputs, inputs = matrix(self.modules[path]).shape
            feeding = [p for p in widening if len(matrix(self.modules[p])) == inputs]
            if inputs >= 2.5 * outputs and feeding:
                found.append((feeding, path))
            widening = [*widening, path] if outputs >= 2.5 * inputs else []
        return found


def matrix(linear: nn.Module) -> Tensor:
    """A writable view of a linear layer's weight as [output, input]."""
    return linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data


def family(path: str) -> str:
    """What a module's path shares with the same module of the other layers."""
    return re.sub(r"\.\d+", ".*", path, count=1)


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def _describe(call: Call) -> Attention:
    queries, keys = call.query.shape[2], call.key.shape[2]
    causal, padded, reach = False, False, None
    if call.mask is not None:
        visible = call.mask[:, 0] == 0
        padded = not bool((visible == visible[-1]).all())
        if queries == keys:
            # The batch's last row is the unpadded one.
            query, key = torch.nonzero(visible[-1].expand(queries, keys), as_tuple=True)
            causal = bool((key <= query).all())
            furthest = int((query - key).max())
            reach = furthest if furthest < keys - 1 else None
    return Attention(call.query.shape[1], call.key.shape[1], call.options, causal, padded, reach)
