"""Finds where a recorded pass of a multimodal model can be cut into the parts of a port.

No architecture is named here. Each value is marked with the inputs that it depends on:

    pixel_values -> tower -> projector -> v1 --+
                                               +-> masked_scatter -> v3 -> layers -> logits
    input_ids -> embedding -------------> v2 --+

`v1` is the last value that knows the picture and no token, so it is the joint `image`. `v2` is
`tokens`, and `v3` is `embeddings`. A port may also cut a little earlier or later, so the values
around those get names too, which stay the same from one pass to the next.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from driftline.reference import replay
from driftline.reference.entry import Recording
from driftline.reference.graph import Operation, Ref

MEDIA = ("image", "audio")
_MERGES = {"masked_scatter", "index_put", "index_copy", "scatter", "where", "overlay", "cat"}
_COPIES = {"view", "reshape", "clone", "to", "to_copy", "contiguous"}
_IN_LAYER = re.compile(r"(^|\.)\d+(\.|$)")
_MOST_BEFORE_LAYERS = 64


def modality_of(argument: str) -> str:
    """What an argument of the model describes."""
    if re.search("pixel|image", argument):
        return "image"
    return "audio" if re.search("audio|input_features|input_values", argument) else "text"


def _reads(operation: Operation) -> list[int]:
    items = (item if isinstance(item, list) else [item] for item in operation.arguments.values())
    return [ref.value for item in items for ref in item if isinstance(ref, Ref)]


class Joints:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._graph = graph = recording.graph
        self._makers = {value: op for op in graph.operations for value in op.outputs}
        self._tensors: dict[int, torch.Tensor] = {}
        self._sources: dict[int, frozenset[str]] = {}
        for value, tensor in graph.stored.items():
            name = graph.values[value]["name"]
            signal = tensor.is_floating_point() and "mask" not in name
            if graph.values[value]["kind"] == "input" and (signal or name.endswith("input_ids")):
                self._sources[value] = frozenset([modality_of(name)])
        ends = [output["value"] for output in recording.outputs if not output["inner"]]
        self._live = self._ancestors(ends, ())
        for operation in self._live:
            sources = frozenset().union(*map(self._sources_of, _reads(operation)))
            self._sources |= dict.fromkeys(operation.outputs, sources)
        self.places = {
            output["name"]: output["value"] for output in recording.outputs if not output["inner"]
        }
        self.frontier: list[int] = []  # the media's values that meet tokens
        if "encoder_last_hidden_state" not in self.places:
            self._name_features()
            self._name_embeddings()

    def _sources_of(self, value: int) -> frozenset[str]:
        return self._sources.get(value, frozenset())

    def _is_float(self, value: int) -> bool:
        return "f" in self._graph.values[value]["dtype"]

    def _ancestors(self, values: Iterable[int], known: Iterable[int]) -> list[Operation]:
        """The operations that make `values` from those that are `known`, in order."""
        stop = set(known)
        needed, found = set(values) - stop, []
        for operation in reversed(self._graph.operations):
            if needed.intersection(operation.outputs):
                found.append(operation)
                needed.update(set(_reads(operation)) - stop)
        return found[::-1]

    def _name_features(self) -> None:
        """`image`; then `image.1` and so on, for what it is rearranged from and for its like."""
        for modality in MEDIA:
            found = [
                value
                for operation in self._live
                if "text" in self._sources_of(operation.outputs[0])
                for value in _reads(operation)
                if self._sources_of(value) == {modality} and self._is_float(value)
            ]
            found = list(dict.fromkeys(found))
            self.frontier += found
            before = found[:1]
            while before and before[-1] in self._makers:
                reads = [v for v in _reads(self._makers[before[-1]]) if self._is_float(v)]
                if len(reads) != 1:
                    break
                before += reads
            for count, value in enumerate(before + found[1:]):
                self.places[f"{modality}.{count}" if count else modality] = value

    def _name_embeddings(self) -> None:
        """`tokens` and `embeddings`; then `embeddings.…` for each value before the first layer."""
        seen: Counter[str] = Counter()
        table = ""
        growing = False
        for operation in self._live:
            value = operation.outputs[0]
            if "text" not in self._sources_of(value) or not self._is_float(value):
                continue
            if table and (_IN_LAYER.search(operation.module) or seen.total() > _MOST_BEFORE_LAYERS):
                break
            follows = self.places.get("embeddings") in _reads(operation)
            if not table and operation.name == "embedding":
                table, growing = operation.module or ".", True
                self.places["tokens"] = self.places["embeddings"] = value
            elif growing and follows and operation.module == table:
                self.places["tokens"] = self.places["embeddings"] = value
            elif growing and follows and operation.name in _MERGES | _COPIES:
                self.places["embeddings"] = value
            elif follows:
                growing = False
            place = f"{operation.module}:{operation.source}:{operation.name}"
            seen[place] += 1
            self.places[f"embeddings.{place}:{seen[place]}"] = value

    def shape(self, place: str) -> list[int]:
        return list(self._graph.values[self.places[place]]["shape"])

    def tensor(self, place: str) -> torch.Tensor:
        return self._evaluate(self.places[place])

    def _evaluate(self, value: int) -> torch.Tensor:
        """Replays from the nearest tensors that were kept, such as a tower's own output."""
        if value not in self._tensors:
            needed = self._ancestors([value], [*self._tensors, *self._graph.outputs])
            last_use = {read: at for at, op in enumerate(needed) for read in _reads(op)}
            part = copy.copy(self._graph)
            part.operations = needed
            steps = [
                {"operation": at, "drop": [read for read in _reads(op) if last_use[read] == at]}
                for at, op in enumerate(needed)
            ]
            (self._tensors[value],) = replay.run(part, steps, dict(self._tensors), [value], 0)
        return self._tensors[value]

    def cut(self, fed: dict[str, torch.Tensor], gives: dict[str, str] | None) -> Recording:
        """The part that starts from the tensors `fed` to places or arguments.

        It ends at the places that `gives` has for its outputs, or else where the model does.
        """
        graph = copy.copy(self._graph)
        graph.values, graph.stored = list(graph.values), dict(graph.stored)
        named = {v["name"]: at for at, v in enumerate(graph.values) if v["kind"] == "input"}
        named |= self.places
        starts = {named[name]: tensor for name, tensor in fed.items() if name in named}
        outputs: list[dict[str, Any]] = [
            {"name": name, "value": self.places[place], "module": "", "inner": False}
            for name, place in (gives or {}).items()
        ]
        if gives is None:
            outputs = [
                output
                for output in self._recording.outputs
                if "text" in self._sources_of(output["value"]) and output["value"] not in starts
            ]
        ends = [output["value"] for output in outputs]
        if any("text" in self._sources_of(value) for value in ends):
            starts = {value: self._evaluate(value) for value in self.frontier} | starts
        graph.outputs = {value: self._evaluate(value) for value in ends}
        for value, tensor in starts.items():
            own = self._evaluate(value)
            graph.stored[value] = tensor.to(own.dtype).reshape(own.shape)
            name = graph.values[value]["name"] or "joint"
            graph.values[value] = graph.values[value] | {"kind": "input", "name": name}
        graph.operations = [
            replace(op, outputs=[graph.add(starts[v]) if v in starts else v for v in op.outputs])
            for op in self._ancestors(ends, starts)
        ]
        return replace(self._recording, graph=graph, outputs=outputs)
