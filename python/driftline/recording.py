"""Records what the modules of any PyTorch model take and return, on any device."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from driftline.tensors import stored, tensors_in
from driftline.trace_writer import TraceWriter


class Recording:
    """Records every call of the model until it is closed. Each call is one step."""

    def __init__(self, model: torch.nn.Module, writer: TraceWriter, names: list[str]) -> None:
        self._writer, self._names = writer, names
        self.inputs: dict[str, torch.Tensor] = {}  # if set, recorded in place of the arguments
        self.outputs: Callable[[Any], Any] = lambda result: result  # picks what is recorded
        self._seen: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._hooks = ExitStack()
        self._hooks.callback(writer.close)
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                enter, leave = (functools.partial(f, path) for f in (self._enter, self._leave))
                self._hooks.enter_context(module.register_forward_pre_hook(enter))
                self._hooks.enter_context(module.register_forward_hook(leave))
        # Serving engines call `forward` itself, which no hook sees.
        forward = model.forward
        if "forward" in vars(model):
            self._hooks.callback(setattr, model, "forward", forward)
        else:
            self._hooks.callback(delattr, model, "forward")
        step = functools.wraps(forward)(lambda *args, **named: self._step(forward, args, named))
        vars(model)["forward"] = step

    def close(self) -> None:
        self._hooks.close()

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, forward: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        given = self.inputs or dict(zip(self._names, arguments, strict=False)) | named
        for name, item in given.items():
            if isinstance(item, torch.Tensor):
                self._add(name, item, role="input")
            elif isinstance(lengths := getattr(item, "seq_lens", None), torch.Tensor):
                self._add("seq_lens", lengths, role="input")
        self._seen.update({id(tensor): tensor for _, tensor in tensors_in((arguments, named))})
        try:
            result = forward(*arguments, **named)
            for name, tensor in tensors_in(self.outputs(result)):
                self._add(name or "output", tensor, role="output")
            return result
        finally:
            self._writer.step += 1

    def _enter(self, path: str, _: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        """Keeps the inputs that no module returned, such as attention's result."""
        for index, item in enumerate(arguments):
            new = isinstance(item, torch.Tensor) and self._seen.get(id(item)) is not item
            if new and item.is_floating_point():
                self._add(f"{path}.inputs.{index}", item)

    def _leave(self, path: str, module: torch.nn.Module, _: Any, result: Any) -> None:
        for name, tensor in tensors_in(result, path):
            if self._seen.get(id(tensor)) is not tensor or not any(module.children()):
                self._add(name, tensor, module=path, operation=type(module).__name__)

    def _add(self, name: str, tensor: torch.Tensor, **fields: str) -> None:
        self._seen[id(tensor)] = tensor
        if found := stored(tensor):
            dtype, shape, data = found
            self._writer.add(name, dtype, shape, data, **fields)


def record(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    stream: str = "",
    names: list[str] | None = None,
) -> Recording:
    """Starts to record `model` to a trace. Use the result in `with`, or leave it running.

    Under torch.distributed, every rank calls this with the same path. `stream` tells apart models
    that share a path, such as "target" and "draft". `names` are the reference's names for the
    model's positional arguments, where they differ from its own.
    """
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if distributed else 0
    ranks = torch.distributed.get_world_size() if distributed else 1
    names = names or list(inspect.signature(model.forward).parameters)
    return Recording(model, TraceWriter(path, stream, rank, ranks), names)
