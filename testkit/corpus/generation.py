"""The corpus's ports with a cache: ONNX ones whose faults spare the prefill's logits, and GGUF."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from testkit.corpus import decoders, gguf_ports
from testkit.corpus.architecture import DECODER, TOKENS, Architecture, load
from testkit.corpus.decoders import Style

STEPS = 8
PROMPT_TOKENS = 37  # of the inputs that driftline makes
_GROUPED = DECODER | {"num_key_value_heads": 2}
_MAMBA = TOKENS | {"hidden_size": 48, "num_hidden_layers": 3, "state_size": 8}
ARCHITECTURES = {
    name: Architecture(f"decode-{name}", model_class, dict, config, split="generation")
    for name, model_class, config in (
        ("llama", "LlamaForCausalLM", _GROUPED),
        ("qwen3", "Qwen3ForCausalLM", _GROUPED | {"head_dim": 24}),
        ("mistral", "MistralForCausalLM", _GROUPED | {"sliding_window": PROMPT_TOKENS + 3}),
        ("mamba", "MambaForCausalLM", _MAMBA),
    )
}


# Rows of 256 values are the shortest that the K types take.
_WIDE = _GROUPED | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "head_dim": 32,
}
GGUF_ARCHITECTURES = {
    name: replace(ARCHITECTURES[name], name=f"gguf-{name}", config=_WIDE)
    for name in ("llama", "qwen3")
}


@dataclass(frozen=True)
class Kind:
    cause: str
    step: int  # the first at which a logit or a cache row is wrong
    architectures: tuple[str, ...] = ("llama", "qwen3", "mistral")
    style: Style = Style()  # noqa: RUF009 (frozen)


FAULTS = {
    "positions-do-not-advance": Kind("position", 1),
    "mask-at-wrong-corner": Kind("mask", 1),
    "keys-cached-before-rotation": Kind("rope", 0),
    "stale-row": Kind("stale", 1),
    "earlier-row-overwritten": Kind("stale", 1),
    "unused-row-written": Kind("stale", 1, style=Style(buffer=56)),
    "window-one-too-wide": Kind("mask", 4, ("mistral",)),
    "state-not-carried": Kind("stale", 1, ("mamba",)),
    "convolution-state-lost": Kind("stale", 1, ("mamba",)),
}
CONVENTIONS = {
    "plain": Style(),
    "unnamed": Style(named=False),
    "tokens-first": Style(tokens_first=True, last_logits=True),
    "stacked": Style(stacked=True, positions=False),
    "interleaved": Style(interleaved=True),
    "only-new": Style(only_new=True),
    "rotated-on-reading": Style(unrotated=True),
    "buffer": Style(buffer=56),
    "cropped": Style(cropped=True),
}


def faulty_style(fault: str) -> Style:
    return replace(FAULTS[fault].style, fault=fault, layers=(1,))


def blamed(fault: str) -> list[str]:
    if fault == "positions-do-not-advance":
        return ["model.rotary_emb"]
    mamba = "mamba" in FAULTS[fault].architectures
    return ["backbone.layers.1.mixer" if mamba else "model.layers.1.self_attn"]


def _cases(name: str) -> Iterator[tuple[str, Style, str]]:
    for title, style in CONVENTIONS.items():
        fits = (
            title in ("plain", "unnamed")
            if name == "mamba"
            else name == "mistral" or not style.cropped
        )
        if fits:
            yield f"healthy-{title}", style, "fp32"
    for precision in ("fp32", "fp16", "int8"):
        if precision != "fp32":
            yield f"healthy-{precision}", Style(), precision
        for fault in (fault for fault, kind in FAULTS.items() if name in kind.architectures):
            yield (
                f"{fault}-{precision}",
                replace(faulty_style(fault), named=name != "qwen3"),
                precision,
            )


def lower(path: Path, precision: str) -> None:
    if precision == "fp16":
        # Rotary angles stay in fp32, as the reference keeps them.
        model = onnx.load(path)
        angles = [node.name for node in model.graph.node if "rotary_emb" in node.name]
        onnx.save(
            convert_float_to_float16(
                model, node_block_list=angles, op_block_list=["Cast", "Range"]
            ),
            path,
        )
    elif precision == "int8":
        quantize_dynamic(path, path, weight_type=QuantType.QUInt8)


def _write_label(port: Path, precision: str, faults: list[dict[str, object]]) -> None:
    record = {
        "split": "generation",
        "hub_id": None,
        "precision": precision,
        "decode": STEPS,
        "port": port.name,
        "faults": faults,
        "passed_gates": {},
    }
    port.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")


def _is_wanted(port: Path, only: str, model: Any) -> bool:
    """Whether the case is still to be built; if so, its reference is saved beside it."""
    if port.with_suffix(".json").exists() or not fnmatch(f"{port.parent.name}/{port.stem}", only):
        return False
    if not (port.parent / "reference").exists():
        model.save_pretrained(port.parent / "reference")
    return True


def build(folder: Path, only: str) -> None:
    for name, architecture in ARCHITECTURES.items():
        model = load(architecture)
        for title, style, precision in _cases(name):
            port = folder / architecture.name / f"{title}.onnx"
            if _is_wanted(port, only, model):
                lower(decoders.export(model, style, port), precision)
                kind = FAULTS.get(style.fault)
                fault = kind and {"cause": kind.cause, "step": kind.step}
                _write_label(
                    port, precision, [fault | {"modules": [blamed(style.fault)]}] if fault else []
                )
    if not gguf_ports.has_llama_cpp():
        print("llama.cpp is not on PATH, so no GGUF case was built")
        return
    for name, architecture in GGUF_ARCHITECTURES.items():
        model = load(architecture)
        faults = ["", *(gguf_ports.FAULTS if name == "llama" else ["rotary-base"])]
        for kind, fault in itertools.product(("F32", "F16", "Q8_0", "Q4_K_M"), faults):
            port = folder / architecture.name / f"{fault or 'healthy'}-{kind}.gguf"
            if _is_wanted(port, only, model):
                gguf_ports.write(model, port, kind, fault)
                cause, modules = gguf_ports.FAULTS.get(fault, ("", []))
                _write_label(
                    port, "gguf", [{"cause": cause, "modules": [modules]}] if fault else []
                )
