"""Exports a Hugging Face model to ONNX, as its users do."""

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


class _WithCache(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        )
        layers = result.past_key_values.layers
        return result.logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))


def export_decoder(model: Any, path: Path) -> None:
    """A language model with `past_key_values.*` inputs and `present.*` outputs."""
    ids = torch.arange(5, 21).view(2, 8)
    with torch.no_grad():
        layers = model(ids[:, :3], use_cache=True).past_key_values.layers
    past = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    parts = [f"{layer}.{kind}" for layer in range(len(layers)) for kind in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "position_ids"]
    axes = {name: {0: "batch", 1: "tokens"} for name in [*inputs, "logits"]}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts}
    axes |= {f"present.{part}": {0: "batch", 2: "total"} for part in parts}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _WithCache(model).eval(),
            (ids[:, 3:], torch.ones_like(ids), torch.arange(3, 8).expand(2, 5), *past),
            str(path),
            input_names=[*inputs, *(f"past_key_values.{part}" for part in parts)],
            output_names=["logits", *(f"present.{part}" for part in parts)],
            dynamic_axes=axes,
            dynamo=False,
        )
