"""Serves any engine of this package. src/backends/python/engine.cpp is the other end.

An engine is a module beside this one with a class `Engine`, as described below. It runs passes and
records their tensors; it judges nothing.
"""

import importlib
import mmap
import sys
from typing import Any, Protocol

import torch

from driftline.reference.exchange import Exchange

Message = dict[str, Any]
Tensors = dict[str, torch.Tensor]


class Engine(Protocol):
    """Made as `Engine(model, generates)`; the second says whether the user asked for steps."""

    may_cache: bool  # whether it might go on from a cache, before anything has run
    cached: bool  # whether it does, once a sequence has started
    loses_cache: bool  # whether it should have, but gave nothing to go on from

    def start(self, inputs: Tensors, trace: str) -> Tensors:
        """Runs the prefill of a new sequence, and records it and its steps to that folder."""

    def step(self, inputs: Tensors) -> Tensors:
        """Adds tokens to the sequence. Both return the outputs."""

    def finish(self) -> None:
        """Completes the trace."""


class Adapter:
    def __init__(
        self,
        memory: mmap.mmap,
        engine: str,
        model: str,
        threads: int,
        generates: bool,
        search_path: list[str],
    ) -> None:
        sys.path += [folder for folder in search_path if folder not in sys.path]
        torch.set_num_threads(threads)
        self._exchange = Exchange(memory)
        module = importlib.import_module(f"driftline.engines.{engine}")
        self._engine: Engine = module.Engine(model, generates)

    def describe(self) -> Message:
        return {"may_cache": self._engine.may_cache}

    def run(self, feeds: Message, order: list[str], trace: str | None) -> Message:
        inputs = {name: self._exchange.view(feeds[name]).clone() for name in order}
        outputs = self._engine.start(inputs, trace) if trace else self._engine.step(inputs)
        tensors = self._exchange.offer(outputs.values())
        state = {"cached": self._engine.cached, "loses_cache": self._engine.loses_cache}
        return state | {"names": list(outputs), "tensors": tensors}

    def deliver(self, offsets: list[int]) -> Message:
        self._exchange.deliver(offsets)
        return {}

    def finish(self) -> Message:
        self._engine.finish()
        return {}

    def close(self) -> None:
        self._engine.finish()
