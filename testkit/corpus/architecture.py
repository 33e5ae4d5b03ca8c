"""What the corpus needs to know about one reference model, and its seeded weights and inputs."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

Arrays = dict[str, np.ndarray]
InputMaker = Callable[[np.random.Generator], Arrays]

VOCABULARY = 160
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The width of the MLP differs from every other width, which is how `Survey` finds it.
BLOCKS = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
DECODER = TOKENS | BLOCKS | {"max_position_embeddings": 64, "tie_word_embeddings": False}


@dataclass(frozen=True)
class Architecture:
    name: str
    model_class: str
    inputs: InputMaker
    config: dict[str, Any] = field(default_factory=dict)
    outputs: tuple[str, ...] = ("logits",)
    split: str = "development"
    hub_id: str | None = None
    # The module that the outputs come from, if the port leaves the rest of the model out.
    part: str = ""
    # Changes the seeded weights, for a reference that needs a particular property.
    adjust: Callable[[nn.Module], None] | None = None


def seeded(*names: str) -> np.random.Generator:
    """A generator that depends on the names alone, so cases can be built in any order."""
    return np.random.default_rng([zlib.crc32(name.encode()) for name in names])


def load(architecture: Architecture) -> nn.Module:
    """The reference in fp32 and eval mode, with eager attention."""
    model_class = getattr(transformers, architecture.model_class)
    if architecture.hub_id:
        model = model_class.from_pretrained(
            architecture.hub_id, dtype=torch.float32, attn_implementation="eager"
        )
    else:
        torch.manual_seed(zlib.crc32(architecture.name.encode()))
        config = model_class.config_class(**architecture.config, attn_implementation="eager")
        model = model_class(config)
        _reinitialise(model)
        if architecture.adjust:
            architecture.adjust(model.requires_grad_(False))
    return model.eval().requires_grad_(False)


@torch.no_grad()
def _reinitialise(model: nn.Module) -> None:
    """Replaces the stock initialisation, whose zero biases and flat attention hide faults."""
    for module in model.modules():
        kind = type(module).__name__
        for name, parameter in module.named_parameters(recurse=False):
            if "bias" in name:
                parameter.normal_(0, 0.1)
            elif "Norm" in kind or parameter.ndim == 1:
                # Some norms store the gain, others its distance from one.
                centre = 0.0 if "Norm" in kind and not parameter.any() else 1.0
                parameter.uniform_(centre - 0.4, centre + 0.4)
            elif isinstance(module, Conv1D):
                parameter.normal_(0, parameter.shape[0] ** -0.5)
            elif isinstance(module, nn.Conv1d | nn.Conv2d):
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif isinstance(module, nn.Embedding) or "Embedding" in kind:
                parameter.normal_(0, 0.3)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.4, 1.2)


def text(pad: str = "right", vocabulary: range = range(3, VOCABULARY)) -> InputMaker:
    """Three rows of 17, 9 and 24 tokens, padded on the given side."""

    def make(rng: np.random.Generator) -> Arrays:
        mask = (np.arange(24) < np.array([[17], [9], [24]])).astype(np.int64)
        if pad == "left":
            mask = mask[:, ::-1].copy()
        ids = rng.integers(vocabulary.start, vocabulary.stop, mask.shape)
        return {"input_ids": ids * mask, "attention_mask": mask}

    return make


def signal(name: str, *shape: int) -> InputMaker:
    """Pixels, samples or spectrogram bins: a slow wave under noise, of about unit variance."""

    def make(rng: np.random.Generator) -> Arrays:
        phase = rng.uniform(0, 2 * np.pi, (*shape[:-1], 1))
        wave = np.sin(np.linspace(0, 9, shape[-1]) + phase)
        return {name: (wave + rng.normal(0, 0.7, shape)).astype(np.float32)}

    return make


def with_decoder(source: InputMaker, length: int = 10) -> InputMaker:
    """Adds unpadded decoder tokens to an encoder's inputs."""

    def make(rng: np.random.Generator) -> Arrays:
        inputs = source(rng)
        batch = len(next(iter(inputs.values())))
        return inputs | {"decoder_input_ids": rng.integers(3, VOCABULARY, (batch, length))}

    return make
