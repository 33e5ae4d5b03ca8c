"""Saves and loads processors that also take video without torchvision, which only video needs."""

import json
from pathlib import Path
from typing import Any

import transformers

from testkit.pipelines.folder import write_json

_VIDEO = {"Qwen2_5_VLProcessor": "Qwen2VLVideoProcessor", "Gemma4Processor": "Gemma4VideoProcessor"}


def save(folder: Path, kind: str, tokenizer: Any, **parts: Any) -> None:
    """Writes the files that `AutoProcessor` reads for the processor class named `kind`."""
    tokenizer.save_pretrained(folder)
    settings = {name: json.loads(part.to_json_string()) for name, part in parts.items()}
    content = {"processor_class": kind, "video_processor": {"video_processor_type": _VIDEO[kind]}}
    write_json(folder / "processor_config.json", content | settings)


def load(folder: Path) -> Any:
    kind = json.loads((folder / "processor_config.json").read_text())["processor_class"]
    if kind not in _VIDEO:
        return transformers.AutoProcessor.from_pretrained(folder)

    class WithoutVideo(getattr(transformers, kind)):
        def check_argument_for_proper_class(self, name: str, argument: Any) -> None:
            pass

        def __repr__(self) -> str:
            return kind

    return WithoutVideo.from_pretrained(folder, video_processor=transformers.ImageProcessingMixin())
