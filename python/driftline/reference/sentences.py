"""Adds the pooling, dense and normalize steps of a sentence-transformers checkpoint.

The transformer stays the root, so its modules have the same names with and without them. They only
add outputs, which a plain export never asks for. So if they cannot be loaded, the error waits until
the candidate does ask.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import torch

from driftline.errors import Error, require, summarize
from driftline.reference import hub
from driftline.reference.graph import Graph

_OUTPUT = "sentence_embedding"
_PACKAGE = "sentence_transformers"
Entry = dict[str, Any]


@dataclass
class Unloaded:
    """The embedding that the reference cannot compute, and why."""

    error: Error
    width: int

    def declare(self, graph: Graph, rows: int) -> dict[str, Any]:
        """Describes an output of the right name and shape. Reading it raises the error."""
        error = self.error

        class Unreadable(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *_: Any, **__: Any) -> Any:
                raise error

        blank = torch.zeros(rows, self.width)
        value = graph.add(blank, "constant")
        graph.stored[value] = graph.outputs[value] = blank.as_subclass(Unreadable)
        return {"name": _OUTPUT, "value": value, "module": "", "inner": False}


def listed(source: str, revision: str | None) -> list[Entry]:
    """The entries of modules.json, if they pool a transformer's tokens."""
    entries = hub.read_json(source, "modules.json", revision)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return []
    return entries if any(_class_name(entry) == "Pooling" for entry in entries[1:]) else []


def attach(
    module: Any, entries: list[Entry], source: str, options: dict[str, Any]
) -> Unloaded | None:
    """Makes `module` give `token_embeddings` and `sentence_embedding` too, or says why not."""
    settings = [_settings(entry, source, options["revision"]) for entry in entries[1:]]
    try:
        steps = _load_steps(entries, settings, source, options)
    except Error as error:
        return Unloaded(error, _width(settings, getattr(module.config, "hidden_size", 1)))
    base = module.base_model
    names: list[str] = []
    for step in steps:
        name = type(step).__name__.lower()
        names.append(f"{name}_{len(names) + 1}" if hasattr(base, name) else name)
        base.add_module(names[-1], step.float())
        step.register_forward_hook(_update_features)

    def embed(base: Any, _: Any, arguments: dict[str, Any], result: Any) -> Any:
        if not isinstance(result, Mapping):
            result = {"last_hidden_state": result[0]}
        features = {"token_embeddings": next(iter(result.values()))}
        for name in ("input_ids", "attention_mask"):
            if isinstance(arguments.get(name), torch.Tensor) and arguments[name].dim() == 2:
                features[name] = arguments[name]
        features.setdefault("attention_mask", torch.ones(features["token_embeddings"].shape[:2]))
        for name in names:
            base.get_submodule(name)(features)
        for name in ("token_embeddings", _OUTPUT):
            result[name] = features[name]
        return result

    base.register_forward_hook(embed, with_kwargs=True)
    return None


def _update_features(_: Any, arguments: Any, result: Any) -> Any:
    """A step that gave its mapping would count as an inner model, at which a port may stop."""
    arguments[0].update(result)
    return result.get(_OUTPUT, result["token_embeddings"])


def _class_name(entry: Entry) -> str:
    return str(entry.get("type")).rpartition(".")[2]


def _folder(entry: Entry) -> str | None:
    """None if it lies outside the checkpoint."""
    path = PurePosixPath(str(entry.get("path", "")))
    return None if path.is_absolute() or ".." in path.parts else str(entry.get("path", ""))


def _settings(entry: Entry, source: str, revision: str | None) -> dict[str, Any]:
    folder = _folder(entry)
    return hub.read_settings(source, f"{folder}/config.json", revision) if folder else {}


def _width(settings: list[dict[str, Any]], width: int) -> int:
    for step in settings:
        modes = step.get("pooling_mode")
        chosen = sum(on is True for key, on in step.items() if key.startswith("pooling_mode_"))
        width *= max(len(modes) if isinstance(modes, list) else chosen, 1)
        if isinstance(step.get("out_features"), int) and step["out_features"] > 0:
            width = step["out_features"]
    return width


def _load_steps(
    entries: list[Entry], settings: list[dict[str, Any]], source: str, options: dict[str, Any]
) -> list[torch.nn.Module]:
    where = os.path.join(source, "modules.json")
    if not str(entries[0].get("type")).startswith(_PACKAGE + ".") or entries[0].get("path"):
        raise Error(
            "the first module is not the checkpoint's own plain transformer",
            where=where,
            help="load the model in a function, and give file.py:function as the reference",
        )
    code = [
        str(e.get("type")) for e in entries if not str(e.get("type")).startswith(_PACKAGE + ".")
    ]
    activations = (str(step.get("activation_function", "torch.nn.")) for step in settings)
    code += [name for name in activations if not name.startswith("torch.nn.")]
    if code and not options["trust_remote_code"]:
        raise Error(
            "the reference needs its own code, which was not run",
            where=where,
            note=f"it names {', '.join(code)}",
            help="read that code, then pass --trust-remote-code",
        )
    require(_PACKAGE, "to pool the tokens as modules.json says", "sentence-transformers")
    steps = []
    for entry in entries[1:]:
        try:
            if _folder(entry) is None:
                raise ValueError(f"{entry['path']} is outside the checkpoint")
            kind = _class_of(str(entry.get("type")), source, options)
            steps.append(kind.load(source, subfolder=_folder(entry), **options))
        except Exception as error:
            raise Error(
                f"cannot load the reference's {_class_name(entry)} module",
                where=where,
                note=summarize(error),
                help="check that sentence-transformers, 5.0 or newer, loads this checkpoint",
            ) from error
    return steps


def _class_of(name: str, source: str, options: dict[str, Any]) -> Any:
    if not name.startswith(_PACKAGE + ".") and name.count(".") == 1:  # a file of the checkpoint's
        dynamic = require("transformers.dynamic_module_utils", "for the reference's own code")
        kind = dynamic.get_class_from_dynamic_module(name, source, revision=options["revision"])
    else:
        kind = require(f"{_PACKAGE}.util", "to find a module").import_from_string(name)
    if not (isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
        raise TypeError(f"{name} is not a torch.nn.Module")
    return kind
