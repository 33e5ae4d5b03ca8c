"""Eagle drafts in plain PyTorch, since transformers has no class for their checkpoints.

A draft takes each token's id, and the target's hidden states at the token before it. Its modules
have SGLang's names.
"""

import functools
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from driftline.errors import Error, require, summarize
from driftline.reference import loading
from driftline.reference.loading import Model


def _linear(weights: dict[str, torch.Tensor], name: str) -> nn.Linear:
    outputs, inputs = weights[f"{name}.weight"].shape
    return nn.Linear(inputs, outputs, bias=f"{name}.bias" in weights)


class _Layer(nn.Module):
    """Eagle-3 attends over the embedding and the state side by side."""

    def __init__(self, llama: Any, config: Any, third: bool, normed: bool) -> None:
        super().__init__()
        norm = functools.partial(llama.LlamaRMSNorm, config.hidden_size, config.rms_norm_eps)
        self.input_layernorm = norm() if normed else None
        self.hidden_norm = norm() if third else None
        self.self_attn = llama.LlamaAttention(config, 0)
        for name in ("q_proj", "k_proj", "v_proj") if third else ():
            width = getattr(self.self_attn, name).out_features
            wide = nn.Linear(2 * config.hidden_size, width, bias=config.attention_bias)
            setattr(self.self_attn, name, wide)
        self.post_attention_layernorm = norm()
        self.mlp = llama.LlamaMLP(config)

    def forward(self, embedded: torch.Tensor, state: torch.Tensor, **more: Any) -> torch.Tensor:
        signal = state
        if self.input_layernorm is not None and self.hidden_norm is not None:
            signal = torch.cat([self.input_layernorm(embedded), self.hidden_norm(state)], -1)
        elif self.input_layernorm is not None:
            signal = self.input_layernorm(state)
        state = state + self.self_attn(signal, **more)[0]
        result: torch.Tensor = state + self.mlp(self.post_attention_layernorm(state))
        return result


class Draft(nn.Module):
    def __init__(self, settings: dict[str, Any], weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        transformers = require("transformers", "for an Eagle draft")
        llama = require("transformers.models.llama.modeling_llama", "for an Eagle draft")
        config = transformers.LlamaConfig(**settings)
        config._attn_implementation = "eager"
        self.third = any(name.startswith("midlayer.") for name in weights)
        model: Any = nn.Module()
        model.embed_tokens = nn.Embedding(*weights["embed_tokens.weight"].shape)
        model.fc = _linear(weights, "fc")
        model.rotary_emb = llama.LlamaRotaryEmbedding(config)
        if self.third:
            model.midlayer = _Layer(llama, config, third=True, normed=True)
            model.norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        else:
            count = config.num_hidden_layers
            model.layers = nn.ModuleList(_Layer(llama, config, False, i > 0) for i in range(count))
        self.model = model
        self.lm_head = _linear(weights, "lm_head")

    def forward(self, input_ids: torch.Tensor, hidden_states: torch.Tensor) -> dict[str, Any]:
        model, count = self.model, input_ids.size(1)
        embedded = model.embed_tokens(input_ids)
        state = model.fc(hidden_states if self.third else torch.cat([embedded, hidden_states], -1))
        more = {
            "position_embeddings": model.rotary_emb(state, torch.arange(count)[None]),
            "attention_mask": torch.full((1, 1, count, count), torch.finfo().min).triu(1),
        }
        for layer in [model.midlayer] if self.third else model.layers:
            state = layer(embedded, state, **more)
        return {"logits": self.lm_head(model.norm(state) if self.third else state)}


def load(name: str, target: Any, layer_count: int) -> tuple[nn.Module, list[int]]:
    """Returns the draft, and which of the target's states it reads; -1 is what the head reads."""
    try:
        folder = Path(name)
        if not folder.is_dir():
            hub = require("huggingface_hub", "to fetch the draft")
            patterns = ["config.json", "*.safetensors", "pytorch_model*.bin"]
            folder = Path(hub.snapshot_download(name, allow_patterns=patterns))
        settings = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        weights = _read_weights(folder)
        # A draft borrows what its checkpoint lacks from the target.
        weights.setdefault("embed_tokens.weight", target.get_input_embeddings().weight)
        weights.setdefault("lm_head.weight", target.get_output_embeddings().weight)
        draft = Draft(settings, weights)
        keys = draft.state_dict()
        draft.load_state_dict({key: weights[key.removeprefix("model.")] for key in keys})
    except Error:
        raise
    except Exception as error:
        raise Error(
            "cannot load the draft",
            where=name,
            note=summarize(error),
            help="give an Eagle or Eagle-3 checkpoint of the Llama kind, or file.py:function",
        ) from error
    stated = settings.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
    layers = [layer + 1 for layer in stated] if stated else usual_layers(layer_count)
    return draft.eval(), layers if draft.third else [-1]


def usual_layers(layer_count: int) -> list[int]:
    return [2, layer_count // 2, layer_count - 3]


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    weights: dict[str, torch.Tensor] = {}
    for file in sorted(folder.glob("*.safetensors")):
        weights |= require("safetensors.torch", "to read the draft").load_file(file)
    for file in [] if weights else sorted(folder.glob("pytorch_model*.bin")):
        weights |= torch.load(file, map_location="cpu", weights_only=True)
    return {name.removeprefix("model."): tensor for name, tensor in weights.items()}


def load_draft(target: Model, draft: str) -> tuple[Model, list[int]]:
    """A draft from a function says which states it reads in `target_layers`."""
    count = target.setting("num_hidden_layers", 0)
    if not re.search(r"\.py(:\w*)?$", draft):
        module, layers = load(draft, target.module, count)
        return Model(module), layers
    module = loading.from_file(draft).module.cpu().float().eval()
    return Model(module), list(getattr(module, "target_layers", usual_layers(count)))
