"""Loads timm's models and the parts of a diffusers pipeline, and says what inputs they take."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from driftline.errors import Error, require, summarize
from driftline.reference import hub

_PROMPT_TOKENS = 37
_TIME_IDS = 6  # a picture's original size, crop and target size
_LARGEST_SIDE = 64  # of a made-up latent, and
_LARGEST_PICTURE = 256  # of a picture for an autoencoder: their recordings grow fast


@dataclass
class Usage:
    """How a model's library calls it."""

    shapes: dict[str, list[int]] = field(default_factory=dict)  # of one row, by argument
    required: list[str] = field(default_factory=list)
    picture: str = ""  # the argument that takes one
    transform: Callable[[Any], torch.Tensor] | None = None  # from a PIL image to one row of that
    timesteps: bool = False


@dataclass
class Loaded:
    module: torch.nn.Module
    usage: Usage
    untrained: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def load(source: str, revision: str | None) -> Loaded | None:
    """None if the checkpoint is neither library's."""
    config = hub.read_settings(source, "config.json", revision)
    if not config:
        _refuse_pipeline(source, revision)
    if "_class_name" in config and "architectures" not in config:
        name, loader = "diffusers", _from_diffusers
    elif "architecture" in config and "model_type" not in config:
        name, loader = "timm", _from_timm
    else:
        return None
    try:
        return loader(source, revision, config)
    except Error:
        raise
    except Exception as error:
        raise Error(
            "cannot load the reference",
            where=source,
            note=summarize(error),
            help=f"check that {name} loads it; a newer {name} may be needed",
        ) from error


def _refuse_pipeline(source: str, revision: str | None) -> None:
    index = hub.read_settings(source, "model_index.json", revision)
    parts = [
        name
        for name, entry in index.items()
        if isinstance(entry, list)
        and any(entry)
        and hub.read_settings(source, f"{name}/config.json", revision)
    ]
    if not index:
        return
    local = os.path.isdir(source)
    example = next(
        (p for p in parts if p in ("unet", "transformer")), parts[0] if parts else "PART"
    )
    raise Error(
        "the reference is a whole diffusers pipeline, and a check takes one part",
        where=source,
        note=f"its parts are {', '.join(parts)}"
        if parts
        else "none of its parts has a config.json",
        help=("" if local else f"run `hf download {source} --local-dir DIR`, then ")
        + f"give the part's folder, such as {os.path.join(source if local else 'DIR', example)}",
    )


def _from_timm(source: str, revision: str | None, config: dict[str, Any]) -> Loaded:
    timm = require("timm", "for a timm reference")
    if os.path.isdir(source):
        name = f"local-dir:{os.path.abspath(source)}"
    else:
        name = f"hf-hub:{source}" + (f"@{revision}" if revision else "")
    module = timm.create_model(name, pretrained=True)
    data = timm.data.resolve_model_data_config(module)
    shape = list(data["input_size"])
    transform = timm.data.create_transform(**data, is_training=False)
    argument = next(iter(inspect.signature(module.forward).parameters))

    def prepare(picture: Any) -> torch.Tensor:
        row: torch.Tensor = transform(picture.convert("L") if shape[0] == 1 else picture)
        return row

    return Loaded(module, Usage({argument: shape}, [argument], argument, prepare))


def _from_diffusers(source: str, revision: str | None, config: dict[str, Any]) -> Loaded:
    diffusers = require("diffusers", "for a diffusers reference")
    diffusers.logging.set_verbosity_error()
    kind = getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise Error(
            f"diffusers {diffusers.__version__} has no model named {config['_class_name']}",
            where=os.path.join(source, "config.json"),
            help="upgrade diffusers, or load it in a function and give file.py:function",
        )
    module, report = getattr(kind, "from_pretrained")(  # noqa: B009 (an untyped attribute)
        source,
        revision=revision,
        torch_dtype=torch.float32,
        low_cpu_mem_usage=False,
        output_loading_info=True,
    )
    two_way = hasattr(module, "encode") and hasattr(module, "decode")
    usage = _as_autoencoder(module) if two_way else _as_denoiser(module)
    return Loaded(module, usage, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))


def _first(config: Any, *names: str) -> int | None:
    """The first of these settings that is there; of a list by block, its first entry."""
    found = (config.get(name) for name in names)
    sizes = (size[0] if isinstance(size, list | tuple) and size else size for size in found)
    return next((size for size in sizes if isinstance(size, int)), None)


def _sides(config: Any, most: int) -> list[int]:
    size = config.get("sample_size") or most
    return [min(side, most) for side in (size if isinstance(size, list | tuple) else [size] * 2)]


def _as_denoiser(module: Any) -> Usage:
    config = module.config
    added = _spread_conditions(module) if config.get("addition_embed_type") == "text_time" else {}
    parameters = inspect.signature(module.forward).parameters
    text = ("caption_channels", "joint_attention_dim", "encoder_hid_dim", "cross_attention_dim")
    shapes: dict[str, list[Any]] = {
        next(iter(parameters)): [_first(config, "in_channels"), *_sides(config, _LARGEST_SIDE)],
        "timestep": [],
        "encoder_hidden_states": [_PROMPT_TOKENS, _first(config, *text)],
        "pooled_projections": [_first(config, "pooled_projection_dim")],
        "timestep_cond": [_first(config, "time_cond_proj_dim")],
        **added,
    }
    if _first(config, "num_embeds_ada_norm", "num_class_embeds") and not _first(config, *text):
        shapes["class_labels"] = []
    known = {name: s for name, s in shapes.items() if name in parameters and None not in s}
    return Usage(known, [name for name in parameters if name in known], timesteps=True)


def _spread_conditions(module: Any) -> dict[str, list[int]]:
    """SDXL's UNet takes two tensors in a dictionary, which exporters make inputs of their own."""
    own = module.forward

    def forward(
        sample: Any,
        timestep: Any,
        encoder_hidden_states: Any,
        text_embeds: Any,
        time_ids: Any,
        timestep_cond: Any = None,
    ) -> Any:
        added = {"text_embeds": text_embeds, "time_ids": time_ids}
        more = {"timestep_cond": timestep_cond, "added_cond_kwargs": added}
        return own(sample, timestep, encoder_hidden_states, **more)

    module.forward = forward
    both = module.config.projection_class_embeddings_input_dim
    times = _TIME_IDS * module.config.addition_time_embed_dim
    return {"text_embeds": [both - times], "time_ids": [_TIME_IDS]}


def _as_autoencoder(module: Any) -> Usage:
    """Exporters write its encoder, its decoder or both, so its `forward` serves each of them."""
    config = module.config
    channels, latent = _first(config, "in_channels") or 3, _first(config, "latent_channels") or 4

    def forward(sample: Any = None, latent_sample: Any = None) -> dict[str, torch.Tensor]:
        if sample is not None and sample.size(1) == latent != channels:
            sample, latent_sample = None, sample
        outputs = {}
        if sample is not None:
            latent_sample = module.encode(sample, return_dict=False)[0]
            if not isinstance(latent_sample, torch.Tensor):  # a distribution
                outputs["latent_parameters"] = latent_sample.parameters
                latent_sample = latent_sample.mode()
            outputs["latent_sample"] = latent_sample
        return {"sample": module.decode(latent_sample, return_dict=False)[0], **outputs}

    def prepare(picture: Any) -> torch.Tensor:
        processors = require("diffusers.image_processor", "for --image")
        row: torch.Tensor = processors.VaeImageProcessor(True, factor).preprocess(picture)[0]
        return row

    module.forward = forward
    sides = _sides(config, _LARGEST_PICTURE)
    factor = 2 ** (len(config.get("block_out_channels") or [0] * 4) - 1)
    latents = [latent, *(max(side // factor, 1) for side in sides)]
    shapes = {"sample": [channels, *sides], "latent_sample": latents}
    return Usage(shapes, ["sample"], "sample", prepare)
