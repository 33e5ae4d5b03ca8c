"""Runs the reference a pass at a time, on tokens that are forced on the candidate too.

There are two lanes. The local one has the candidate's rounded weights and goes on from the
candidate's cache, so its error is born in one step. The free one is the model as it is, and shows
what precision costs end to end.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from driftline.errors import Error, summarize
from driftline.reference import cache, entry, replay
from driftline.reference.attention_blocks import LONG, InBlocks
from driftline.reference.binding import Inputs, Signature
from driftline.reference.feeding import Progress
from driftline.reference.graph import Graph
from driftline.reference.loading import Model

_RECENT = 8  # a token is not chosen again this soon: equal rows would hide a stale one


@dataclass
class _Lane:
    past: Any = None
    present: Any = None
    logits: torch.Tensor | None = None


class Generation:
    def __init__(self, model: Model, inputs: Inputs, part: torch.nn.Module | None = None) -> None:
        self.model, self.inputs, self.part = model, inputs, part
        self.restart()

    def restart(self) -> None:
        states = self.inputs.state_arguments
        first = cache.Arguments(states) if states else None
        self._lanes = {"local": _Lane(first), "free": _Lane(first)}
        self._chosen: list[torch.Tensor] = []

    def feeds(self, signature: Signature) -> dict[str, torch.Tensor]:
        """The candidate's inputs for the present pass, but for its cache."""
        return self.inputs.step_feeds(signature)

    def record(self, cached: bool) -> entry.Recording:
        """Records the present pass, from the local lane's cache."""
        local = self._lanes["local"]
        local.present = local.logits = None  # which the recording replaces
        recording = entry.record(self.model, self.part, self.inputs.arguments, cached, local.past)
        self.part = recording.part
        self.take_in(recording)
        return recording

    def take_in(self, recording: entry.Recording) -> None:
        """Lets the next pass go on from a recording of the present one."""
        local = self._lanes["local"]
        for lane in self._lanes.values():
            if lane is local or lane.past is local.past:
                lane.present, lane.logits = cache.fork(recording.cache), recording.logits

    @torch.inference_mode()
    def run(
        self,
        name: str,
        cached: bool,
        wants: list[list[str]],
        weights: dict[str, torch.Tensor],
        noise: float,
    ) -> list[torch.Tensor]:
        """Runs the pass unrecorded. `wants` are [module, output]; a cache gives its new rows."""
        lane, found = self._lanes[name], {}
        assert self.part is not None
        call = entry.Call(self.part, self.inputs.arguments, cached, cache.fork(lane.past))
        new = self.inputs.progress.new if self.inputs.progress else 0
        with ExitStack() as hooks:
            if new >= LONG:
                hooks.enter_context(InBlocks())
            if noise:
                _disturb_products(hooks, self.part, noise)
            for path in {path for path, _ in wants if path}:
                keep = lambda _, __, result, path=path: found.update({path: result})  # noqa: E731
                hooks.enter_context(
                    self.model.module.get_submodule(path).register_forward_hook(keep)
                )
            try:
                found[""], lane.present = call.run(weights if name == "local" else {})
            except Exception as error:
                raise Error("the reference cannot run this step", note=summarize(error)) from error
        lane.logits = _tail(entry.logits_in(found[""]), self.inputs.progress)
        found[""] |= entry.last_logits(found[""])
        found[""] |= {f"present.{s.name}": s.last_rows(new) for s in cache.states_of(lane.present)}
        return [found[path][output] for path, output in wants]

    @torch.inference_mode()
    def advance(self, count: int, cached: bool, rows: dict[str, torch.Tensor]) -> None:
        """Makes the next pass's inputs. `rows` replace what the last wrote in the local lane."""
        progress = self.inputs.progress
        logits = self._lanes["local"].logits
        if progress is None:
            raise Error("the model takes no tokens, so there is nothing to decode")
        for lane in self._lanes.values():
            lane.past, lane.present, lane.logits = lane.present if cached else None, None, None
        _overwrite(self._lanes["local"].past, rows)
        tokens = self._choose(logits, progress, count)
        mask = progress.mask
        if cached and self.inputs.compacts and not mask[:, -1].all():
            order = mask.argsort(dim=1, stable=True)
            mask = mask.gather(1, order)
            for lane in self._lanes.values():
                _reorder(lane.past, order)
        states = cache.states_of(self._lanes["local"].past)
        mask = torch.cat([mask, torch.ones_like(tokens, dtype=mask.dtype)], 1)
        progress = Progress(mask, count if cached else mask.size(1))
        self.inputs.advance(
            self.model, tokens, progress, not cached or any(s.grows for s in states)
        )

    def _choose(self, logits: torch.Tensor | None, progress: Progress, count: int) -> torch.Tensor:
        """The rest of a prompt that did not fit; then the likeliest tokens not used of late."""
        rows = len(progress.mask)
        if logits is None:
            generator = torch.Generator().manual_seed(len(self._chosen))
            scores = torch.rand(rows, self.model.setting("vocab_size", 2), generator=generator)
        else:
            scores = logits[torch.arange(rows), _last_tokens(logits, progress)].float().nan_to_num()
        marks = [token for token in self.model.placeholders() if token < scores.size(1)]
        scores[:, marks] = -torch.inf
        for _ in range(count):
            for recent in self._chosen[-min(_RECENT, scores.size(1) // 2) :]:
                scores = scores.scatter(1, recent.clamp(max=scores.size(1) - 1), -torch.inf)
            waiting = self.inputs.waiting
            self._chosen.append(waiting.pop(0) if waiting else scores.argmax(1, keepdim=True))
        return torch.cat(self._chosen[-count:], 1)


def rounded_weights(
    part: torch.nn.Module, graph: Graph, value: int, lookup: bool | None
) -> list[str]:
    """The names under `part` of a weight. A tied one may be rounded as a table and as a matrix."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in part.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is graph.stored.get(value, False)
        and lookup in (None, isinstance(module, torch.nn.Embedding))
    ]


def _last_tokens(logits: torch.Tensor, progress: Progress) -> torch.Tensor:
    return progress.mask[:, -logits.size(1) :].cumsum(1).argmax(1)


def _tail(logits: torch.Tensor | None, progress: Progress | None) -> torch.Tensor | None:
    """What the choice of the next tokens needs. A long prompt's logits take gigabytes."""
    if logits is None or progress is None:
        return None
    return logits[:, int(_last_tokens(logits, progress).min()) :].clone()


def _disturb_products(hooks: ExitStack, part: torch.nn.Module, noise: float) -> None:
    generator = torch.Generator().manual_seed(0)

    def disturb(_: Any, __: Any, result: Any) -> Any:
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return None
        return replay.disturbed(result, noise, 0, generator)

    for module in part.modules():
        if any(weight.dim() > 1 for weight in module.parameters(recurse=False)):
            hooks.enter_context(module.register_forward_hook(disturb))


def _overwrite(held: Any, rows: dict[str, torch.Tensor]) -> None:
    for state in cache.states_of(held):
        if f"present.{state.name}" in rows:
            state.overwrite(rows[f"present.{state.name}"])


def _reorder(held: Any, order: torch.Tensor) -> None:
    """Moves each row's padding to its start, so that a window counts only real tokens."""
    for state in (state for state in cache.states_of(held) if state.grows):
        moved = [
            row.index_select(state.axis - 1, o) for row, o in zip(state.tensor, order, strict=True)
        ]
        state.holder[state.key] = torch.stack(moved)
