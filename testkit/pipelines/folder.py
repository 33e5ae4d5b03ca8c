"""What every maker shares: seeded weights, exporting a part, and onnxruntime-genai's files."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from testkit.pipelines import media

Change = Callable[[Any], object]
"""Alters the transformers model in place, after the reference is saved and before the export."""

Ports = dict[str, tuple[torch.Tensor | None, dict[int, str]]]
"""For each of a graph's inputs or outputs: an example (inputs only), and its free axes."""


@dataclass(frozen=True)
class Pipeline:
    reference: Path  # a Hugging Face folder
    port: Path  # the exported folder
    image: Path | None = None  # a sample of each medium that the model takes
    audio: Path | None = None


def start(root: Path, port: str = "genai", image: bool = False, audio: bool = False) -> Pipeline:
    (root / port).mkdir(parents=True)
    return Pipeline(
        root / "reference",
        root / port,
        media.picture(root / "picture.png") if image else None,
        media.sound(root / "sound.wav") if audio else None,
    )


def seeded(kind: Any, config: Any) -> Any:
    """Weights that keep activations near 1, so that no branch is too faint to matter."""
    torch.manual_seed(0)
    # Seeded weights that are tied would only ever repeat the last token.
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    model = kind._from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
            else:
                weight.add_(0.2 * torch.randn_like(weight))
    return model


def export(part: nn.Module, path: Path) -> None:
    """`part.signature()` gives its inputs and outputs. They are declared with every fixed size,
    as onnxruntime-genai allocates the outputs from what is declared."""
    import onnx

    inputs, outputs = part.signature()
    examples = tuple(example for example, _ in inputs.values())
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        results = part.eval()(*examples)
        torch.onnx.export(
            part,
            examples,
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: free for name, (_, free) in (inputs | outputs).items()},
            opset_version=20,
            dynamo=False,
        )
    model = onnx.load(path)
    results = results if isinstance(results, tuple) else (results,)
    for port, result in zip(model.graph.output, results, strict=True):
        sizes = [outputs[port.name][1].get(axis, size) for axis, size in enumerate(result.shape)]
        kind = port.type.tensor_type.elem_type
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, sizes))
    onnx.save(model, path)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _operations(steps: dict[str, dict[str, Any]]) -> list[Any]:
    return [
        {"operation": {"name": kind.lower(), "type": kind} | ({"attrs": attrs} if attrs else {})}
        for kind, attrs in steps.items()
    ]


def write_image_steps(folder: Path, **steps: dict[str, Any]) -> None:
    """Each keyword is one of onnxruntime-extensions' transforms, with its attributes."""
    transforms = _operations({"DecodeImage": {"color_space": "RGB"}} | steps)
    content = {"processor": {"name": "image_processor", "transforms": transforms}}
    write_json(folder / "processor_config.json", content)


def write_audio_steps(folder: Path, **steps: dict[str, Any]) -> None:
    content = {"feature_extraction": {"sequence": _operations({"AudioDecoder": {}} | steps)}}
    write_json(folder / "audio_feature_extraction.json", content)


def section(part: nn.Module, path: Path, roles: dict[str, str] | None = None, **more: Any) -> Any:
    """Exports a part, and returns its entry in genai_config.json. `roles` has the config's key for
    each port whose name is another."""
    export(part, path)
    entry = {
        "filename": path.name,
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
    }
    sides = [("inputs", "past", "past_key_values"), ("outputs", "present", "present")]
    for (side, role, cache), ports in zip(sides, part.signature(), strict=True):
        entry[side] = {(roles or {}).get(name, name): name for name in ports if "." not in name}
        if f"{cache}.0.key" in ports:
            entry[side] |= {f"{role}_{k}_names": f"{cache}.%d.{k}" for k in ("key", "value")}
    return entry | more


def write_decoder(folder: Path, decoder: Any, tokenizer: Any) -> None:
    """Exports the decoder, with the tokenizer and a genai_config.json that has no other part."""
    text = decoder.model.config
    entry = section(
        decoder,
        folder / "model.onnx",
        head_size=decoder.cache_shapes()[0][1],
        hidden_size=text.hidden_size,
        num_attention_heads=text.num_attention_heads,
        num_key_value_heads=text.num_key_value_heads,
        num_hidden_layers=len(decoder.cache_shapes()),
    )
    model = {
        "vocab_size": text.vocab_size,
        "context_length": text.max_position_embeddings,
        **{f"{name}_token_id": getattr(text, f"{name}_token_id") for name in ("bos", "eos", "pad")},
        "decoder": entry,
    }
    search = {
        "do_sample": False,
        "max_length": text.max_position_embeddings,
        "past_present_share_buffer": False,
        "top_k": 50,
        "top_p": 1.0,
        "temperature": 1.0,
    }
    write_json(folder / "genai_config.json", {"model": model, "search": search})
    tokenizer.save_pretrained(folder)


def add_to_config(folder: Path, **entries: Any) -> None:
    """Sets keys of `model` in genai_config.json."""
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"] |= entries
    write_json(folder / "genai_config.json", config)
