"""What checking a dump or a PyTorch port asks of PyTorch, beyond recording and replaying."""

import inspect
import re
from typing import Any

import torch

from driftline.errors import Error, summarize
from driftline.recording import record
from driftline.reference import eagle, loading
from driftline.reference.loading import Model, parameters_of


def load_draft(target: Model, draft: str) -> tuple[Model, list[int]]:
    """A draft from a function says which states it reads in `target_layers`."""
    count = target.setting("num_hidden_layers", 0)
    if not re.search(r"\.py(:\w*)?$", draft):
        module, layers = eagle.load(draft, target.module, count)
        return Model(module), layers
    module = loading.from_file(draft).module.cpu().float().eval()
    return Model(module), list(getattr(module, "target_layers", eagle.usual_layers(count)))


def record_port(reference: Model, port: str, inputs: dict[str, torch.Tensor], path: str) -> None:
    """Runs the port as it is, on its own device and in its own type."""
    module = loading.from_file(port, "candidate").module.eval()
    order = list(parameters_of(reference.module))
    names = sorted(inputs, key=lambda name: order.index(name) if name in order else len(order))
    weight = next((w for w in module.parameters() if w.is_floating_point()), torch.zeros(()))
    dtype = weight.dtype if weight.element_size() > 1 else torch.bfloat16
    moved = {
        name: tensor.to(weight.device, dtype if tensor.is_floating_point() else None, copy=True)
        for name, tensor in inputs.items()
    }
    own = parameters_of(module)
    positional, named = _arguments(own, names)
    extra: dict[str, Any] = {"use_cache": False} if "use_cache" in own else {}
    try:
        with record(module, path, names=positional), torch.no_grad():
            module(*(moved[name] for name in positional), **{n: moved[n] for n in named}, **extra)
    except Exception as error:
        shapes = ", ".join(f"{name} {list(moved[name].shape)}" for name in positional + named)
        raise Error(
            "the candidate cannot run on the reference's inputs",
            where=port,
            note=f"{summarize(error)}; it was given {shapes}",
            help="wrap it in a module that takes the reference's arguments, or pass --inputs",
        ) from error


def _arguments(own: Any, names: list[str]) -> tuple[list[str], list[str]]:
    """Those to pass in order, and by name. The reference then gets only what the port took."""
    if names[0] in own or any(p.kind == inspect.Parameter.VAR_KEYWORD for p in own.values()):
        open_ended = names[0] not in own
        return [], [name for name in names if name in own or open_ended]
    if any(p.kind == inspect.Parameter.VAR_POSITIONAL for p in own.values()):
        return names, []
    required = sum(p.default is inspect.Parameter.empty for p in own.values())
    return names[:required], [name for name in names[required:] if name in own]
