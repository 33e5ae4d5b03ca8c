"""One loaded reference. Each public method answers the request of the same name."""

import contextlib
import mmap
from typing import Any

import torch

from driftline.reference import binding, entry, loading, replay
from driftline.reference.exchange import Exchange
from driftline.reference.graph import Graph

Message = dict[str, Any]


class Session:
    def __init__(self, memory: mmap.mmap, module: Any, threads: int, **source: Any) -> None:
        self._exchange = Exchange(memory)
        self._restore = contextlib.ExitStack()
        self._restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        try:
            self._model = loading.load(self._restore, module, **source)
        except BaseException:
            self.close()
            raise
        self._graph = Graph(self._model.module)
        self._inputs = binding.Inputs()

    def close(self) -> None:
        """Undoes our changes to PyTorch's settings and to a module of the caller's."""
        self._restore.close()

    def describe(self) -> Message:
        return {
            "values": self._graph.values,
            "config": self._model.numbers(),
            "notes": self._model.notes,
            "untrained": self._model.untrained,
        }

    def prepare(self, given: dict[str, Any], **request: Any) -> Message:
        """Makes the reference's arguments, and offers the candidate's feeds and padding masks."""
        tensors = {name: self._exchange.view(item).clone() for name, item in given.items()}
        self._inputs = binding.prepare(self._model, tensors, **request)
        masks = [t for name, t in self._inputs.arguments.items() if binding.is_token_mask(name, t)]
        return {
            "names": list(self._inputs.feeds),
            "tensors": self._exchange.offer([*self._inputs.feeds.values(), *masks]),
            "notes": self._inputs.notes,
        }

    def record(self, cache: bool) -> Message:
        self._graph, outputs, note = entry.record(self._model, self._inputs, cache)
        return {
            "values": self._graph.values,
            "operations": [operation.describe() for operation in self._graph.operations],
            "outputs": outputs,
            "notes": [note] if note else [],
        }

    def forget_outputs(self) -> Message:
        self._graph.outputs.clear()
        return {}

    def run(self, steps: list[Any], feeds: list[Any], wants: list[int], seed: int) -> Message:
        values = {value: self._exchange.view(item) for value, item in feeds}
        return {
            "tensors": self._exchange.offer(replay.run(self._graph, steps, values, wants, seed))
        }

    def deliver(self, offsets: list[int]) -> Message:
        with torch.inference_mode():
            self._exchange.deliver(offsets)
        return {}
