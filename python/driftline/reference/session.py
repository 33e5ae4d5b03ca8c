"""One loaded reference. Each public method answers the request of the same name."""

import contextlib
import ctypes
import mmap
from typing import Any

import torch

from driftline.errors import Error
from driftline.reference import (
    binding,
    eagle,
    loading,
    media,
    plain,
    preflight,
    replay,
    splice,
)
from driftline.reference.exchange import Exchange
from driftline.reference.generation import Generation, rounded_weights
from driftline.reference.graph import Graph
from driftline.reference.samples import Media

Message = dict[str, Any]
_BRIEF = 8  # passes, after which widening the weights anew costs more than holding them


def _trim_heap() -> None:
    """The recorder's small objects pin the space of the tensors that were freed between them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Session:
    def __init__(self, memory: mmap.mmap, module: Any, threads: int, **source: Any) -> None:
        self._exchange = Exchange(memory, frugal=source["lazy"])
        self._restore = contextlib.ExitStack()
        self._restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        try:
            self._model = loading.load(self._restore, module, **source)
        except BaseException:
            self.close()
            raise
        self._graph = Graph(self._model.module)
        self._generation = Generation(self._model, binding.Inputs())
        self._declared = False  # whether there is a candidate that says what it takes
        self._rounded: dict[str, torch.Tensor] = {}
        self._passes = 0.0

    def _count(self, passes: float) -> None:
        self._passes += passes
        if self._passes > _BRIEF:
            self._model.settle(self._graph.stored)

    def close(self) -> None:
        """Undoes our changes to PyTorch's settings and to a module of the caller's."""
        self._restore.close()

    def describe(self) -> Message:
        return {
            "values": self._graph.values,
            "config": self._model.numbers(),
            "notes": self._model.notes,
            "untrained": self._model.untrained,
            "causal": self._model.is_causal(),
            "stack": self._model.stack,
        }

    def forget_part(self) -> Message:
        """Lets the next inputs drive another part of the model."""
        self._generation.part, self._rounded = None, {}
        return {}

    def load_draft(self, draft: str) -> Message:
        """Makes the draft the reference, and says which of the target's states it reads."""
        self._target = self._model
        self._model, layers = eagle.load_draft(self._target, draft)
        return self.forget_part() | {"layers": layers}

    def leave_draft(self) -> Message:
        self._model = self._target
        return self.forget_part()

    def identify(self) -> Message:
        return preflight.identify(self._model)

    def compare_files(self, **request: Any) -> Message:
        return preflight.compare(self._model, **request)

    def prepare(
        self, given: Message, signature: Any, convention: Message, **sources: Any
    ) -> Message:
        """Makes the reference's arguments, and offers the candidate's feeds and padding masks."""
        tensors = {name: tensor.clone() for name, tensor in self._views(given).items()}
        self._declared = signature is not None
        inputs = binding.prepare(
            self._model, tensors, signature, binding.Convention(**convention), Media(**sources)
        )
        self._generation = Generation(self._model, inputs, self._generation.part)
        more = {"notes": self._model.notes + inputs.notes, "split": inputs.split}
        return self._offer_inputs(inputs.feeds) | more

    def advance(self, signature: Any, count: int, cached: bool, rows: Message) -> Message:
        self._model.settle(self._graph.stored)
        self._generation.advance(count, cached, self._views(rows))
        return self._offer_inputs(self._generation.feeds(signature))

    def _offer_inputs(self, feeds: dict[str, torch.Tensor]) -> Message:
        inputs = self._generation.inputs
        progress, masks = [inputs.progress.mask] if inputs.progress else [], inputs.masks()
        order = {name: place for place, name in enumerate(inputs.arguments)}
        names = sorted(feeds, key=lambda name: order.get(name, len(order)))
        return {
            "names": names,
            "masks": list(masks),
            "states": inputs.states,
            "new": inputs.progress.new if inputs.progress else 0,
            "held_back": 0 if inputs.split else len(inputs.waiting),
            "waiting": len(inputs.waiting) if inputs.split else 0,
            "tensors": self._exchange.offer(
                [*map(feeds.__getitem__, names), *progress, *masks.values()]
            ),
            "notes": [],
        }

    def _views(self, located: Message) -> dict[str, torch.Tensor]:
        return {name: self._exchange.view(item) for name, item in located.items()}

    def record(self, cache: bool) -> Message:
        first = self._generation.part is None
        self._count(1)
        try:
            recording = self._generation.record(cache)
        except Error:
            if not self._model.unsettled:
                raise
            self._model.settle()  # the model may write to a weight, or need its memory
            recording = self._generation.record(cache)
        self._graph = recording.graph
        _trim_heap()
        if self._declared and self._model.unloaded is not None:
            rows = len(next(iter(self._generation.inputs.arguments.values())))
            recording.outputs.append(self._model.unloaded.declare(self._graph, rows))
        return {
            "values": self._graph.values,
            "operations": [operation.describe() for operation in self._graph.operations],
            "outputs": recording.outputs,
            "part": recording.path if first else None,
        }

    def step(self, lane: str, cache: bool, wants: list[list[str]], noise: float) -> Message:
        self._count(1)
        tensors = self._generation.run(lane, cache, wants, self._rounded, noise)
        return {"tensors": self._exchange.offer(tensors)}

    def adopt(self, value: int, lookup: bool | None, tensor: Message) -> Message:
        """Gives the local lane the candidate's rounded version of a weight."""
        part = self._generation.part or self._model.module
        names = rounded_weights(part, self._graph, value, lookup)
        self._rounded |= dict.fromkeys(names, self._exchange.view(tensor).clone())
        return {}

    def time(self, tokens: int, repeats: int) -> Message:
        return plain.time_request(self._model, self._generation.inputs, tokens, repeats)

    def fingerprint(self) -> Message:
        return plain.fingerprint(self._model)

    def widen(self) -> Message:
        self._graph.widen()
        return {}

    def forget_outputs(self) -> Message:
        self._graph.outputs.clear()
        return {}

    def run(self, steps: list[Any], feeds: list[Any], wants: list[int], seed: int) -> Message:
        self._count(len(steps) / max(len(self._graph.operations), 1))
        values = {value: self._exchange.view(item) for value, item in feeds}
        for step in steps:
            shifts = step.get("shifts", ())
            step["shifts"] = [(v, self._exchange.view(item), fill) for v, item, fill in shifts]
        return {
            "tensors": self._exchange.offer(replay.run(self._graph, steps, values, wants, seed))
        }

    def splice(self, given: Message, **request: Any) -> Message:
        splice.export(self._graph, self._views(given), **request)
        return {"names": [], "tensors": []}

    def save_tokenizer(self, folder: str) -> Message:
        media.tokenizer(self._model, needed=True).save_pretrained(folder)
        return {}

    def deliver(self, offsets: list[int]) -> Message:
        with torch.inference_mode():
            self._exchange.deliver(offsets)
        return {}
