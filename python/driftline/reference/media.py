"""Turns text, pictures and sound into tensors, with the model's own preprocessors if any."""

import math
import os
import wave
from pathlib import Path
from typing import Any

import torch

from driftline.errors import Error, require, summarize
from driftline.reference.loading import Model

_SENTENCES = (
    "The ferry left at 6:40, twelve minutes late, with fog still lying on the harbour.",
    "Why does bread go stale faster in a refrigerator than on the kitchen table?",
    "Add 250 g of flour, stir until smooth, and let the batter rest for an hour.",
    "Maps of the river drawn in 1893 show three islands; today only one remains!",
    'She wrote "return total / count" and forgot that the list might be empty.',
)


def prose(row: int, words: int) -> str:
    """At least that many words, starting at another sentence for each row."""
    return " ".join(_SENTENCES[(2 * row + i) % len(_SENTENCES)] for i in range(words // 10 + 1))


def preprocessor(model: Model, kind: str, flag: str = "", needed: bool = False) -> Any:
    note = "only a Hugging Face reference brings one"
    if kind in model.preprocessors:
        return model.preprocessors[kind]
    if source := model.source or model.origin:
        try:
            auto = getattr(require("transformers", "for preprocessing"), kind)
            model.preprocessors[kind] = auto.from_pretrained(source, **model.options)
            return model.preprocessors[kind]
        except Exception as error:
            note = summarize(error)
    if needed:
        raise Error(
            f"the reference has no preprocessor for {flag}",
            note=note,
            help="preprocess the input yourself, and pass the tensors with --inputs FILE",
        )
    return None


def processor(model: Model) -> Any:
    """The one that takes text, pictures and sound together; None if the reference has none."""
    found = preprocessor(model, "AutoProcessor")
    if found is not None or not (source := model.source or model.origin):
        return found
    # Some also take video, which needs torchvision, and which no check has.
    transformers = require("transformers", "for preprocessing")
    try:
        kind = transformers.PROCESSOR_MAPPING[type(model.config)]
        unchecked = {
            "check_argument_for_proper_class": lambda *_: None,
            "__repr__": object.__repr__,
        }
        lenient: Any = type(kind.__name__, (kind,), unchecked)
        stand_in = transformers.ImageProcessingMixin()
        return lenient.from_pretrained(source, video_processor=stand_in, **model.options)
    except Exception:
        return None


def tokenizer(model: Model, needed: bool) -> Any:
    if model.usage.required and not needed:
        return None
    found = preprocessor(model, "AutoTokenizer", "--prompt", needed)
    # With no tokenizer files, transformers may still build one that knows only special tokens.
    if found is not None and not 32 < len(found) <= model.setting("vocab_size", math.inf):
        return preprocessor(Model(model.module), "", "--prompt", needed)
    return found


def pixels(
    model: Model, paths: list[str], rows: int, shape: list[int], generator: torch.Generator
) -> torch.Tensor:
    """The user's pictures, or normalised made-up ones with detail at every scale."""
    if not paths:
        return _detail(rows, shape, generator)
    pictures = [read_picture(path) for path in paths]
    if model.usage.transform is not None:
        return _stacked([model.usage.transform(picture) for picture in pictures])
    found = processor(model) or preprocessor(model, "AutoProcessor", "--image", needed=True)
    found = getattr(found, "image_processor", found)
    result: torch.Tensor = found(images=pictures, return_tensors="pt")["pixel_values"]
    return result


def _stacked(rows: list[torch.Tensor]) -> torch.Tensor:
    if any(row.shape != rows[0].shape for row in rows):
        raise Error(
            "the pictures differ in size, and the reference does not resize them",
            help="give pictures of one size, or check one at a time",
        )
    return torch.stack(rows)


def _detail(rows: int, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    channels, height, width = shape
    picture = torch.zeros(rows, *shape)
    for cells in (3, 9, 27, 81):
        layer = torch.randn(rows, channels, cells, cells, generator=generator)
        picture += torch.nn.functional.interpolate(layer, (height, width), mode="bilinear")
    return (picture * 0.6 + 0.05 * torch.randn(picture.shape, generator=generator)).clamp(-2, 2)


def read_picture(path: str) -> Any:
    image, operations = (
        require(f"PIL.{part}", "to read pictures", "pillow") for part in ("Image", "ImageOps")
    )
    try:
        return operations.exif_transpose(image.open(path)).convert("RGB")
    except Exception as error:
        raise Error(
            "cannot read the picture",
            where=path,
            note=summarize(error),
            help="give a PNG or JPEG file",
        ) from error


def as_picture(planes: torch.Tensor) -> Any:
    """From [3, height, width], between 0 and 1."""
    levels = (255 * planes).round().clamp(0, 255).byte().permute(1, 2, 0).contiguous()
    return require("PIL.Image", "to make a picture", "pillow").fromarray(levels.numpy())


def write_picture(path: Path, generator: torch.Generator) -> str:
    """It is not square and has sharp edges, so that each way to resize it gives other pixels."""
    height, width = 150, 210
    planes = 0.5 + _detail(1, [3, height, width], generator)[0] / 8
    for side in (3, 10, 30):
        tiles = torch.randn(3, height // side, width // side, generator=generator).sign()
        planes += 0.12 * tiles.repeat_interleave(side, 1).repeat_interleave(side, 2)
    as_picture(planes).save(path)
    return str(path)


def sound(
    model: Model,
    name: str,
    paths: list[str],
    rows: int,
    shape: list[int],
    generator: torch.Generator,
) -> torch.Tensor:
    """Features of the user's recordings, or of made-up voiced sounds."""
    extractor = preprocessor(model, "AutoFeatureExtractor", "--audio", needed=bool(paths))
    if extractor is not None:
        rate = extractor.sampling_rate
        count = shape[0] if name == "input_values" else 4 * rate
        waves = [resampled(*read_sound(path), rate) for path in paths]
        waves = waves or [voice(count, rate, generator) for _ in range(rows)]
        longest = max(map(len, waves))
        padded = [torch.nn.functional.pad(w, (0, longest - len(w))).numpy() for w in waves]
        features: torch.Tensor = extractor(padded, sampling_rate=rate, return_tensors="pt")[name]
        if paths or list(features.shape[1:]) == shape:
            return features
    return torch.randn(rows, *shape, generator=generator)


def voice(count: int, rate: int, generator: torch.Generator) -> torch.Tensor:
    time = torch.arange(count) / rate
    pitch = 110 + 110 * torch.rand(1, generator=generator) + 25 * torch.sin(5 * time)
    phase = 2 * math.pi * pitch.cumsum(0) / rate
    tone = torch.stack([torch.sin(k * phase) / k for k in range(1, 20)]).sum(0)
    return 0.2 * tone * torch.sin(9 * time) ** 2 + 0.01 * torch.randn(count, generator=generator)


def read_sound(path: str) -> tuple[torch.Tensor, int]:
    """Mono samples and their rate. PCM WAV needs nothing installed; the rest needs soundfile."""
    if not os.path.isfile(path):
        raise Error("no such file", where=path, help="check the path")
    try:
        try:
            samples, own_rate = _read_wave(path)
        except (wave.Error, EOFError):
            soundfile = require("soundfile", f"to read {path}, which is not PCM WAV")
            frames, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
            samples = torch.from_numpy(frames).mean(1)
        if len(samples) == 0 or own_rate <= 0:
            raise ValueError("it holds no sample")
        return samples, own_rate
    except (OSError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise Error(
            "cannot read the sound", where=path, note=summarize(error), help="give a WAV file"
        ) from error


def resampled(samples: torch.Tensor, own_rate: int, rate: int) -> torch.Tensor:
    if own_rate == rate:
        return samples
    count = max(round(len(samples) * rate / own_rate), 2)
    result: torch.Tensor = torch.fft.irfft(torch.fft.rfft(samples), count)
    return result * (count / len(samples))


def write_sound(path: Path | str, samples: torch.Tensor, rate: int) -> str:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        levels = (32768 * samples).round().clamp(-32768, 32767)
        file.writeframes(levels.numpy().astype("<i2").tobytes())
    return str(path)


def _read_wave(path: str) -> tuple[torch.Tensor, int]:
    with wave.open(path) as file:
        width, channels = file.getsampwidth(), file.getnchannels()
        raw = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.uint8)
        digits = raw.view(-1, channels, width).double()
        level = (digits * 256.0 ** torch.arange(width)).sum(-1) / 2 ** (8 * width - 1)
        signed = level - 1 if width == 1 else torch.where(level >= 1, level - 2, level)
        return signed.mean(1).float(), file.getframerate()
