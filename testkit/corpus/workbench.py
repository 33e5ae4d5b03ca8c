"""A disposable copy of the reference, with the patches that hold while it is exported."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from testkit.corpus.survey import Survey


@dataclass
class Workbench:
    model: nn.Module
    survey: Survey
    patches: ExitStack

    def module(self, path: str) -> nn.Module:
        return self.model.get_submodule(path)

    def replace_rotation(self, path: str, rotate: Callable[..., tuple[Tensor, Tensor]]) -> None:
        """Gives one attention module its own `apply_rotary_pos_emb`."""
        module = self.module(path)
        forward, source = module.forward, sys.modules[type(module).__module__]

        def patched(*args: Any, **kwargs: Any) -> Any:
            with mock.patch.object(source, "apply_rotary_pos_emb", rotate):
                return forward(*args, **kwargs)

        module.forward = patched


@contextmanager
def workbench(survey: Survey) -> Iterator[Workbench]:
    with ExitStack() as patches:
        bench = Workbench(copy.deepcopy(survey.model), survey, patches)
        for path in survey.of_class(".*Experts"):
            experts = bench.module(path)
            experts.forward = _run_every_expert.__get__(experts)
        yield bench


def rotate_interleaved(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """Rotary embedding over neighbouring channels, where transformers pairs the two halves."""
    width = int(cos.shape[-1])
    cos, sin = (table[..., : width // 2].unsqueeze(unsqueeze_dim) for table in (cos, sin))

    def rotate(x: Tensor) -> Tensor:
        even, odd = x[..., 0:width:2], x[..., 1:width:2]
        turned = torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1).flatten(3)
        return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), dim=-1)

    return rotate(query), rotate(key)


def _run_every_expert(self: nn.Module, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Experts without data-dependent control flow, which neither exporter could follow."""
    total = None
    for expert in range(self.num_experts):
        share = (weights * (chosen == expert).to(weights.dtype)).sum(dim=-1, keepdim=True)
        gate, up = nn.functional.linear(tokens, self.gate_up_proj[expert]).chunk(2, dim=-1)
        output = nn.functional.linear(self.act_fn(gate) * up, self.down_proj[expert])
        output = output * share.to(output.dtype)
        total = output if total is None else total + output
    return total
