"""Toy language models with a tokenizer, for writers that start from a checkpoint."""

import contextlib
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from bench.survey import toys
from bench.survey.port import Port, Reference
from testkit.pipelines import vocabulary

# No other size of a toy equals it: genai's builder takes any layer this wide for the head.
VOCABULARY = 448
PROMPT = "describe what you hear in this sound of the model"


def by_model_type(class_names: list[str]) -> dict[str, str]:
    """Those of the classes that transformers has, and that can generate."""
    found: dict[str, str] = {}
    for name in class_names:
        if name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            with contextlib.suppress(AttributeError, ImportError):
                found.setdefault(getattr(transformers, name).config_class.model_type, name)
    return found


def build(class_name: str, seed: int, width: int) -> Reference:
    tokenizer = transformers.GPT2Tokenizer(**vocabulary.byte_level(), pad_token="<|endoftext|>")
    settings = vocabulary.token_settings(tokenizer) | {"vocab_size": VOCABULARY}
    plan = toys.Plan(width, settings, whole_pattern=True)
    model = toys.shrink(getattr(transformers, class_name), seed, plan).module
    _state_rotary_sections(model)
    ids = torch.tensor([tokenizer(PROMPT)["input_ids"]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return Reference(model, inputs, tokenizer=tokenizer)


def _state_rotary_sections(model: torch.nn.Module) -> None:
    """A default config leaves them out, but real checkpoints state them and writers read them."""
    for module in model.modules():
        if hasattr(module, "mrope_section") and hasattr(module, "inv_freq"):
            third, rest = divmod(len(module.inv_freq), 3)
            module.mrope_section = [third + rest, third, third]
            module.config.rope_parameters["mrope_section"] = module.mrope_section


def save(reference: Reference, folder: Path) -> Path:
    reference.module.save_pretrained(folder)
    reference.tokenizer.save_pretrained(folder)
    return folder


def given(exact: Port, rounded: Port) -> Port:
    """Rounding can hide a defect, so a rounded port is healthy only if the exact one is."""
    if exact.error is None or exact.error <= exact.limit:
        return rounded
    return replace(rounded, error=exact.error, limit=exact.limit, note=f"in fp32: {exact.note}")
