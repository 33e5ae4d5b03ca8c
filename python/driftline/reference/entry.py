"""Finds the part of the model that the inputs drive, runs it once and names its outputs."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from driftline.errors import Error, summarize
from driftline.reference.binding import Inputs, entry_points, parameters_of
from driftline.reference.graph import Graph
from driftline.reference.loading import Model
from driftline.reference.recorder import Recorder

Outputs = list[dict[str, Any]]


def record(model: Model, inputs: Inputs, cache: bool) -> tuple[Graph, Outputs, str]:
    """Returns the graph, its outputs, and a note if only a part of the model ran.

    A port is often one part of a model, such as Whisper's encoder. The whole model refuses
    that part's inputs, so the first part that takes them is the reference.
    """
    failures = []
    for path, part in entry_points(model):
        whole = part is model.module
        if not whole and not set(inputs.arguments) <= set(parameters_of(part)):
            continue
        try:
            graph, outputs = _record(model.module, part, inputs, cache)
        except Exception as error:
            failures.append(error)
            continue
        return graph, outputs, "" if whole else f"the inputs drive {path}; the rest was not run"
    shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in inputs.arguments.items())
    raise Error(
        "the reference cannot run on these inputs",
        where=shapes,
        note=summarize(failures[0]),
        help="check their shapes and values; --inputs FILE gives them by argument name",
    )


def _record(
    root: torch.nn.Module, part: torch.nn.Module, inputs: Inputs, cache: bool
) -> tuple[Graph, Outputs]:
    graph = Graph(root)
    recorder = Recorder(graph)
    outputs: Outputs = []

    def keep(name: str, tensor: torch.Tensor, module: str, inner: bool) -> None:
        value = recorder.value_of(tensor)
        with torch.utils._python_dispatch._disable_current_modes():
            graph.outputs.setdefault(value, tensor.clone() if inner else tensor)
        outputs.append({"name": name, "value": value, "module": module, "inner": inner})

    def leave(module: torch.nn.Module, _: Any, result: Any) -> None:
        path = recorder.modules.pop()
        if module is part:
            return
        # A port may stop at an inner model's output, such as the hidden state before the head.
        if isinstance(result, Mapping):
            for name, tensor in result.items():
                if isinstance(tensor, torch.Tensor):
                    keep(str(name), tensor, path, inner=True)
        elif isinstance(result, torch.Tensor | tuple) and len(graph.operations) > 0:
            first = result if isinstance(result, torch.Tensor) else next(iter(result), None)
            if isinstance(first, torch.Tensor):
                graph.values[recorder.value_of(first)].setdefault("leaves", []).append(path)

    with ExitStack() as hooks, torch.inference_mode():
        for path, module in root.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = lambda *_, path=path: recorder.modules.append(path)  # noqa: E731
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        arguments = {name: tensor.clone() for name, tensor in inputs.arguments.items()}
        for name, tensor in arguments.items():
            recorder.define(tensor, graph.store(tensor, "input", name))
        positional, named = _call_arguments(part, arguments, cache)
        with recorder:
            result = part(*positional, **named)
        for name, tensor in _flatten(result, ""):
            keep(name or "output", tensor, "", inner=False)
    return graph, outputs


def _call_arguments(
    part: torch.nn.Module, arguments: dict[str, torch.Tensor], cache: bool
) -> tuple[list[torch.Tensor], dict[str, Any]]:
    known = parameters_of(part)
    kinds = {parameter.kind for parameter in known.values()}
    by_position = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY}
    if not known or (kinds & by_position and inspect.Parameter.VAR_KEYWORD not in kinds):
        return list(arguments.values()), {}
    from_hub = hasattr(part, "config") and "use_cache" in known
    return [], {**arguments, **({"use_cache": cache} if from_hub else {})}


def _flatten(result: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    items: Any = ()
    if isinstance(result, torch.Tensor):
        yield name, result
    elif isinstance(result, Mapping):
        items = result.items()
    elif isinstance(result, list | tuple):
        items = zip(getattr(result, "_fields", range(len(result))), result, strict=True)
    elif dataclasses.is_dataclass(result):
        items = vars(result).items()
    elif hasattr(result, "self_attention_cache"):
        items = [
            ("decoder", result.self_attention_cache),
            ("encoder", result.cross_attention_cache),
        ]
    elif hasattr(result, "layers"):
        items = enumerate(result.layers)
    elif hasattr(result, "keys") and hasattr(result, "values"):
        items = [("key", result.keys), ("value", result.values)]
    for key, item in items:
        part = "present" if key == "past_key_values" else str(key)
        yield from _flatten(item, f"{name}.{part}" if name else part)
