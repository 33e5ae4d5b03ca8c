"""Exports a Hugging Face model to ONNX, as its users do, for the benchmarks."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        options = {"use_cache": False} if "input_ids" in self.names else {}
        return self.model(**dict(zip(self.names, inputs, strict=True)), **options)[0]


def load(name: str, attention: str = "eager") -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name)
    kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation=attention).eval()


def tokens(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(5, 30000, (rows, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1:, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def export(
    model: Any, inputs: dict[str, torch.Tensor], output: str, path: Path, dynamo: bool = False
) -> None:
    """Text models get a dynamic batch and length; others keep the shapes of `inputs`."""
    axes: dict[str, Any] = {}
    if "input_ids" in inputs and dynamo:
        free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        axes = {"dynamic_shapes": (tuple(free for _ in inputs),)}
    elif "input_ids" in inputs:
        axes = {"dynamic_axes": {name: {0: "batch", 1: "tokens"} for name in [*inputs, output]}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _FirstOutput(model, list(inputs)).eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=[output],
            dynamo=dynamo,
            verbose=False,
            **axes,
        )
