"""Cuts a reference to its first few layers, keeping the norm and head that follow the last."""

from contextlib import ExitStack
from typing import Any

import torch

from driftline.errors import Error

# A decoder's count comes first: in an encoder-decoder, it is the decoder that is cut.
_COUNTS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer", "num_layers")


def _count_of(config: Any) -> tuple[Any, str] | None:
    config = getattr(config, "text_config", None) or config
    return next(((config, n) for n in _COUNTS if isinstance(getattr(config, n, None), int)), None)


def cut_config(config: Any, layers: int, restore: ExitStack | None = None) -> None:
    """Sets the count of layers, and shortens each setting that is a list by layer."""
    found = _count_of(config)
    if found is None or getattr(*found) <= layers:
        return
    config, key = found
    lists = {k: v for k, v in vars(config).items() if isinstance(v, list | tuple)}
    total = getattr(config, key)
    by_layer = {k: v[:layers] for k, v in lists.items() if len(v) == total and "token" not in k}
    for name, value in {key: layers, **by_layer}.items():
        if restore is not None:
            restore.callback(setattr, config, name, getattr(config, name))
        setattr(config, name, value)


def cut_module(restore: ExitStack, module: torch.nn.Module, layers: int) -> str:
    """Shortens the model's list of layers until `restore` closes, and returns its path."""
    stacks = {
        path: part
        for path, part in module.named_modules()
        if isinstance(part, torch.nn.ModuleList | torch.nn.Sequential)
        and any(True for _ in part.parameters())
    }
    outermost = [p for p in stacks if not any(p.startswith(other + ".") for other in stacks)]
    if not outermost:
        raise Error("the reference has no list of layers to cut", help="leave out --layers")
    config = getattr(module, "config", None)
    cut_config(config, layers, restore)

    def rank(path: str) -> tuple[bool, int]:
        decodes = any(word in path for word in ("decoder", "language_model"))
        return decodes, sum(weight.numel() for weight in stacks[path].parameters())

    path: str = max(outermost, key=rank)
    stack = stacks[path]
    restore.callback(setattr, stack, "_modules", stack._modules)
    stack._modules = dict(list(stack._modules.items())[:layers])
    return path
