"""Loads a reference so that it computes what its code says: eval mode, fp32, eager attention."""

import copy
import importlib.util
import inspect
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from driftline.errors import Error, require, summarize
from driftline.reference import checkpoint, deferred, devices, few_layers, libraries, sentences
from driftline.reference.onnx_module import NOTE, OnnxModule

_FORMS = "a reference is a Hugging Face id or folder, file.py:function, or an ONNX file"


@dataclass
class Model:
    module: torch.nn.Module
    source: str = ""  # the Hugging Face id or folder, if it came from one
    options: dict[str, Any] = field(default_factory=dict)  # for from_pretrained
    examples: Any = None  # inputs that the user's function returned beside the module
    untrained: list[str] = field(default_factory=list)  # weights that the checkpoint lacks
    unused: list[str] = field(default_factory=list)  # the checkpoint's, that the model lacks
    preprocessors: dict[str, Any] = field(default_factory=dict)  # once asked for, by Auto class
    stack: str = ""  # the list of layers that was cut short, if one was
    notes: list[str] = field(default_factory=list)
    origin: str = ""  # where a caller's module was loaded from; its weights may have changed since
    usage: libraries.Usage = field(default_factory=libraries.Usage)
    unloaded: sentences.Unloaded | None = None
    unsettled: bool = False  # its matrices are on disk, though there is room for them

    def settle(self, *others: dict[Any, Any]) -> None:
        """Reads them into memory, here and among the values of `others`."""
        if self.unsettled:
            self.unsettled = False
            deferred.fetch_for_good([*(m._parameters for m in self.module.modules()), *others])

    @property
    def config(self) -> Any:
        return getattr(self.module, "config", None)

    def numbers(self) -> dict[str, float]:
        """The config's numeric values by dotted name, for tying a cause to a setting."""
        config = self.config.to_dict() if hasattr(self.config, "to_dict") else self.config
        return dict(_numbers(config)) if isinstance(config, dict) else {}

    def is_causal(self) -> bool:
        """Whether it is a decoder alone, which generation pads on the left."""
        generates = callable(getattr(self.module, "generate", None))
        return generates and not self.setting("is_encoder_decoder")

    def placeholders(self) -> list[int]:
        """The tokens that stand for rows of a picture's, a sound's or a video's features."""
        found = (self.setting(f"{kind}_token_id") for kind in ("image", "audio", "video"))
        return [token for token in found if isinstance(token, int) and token >= 0]

    def entry_points(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """The model, then its parts that are models themselves, outermost first."""
        yield "", self.module
        for path, part in sorted(self.module.named_modules(), key=lambda item: item[0].count(".")):
            tower = path.endswith(("text_model", "vision_model"))
            if path and self.config is not None and (tower or hasattr(part, "main_input_name")):
                yield path, part

    def setting(self, name: str, default: Any = None) -> Any:
        """A config value, looked for in the configs of the model's parts too."""
        parts = ("text_config", "vision_config", "audio_config", "encoder", "decoder")
        for config in (self.config, *(getattr(self.config, part, None) for part in parts)):
            if getattr(config, name, None) is not None:
                return getattr(config, name)
        return default


def parameters_of(module: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    if isinstance(module, OnnxModule):
        return module.signature.parameters
    try:
        return inspect.signature(module.forward).parameters
    except (TypeError, ValueError):
        return {}


def load(
    restore: ExitStack,
    module: Model | None,
    reference: str,
    revision: str,
    trust_remote_code: bool,
    layers: int = 0,
    device: str = "cpu",
    lazy: bool = False,
    briefly: bool = False,
) -> Model:
    """Loads `reference`, or adopts `module`. `restore` undoes what we change outside the copy.

    With `lazy`, the matrices of a checkpoint stay on disk. With `briefly` they do if the
    checkpoint is large and plain, until `Model.settle`.
    """
    place = devices.find(device)
    restore.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    if module is not None:
        model = replace(module, notes=[])
    elif re.search(r"\.py(:\w*)?$", reference):
        model = from_file(reference)
    elif reference.lower().endswith(".onnx"):
        model = Model(OnnxModule(reference), notes=[NOTE])
    else:
        briefly &= place.type == "cpu" and not lazy and not trust_remote_code
        model = _from_hub(reference, revision, trust_remote_code, layers, lazy, briefly)
    if layers:
        model.stack = few_layers.cut_module(restore, model.module, layers)
    tensors = [*model.module.parameters(), *model.module.buffers()]
    if any(not t.is_cpu or (t.is_floating_point() and t.element_size() < 4) for t in tensors):
        own = model.module if module is None else copy.deepcopy(model.module)
        model.module = own.cpu().float()
    for part in model.module.modules():
        restore.callback(setattr, part, "training", part.training)
        config = getattr(part, "config", None)
        attention = getattr(config, "_attn_implementation", None)
        if attention not in (None, "eager"):
            restore.callback(setattr, config, "_attn_implementation", attention)
            setattr(config, "_attn_implementation", "eager")  # noqa: B010 (an untyped attribute)
    model.module.eval()
    if place.type != "cpu":
        devices.move_weights(restore, model.module, place)
        model.notes.append(f"the reference applied its weights on {place}, with TF32 off")
    return model


def adopt(module: object, tokenizer: object = None) -> Model:
    """A caller's own module, for `load`."""
    origin = str(getattr(module, "name_or_path", None) or "")
    given = {} if tokenizer is None else {"AutoTokenizer": tokenizer}
    return Model(_checked(module, "the reference"), preprocessors=given, origin=origin)


def _checked(module: object, where: str) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise Error(
            f"expected a torch.nn.Module, found {type(module).__name__}",
            where=where,
            help="return the module, or a pair of the module and its example inputs",
        )
    return module


def from_file(reference: str, side: str = "reference") -> Model:
    name, _, function = reference.rpartition(":")
    if not name.endswith(".py") or not function:
        raise Error(f"the {side} names no function", where=reference, help=_FORMS)
    path = Path(name).resolve()
    spec = importlib.util.spec_from_file_location(f"driftline_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise Error("no such file", where=name, help="check the path")
    code = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = code
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(code)
        if not callable(getattr(code, function, None)):
            raise Error(f"no function named {function}", where=name, help=_FORMS)
        made = getattr(code, function)()
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise Error(
            f"the {side}'s code failed",
            where=reference,
            note=summarize(error),
            help="call the function yourself, with no arguments, to see the traceback",
        ) from error
    module, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    return Model(_checked(module, reference), examples=examples)


def _from_hub(
    reference: str, revision: str, trust_remote_code: bool, layers: int, lazy: bool, briefly: bool
) -> Model:
    if os.path.isfile(reference):
        raise Error("this file cannot be a reference", where=reference, help=_FORMS)
    local = os.path.isdir(reference)
    if not local and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", reference):
        raise Error("no such folder", where=reference, help=_FORMS)
    options: dict[str, Any] = {"revision": revision or None, "trust_remote_code": trust_remote_code}
    if found := libraries.load(reference, options["revision"]):
        model = Model(found.module, reference, options, usage=found.usage)
        return replace(model, untrained=found.untrained, unused=found.unused)
    if local and not os.path.isfile(os.path.join(reference, "config.json")):
        raise Error("the folder has no config.json", where=reference, help=_FORMS)
    transformers = require("transformers", "for a Hugging Face reference")
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    dtype = "dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype"
    try:
        config = transformers.AutoConfig.from_pretrained(reference, **options)
        if layers:
            few_layers.cut_config(config, layers)
        kind = _model_class(transformers, config, trust_remote_code)
        pooling = sentences.listed(reference, options["revision"])
        if pooling and kind.__name__.endswith(("ForMaskedLM", "ForPreTraining")):
            kind = transformers.AutoModel  # the config still names a head that was dropped
        settings = {
            "attn_implementation": "eager",
            "output_loading_info": True,
            dtype: torch.float32,
        }
        source = (transformers, kind, reference, config, options, settings)
        unsettled = checkpoint.load_if_large(*source) if briefly else None
        module, report = unsettled or (
            checkpoint.load(*source)
            if lazy
            else kind.from_pretrained(reference, config=config, **options, **settings)
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise Error(
                "the reference needs its own code, which was not run",
                where=reference,
                help="read that code, then pass --trust-remote-code",
            ) from error
        # transformers says only that a file is not valid JSON; the parser said where and why.
        cause = error.__context__
        unparsed = isinstance(cause, json.JSONDecodeError | UnicodeDecodeError)
        raise Error(
            "cannot load the reference",
            where=reference,
            note=summarize(error) + (f" {cause}" if unparsed else ""),
            help="mend the folder until transformers' from_pretrained loads it"
            if local
            else f"check the name and the connection; {_FORMS}",
        ) from error
    unused = [] if layers else sorted(report["unexpected_keys"])
    model = Model(module, reference, options, None, sorted(report["missing_keys"]), unused)
    model.unsettled = unsettled is not None
    if pooling:
        model.unloaded = sentences.attach(module, pooling, reference, options)
    return model


def _model_class(transformers: Any, config: Any, trust_remote_code: bool) -> Any:
    name = (config.architectures or [""])[0]
    if trust_remote_code:
        for auto, target in getattr(config, "auto_map", {}).items():
            if str(target).endswith("." + name) and hasattr(transformers, auto):
                return getattr(transformers, auto)
    found = getattr(transformers, name, None)
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    return transformers.AutoModel


def _numbers(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}.")
        elif type(value) in (int, float) and abs(value) < 1e300:
            yield f"{prefix}{key}", float(value)
