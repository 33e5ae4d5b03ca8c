"""Makes inputs: from the user's prompts, images and sounds, or realistic ones from a seed."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from driftline.errors import Error
from driftline.reference import media
from driftline.reference.loading import Model

# Primes, so that the token axis is seldom as long as any other.
_TOKENS = 37
_DECODER_TOKENS = 11
_ROWS = 2
_TIMESTEPS = 1000
_DERIVED = ("attention_mask", "token_type_ids", "position_ids", "pixel_mask", "cache_position")


@dataclass
class Slot:
    """An input of the candidate. A size is a number or a name; no shape means any."""

    name: str
    dtype: torch.dtype
    shape: list[int | str] | None

    def size(self, axis: int) -> int | None:
        size = self.shape[axis] if self.shape and axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def describe_shape(self) -> str:
        return "[" + ", ".join(str(size) or "?" for size in self.shape or []) + "]"


@dataclass
class Media:
    prompts: list[str]
    images: list[str]
    sounds: list[str]
    seed: int
    lengths: list[int] = field(default_factory=list)  # of the rows of text; by default our own
    left: bool = False  # the side that is padded
    longest: int = _TOKENS  # of a prompt that is made up

    def __bool__(self) -> bool:
        return bool(self.prompts or self.images or self.sounds)


def usual_slots(model: Model, names: list[str], optional: bool = False) -> list[Slot]:
    """The inputs that an export of this model usually has, in their usual order."""
    if model.usage.required:
        kinds = {"class_labels": torch.long}
        return [Slot(name, kinds.get(name, torch.float32), None) for name in model.usage.required]
    if model.config is None:
        raise Error(
            "cannot tell what inputs the reference takes",
            help="pass --inputs FILE, or return (module, example inputs) from the function",
        )
    main = getattr(model.module, "main_input_name", "input_ids")
    usual = [main, *(["attention_mask"] if main == "input_ids" or optional else [])]
    if model.setting("is_encoder_decoder"):
        usual.append("decoder_input_ids")
    elif optional:
        usual.append("token_type_ids" if model.setting("type_vocab_size") else "position_ids")
    return [
        Slot(name, torch.long if name.endswith(("_ids", "_mask")) else torch.float32, None)
        for name in usual
        if name in names
    ]


def complete(
    model: Model, slots: dict[str, Slot], made: dict[str, torch.Tensor], sources: Media
) -> list[str]:
    """Adds to `made` every argument in `slots` that it lacks. Returns notes for the report."""
    generator = torch.Generator().manual_seed(sources.seed)
    user_gave = bool(made)
    missing = [name for name in slots if name not in made]
    rows = next((len(t) for t in made.values() if t.dim()), 0)
    rows = (
        rows
        or len(sources.lengths)
        or max(len(sources.prompts), len(sources.images), len(sources.sounds))
    )
    shaped = (slots[name] for name in missing if slots[name].shape)
    rows = rows or next((slot.size(0) for slot in shaped), None) or _ROWS
    unused = {"--prompt": sources.prompts, "--image": sources.images, "--audio": sources.sounds}
    invented = []
    for name in sorted(missing, key=lambda name: name.endswith(_DERIVED)):
        slot = slots[name]
        if name in made:
            continue
        if name.endswith(_DERIVED):
            made[name] = _derived(name, made)
            continue
        flag = _flag_for(name, slot, model)
        own = unused.pop(flag, [])
        if user_gave and not own and name != "decoder_input_ids":
            raise Error(f"input `{name}` is missing", help="add it to the inputs file")
        invented += [] if own else [name]
        if name == "decoder_input_ids":
            made[name] = token_ids(model, (rows, slot.size(1) or _DECODER_TOKENS), generator)
        elif flag == "--prompt":
            made[name], mask = _text(
                model, slot, sources, rows, "attention_mask" in slots, generator
            )
            if "attention_mask" in missing:
                made["attention_mask"] = mask
        elif flag == "--image":
            made[name] = media.pixels(model, own, rows, _image_shape(model, name, slot), generator)
        elif flag == "--audio":
            made[name] = media.sound(
                model, name, own, rows, _sound_shape(model, name, slot), generator
            )
        else:
            made[name] = _noise(
                model, name, slot, rows, max(sources.lengths, default=_TOKENS), generator
            )
    for flag in (flag for flag, items in unused.items() if items):
        raise Error(
            f"the model has no input for {flag}",
            note=f"it takes {', '.join(slots)}",
            help=f"leave out {flag}",
        )
    shapes = ", ".join(f"{name} {list(made[name].shape)}" for name in invented)
    return [f"made up {shapes} from seed {sources.seed}"] if invented else []


def _flag_for(name: str, slot: Slot, model: Model) -> str:
    if name == "input_ids":
        return "--prompt"
    if name in ("input_features", "input_values"):
        return "--audio"
    if name == model.usage.picture:
        shape = model.usage.shapes[name]
        same = slot.shape is None or (len(slot.shape) == 4 and slot.size(1) in (None, shape[0]))
        return "--image" if same else ""
    picture = len(slot.shape or []) == 4 and slot.size(1) == 3 and slot.dtype.is_floating_point
    return "--image" if name == "pixel_values" or (picture and model.config is None) else ""


def _derived(name: str, made: dict[str, torch.Tensor]) -> torch.Tensor:
    prefix = "decoder_" if name.startswith("decoder_") else ""
    main = made.get(prefix + "input_ids", next(iter(made.values()), None))
    if main is None:
        raise Error(
            f"cannot make `{name}` without the input it describes", help="pass --inputs FILE"
        )
    if name == "pixel_mask":
        return torch.ones_like(made.get("pixel_values", main)[:, 0], dtype=torch.long)
    tokens = torch.ones(main.shape[:2], dtype=torch.long)
    if name == "cache_position":
        return torch.arange(main.shape[-1])
    if name.endswith("position_ids"):
        return (made.get(prefix + "attention_mask", tokens).long().cumsum(-1) - 1).clamp(min=0)
    return tokens if name.endswith("mask") else torch.zeros_like(tokens)


def token_ids(model: Model, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    tables = (m.num_embeddings for m in model.module.modules() if isinstance(m, torch.nn.Embedding))
    vocabulary = model.setting("vocab_size", getattr(model.module, "vocabulary", None))
    vocabulary = vocabulary or next(tables, 2)
    return torch.randint(min(3, vocabulary - 1), vocabulary, shape, generator=generator)


def _text(
    model: Model,
    slot: Slot,
    sources: Media,
    rows: int,
    masked: bool,
    generator: torch.Generator,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their mask. Made-up rows after the first are padded where there is a mask."""
    prompts = [] if sources.lengths else sources.prompts
    length = slot.size(1) or min(_TOKENS, sources.longest)
    lengths = [
        length if row == 0 or not masked else math.ceil(length * 2 / 3) for row in range(rows)
    ]
    if rows == 1 and masked and not prompts:
        lengths = [math.ceil(length * 7 / 8)]
    if sources.lengths:
        lengths, length = sources.lengths, (masked and slot.size(1)) or max(sources.lengths)
    tokenizer = media.tokenizer(model, needed=bool(prompts))
    if prompts:
        sequences = [tokenizer(prompt)["input_ids"] for prompt in prompts]
        length = slot.size(1) or max(map(len, sequences))
        if not all(0 < len(ids) <= length for ids in sequences):
            raise Error(
                "a prompt does not fit the candidate",
                note=f"it takes 1 to {length} tokens; found {[len(ids) for ids in sequences]}",
                help="change the prompt, or export the model with a dynamic length",
            )
    elif tokenizer is not None:
        sequences = [
            tokenizer(media.prose(row, n), truncation=True, max_length=n)["input_ids"][:n]
            for row, n in enumerate(lengths)
        ]
    else:
        sequences = [token_ids(model, (n,), generator).tolist() for n in lengths]
    pad = max(model.setting("pad_token_id", 0), 0)

    def padded(row: list[int], fill: int) -> list[int]:
        gap = [fill] * (length - len(row))
        return gap + row if sources.left and masked else row + gap

    ids = [padded(row, pad) for row in sequences]
    return torch.tensor(ids), torch.tensor([padded([1] * len(row), 0) for row in sequences])


def tokenize(model: Model, prompt: str) -> torch.Tensor:
    return torch.tensor([media.tokenizer(model, needed=True)(prompt)["input_ids"]])


def _image_shape(model: Model, name: str, slot: Slot) -> list[int]:
    size: Any = model.setting("image_size", 224)
    usual = model.usage.shapes.get(name) or [
        model.setting("num_channels", 3),
        *(size if isinstance(size, list | tuple) else [size] * 2),
    ]
    return [slot.size(axis + 1) or default for axis, default in enumerate(usual)]


def _sound_shape(model: Model, name: str, slot: Slot) -> list[int]:
    usual = [32000]
    if name == "input_features":
        usual = [model.setting("num_mel_bins", 80), 2 * model.setting("max_source_positions", 1500)]
    if slot.shape is not None:
        usual = ([_TOKENS] * len(slot.shape) + usual)[1 - len(slot.shape) :]
    return [slot.size(axis + 1) or default for axis, default in enumerate(usual)]


def _noise(
    model: Model, name: str, slot: Slot, rows: int, length: int, generator: torch.Generator
) -> torch.Tensor:
    usual = model.usage.shapes.get(name)
    if slot.shape is not None and (usual is None or len(usual) + 1 != len(slot.shape)):
        usual = [64 if len(slot.shape) >= 4 else length] * (len(slot.shape) - 1)
    if usual is None:
        raise Error(f"cannot tell the shape of input `{slot.name}`", help="pass --inputs FILE")
    sizes = [] if slot.shape == [] else [rows, *usual]
    shape = tuple(slot.size(axis) or size for axis, size in enumerate(sizes))
    if name == "timestep" and model.usage.timesteps:
        return torch.randint(1, _TIMESTEPS, shape, generator=generator).to(slot.dtype)
    if slot.dtype == torch.bool or "mask" in slot.name:
        return torch.ones(shape, dtype=slot.dtype)
    if slot.dtype.is_floating_point:
        return torch.randn(shape, generator=generator)
    return token_ids(model, shape, generator)
