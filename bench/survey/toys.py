"""Shrinks any transformers architecture to a toy, by the names of its settings alone."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import transformers
import transformers.modeling_utils  # slow, so it is imported once, before the forks
from transformers.models.auto import modeling_auto

from bench.survey.port import Reference, Tensors, seed_weights

VOCABULARY = 384
# An architecture gets the first of these heads that it has.
HEADS = (
    "FOR_SEQ_TO_SEQ_CAUSAL_LM FOR_SPEECH_SEQ_2_SEQ FOR_MASKED_LM FOR_CAUSAL_LM "
    "FOR_IMAGE_CLASSIFICATION FOR_OBJECT_DETECTION FOR_SEMANTIC_SEGMENTATION FOR_DEPTH_ESTIMATION "
    "FOR_CTC FOR_AUDIO_CLASSIFICATION FOR_IMAGE_TEXT_TO_TEXT"
)
DEPTH = r"(.*_)?(n|num)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks"
WIDTHS = {
    r"hidden_size|d_model|n_embd|dim|embed_dim|emb_dim|hidden_dim|d_embed|embedding_size"
    r"|word_embed_proj_dim|projection_dim|(en|de)coder_hidden_size|pooler_hidden_size": 64,
    r".*intermediate_size.*|.*ffn_dim|d_ff|dff|n_inner|d_inner|.*ffn_hidden_size|mlp_dim": 128,
    r"(.*_)?attention_heads|n_heads?|num_heads|num_decoder_heads": 4,
    r"(.*_)?key_value_heads|num_kv_heads": 2,
    r"head_dim|d_kv|d_head|v_head_dim|qk_nope_head_dim|kv_channels|linear_(key|value)_head_dim": 16,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"(q|kv)_lora_rank": 32,
    r"linear_num_(key|value)_heads": 4,
}
LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r"(moe_)?(n|num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_position_embeddings|n_positions": 4096,
    r"sliding_window": 8,
    r"(mamba_)?chunk_size|(mamba_)?d_state|(ssm_)?state_size": 16,
    r"num_queries": 12,
}
STAGE_DEPTHS = r"depths|.*_depths|num_block_repeats|stage_num_blocks"
STAGE_WIDTHS = r"hidden_sizes|conv_dim|embed_dims?|tdnn_dim"
DIVISIBLE = (
    r".*(hidden|intermediate|embedding|embed)_(size|dim).*|.*ffn_dim|d_model|d_ff|.*head_dim"
)
SIZES = r".*(size|dim|dimension|channels|width|filters)s?|d_model|d_ff|n_embd"
NOT_SIZES = r"image|patch|vocab|window|chunk|kernel|frame|position|sample|hop|grid|mel"
# Tried in turn, each with the most parameters that it may leave.
STYLES = {
    "fixed": 12e6,  # the sizes of WIDTHS
    "ungrouped": 12e6,  # those, with as many heads for keys as for queries
    "divided": 12e6,  # a quarter of the main widths
    "shallow": 12e6,  # fewer layers, and no other width
    "wide heads": 12e6,  # two heads of the original size, which rotary sections must add up to
    "scaled": 40e6,  # an eighth of every large size, so that sizes that were equal stay so
}


@dataclass(frozen=True)
class Plan:
    # Multiplies the fixed widths.
    width: int = 1
    # Overrules settings of the text model.
    text: dict[str, Any] = field(default_factory=dict)
    # Keeps the first layers with no gaps, for writers that tell a layer's kind from its index.
    whole_pattern: bool = False


def classes() -> dict[str, str]:
    """The name of the class that is surveyed, for each model type."""
    found: dict[str, Any] = {}
    for head in [*(f"MODEL_{head}" for head in HEADS.split()), "MODEL"]:
        found = dict(getattr(modeling_auto, f"{head}_MAPPING_NAMES")) | found
    return {kind: name if isinstance(name, str) else name[0] for kind, name in found.items()}


def build(architecture: str, seed: int) -> Reference:
    return shrink(getattr(transformers, classes()[architecture]), seed, Plan())


def shrink(kind: Any, seed: int, plan: Plan) -> Reference:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures = []
    for style, most in STYLES.items():
        try:
            config = kind.config_class(**_settings(kind.config_class(), style, plan))
            return _with_inputs(_instantiate(kind, config, seed, most), seed)
        except Exception as error:
            failures.append(f"{style}: {type(error).__name__}: {str(error).strip()[:70]}")
    raise ValueError("; ".join(failures))


def _settings(config: Any, style: str, plan: Plan) -> dict[str, Any]:
    """Only what changes, so that the config's own code derives the rest."""
    accepted = inspect.signature(type(config).__init__).parameters
    values = {key: value for key, value in vars(config).items() if key in accepted}
    changed = _fewer_layers(values, plan.whole_pattern)
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            inner = _settings(
                value, style, plan if key == "text_config" else replace(plan, text={})
            )
            named = {"model_type": value.model_type} if value.model_type else {}
            changed[key] = named | inner
            if "backbone" in key:
                changed[key] = value.to_dict() | inner
        elif key not in changed and (smaller := _smaller(key, value, style, plan.width)) != value:
            changed[key] = smaller
    heads = values.get("num_attention_heads")
    grouped = values.get("num_key_value_heads") not in (None, heads) and style != "ungrouped"
    if "num_key_value_heads" in values and not grouped:
        changed["num_key_value_heads"] = changed.get("num_attention_heads", heads)
    if style == "wide heads" and type(heads) is int and "hidden_size" in values:
        size = values.get("head_dim") or values["hidden_size"] // heads
        wide = {"hidden_size": 2 * size, "head_dim": size, "num_attention_heads": 2}
        wide["num_key_value_heads"] = 1 if grouped else 2
        changed |= {key: value for key, value in wide.items() if values.get(key)}
    return changed if "text_config" in values else changed | plan.text


def _smaller(key: str, value: Any, style: str, width: int) -> Any:
    if isinstance(value, list | tuple) and value and all(type(v) is int for v in value):
        if re.fullmatch(STAGE_DEPTHS, key):
            return [min(depth, 2 if index == 0 else 1) for index, depth in enumerate(value)]
        if re.fullmatch(STAGE_WIDTHS, key) and style not in ("shallow", "scaled"):
            return [size // 4 for size in value]
        if key.endswith("token_id"):
            return [min(token, 2) for token in value]
    if type(value) is not int:
        return value
    if re.fullmatch(r".*token_(id|index)|pad_index", key) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 61
    if key == "image_size" and style == "fixed":
        return 64 if value % 14 or value == 224 else 56
    for pattern, limit in LIMITS.items():
        if re.fullmatch(pattern, key):
            return min(value, limit)
    if style == "scaled" and re.fullmatch(SIZES, key) and not re.search(NOT_SIZES, key):
        return value // 8 if value >= 64 and value % 16 == 0 else value
    if style == "divided" and re.fullmatch(DIVISIBLE, key):
        return value // 4
    for pattern, size in WIDTHS.items():
        if style in ("fixed", "ungrouped", "wide heads") and re.fullmatch(pattern, key):
            return min(value, size if key.endswith(("heads", "head")) else size * width)
    return value


def _fewer_layers(values: dict[str, Any], whole_pattern: bool) -> dict[str, Any]:
    """Two layers, or as many as it takes to keep one of each kind."""
    changed: dict[str, Any] = {}
    for key, depth in values.items():
        if not re.fullmatch(DEPTH, key) or type(depth) is not int or depth <= 2:
            continue
        if re.search("shared|dense|feat_extract|conv|nextn", key):
            continue
        lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
        kinds = [repr([v[layer] for v in lists.values()]) for layer in range(depth)]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        kept = list(range(kept[-1] + 1)) if whole_pattern else kept
        changed |= {key: len(kept)} | {k: [v[i] for i in kept] for k, v in lists.items()}
    return changed


def _instantiate(kind: Any, config: Any, seed: int, most: float) -> Any:
    with torch.device("meta"):
        count = sum(p.numel() for p in kind._from_config(copy.deepcopy(config)).parameters())
    if count > most:
        raise ValueError(f"{count} parameters are left")
    torch.manual_seed(seed)
    model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    # The grouped product that is the default has no ONNX form.
    with contextlib.suppress(ValueError):
        model.set_experts_implementation("batched_mm")
    seed_weights(model, seed)
    return model


def _with_inputs(model: Any, seed: int) -> Reference:
    failure: Exception = ValueError("it takes no input that can be made up")
    sizes = _inputs(model, seed, 2, 12), _inputs(model, seed, 3, 17)
    for inputs, resized in zip(*sizes, strict=True):
        reference = Reference(model, inputs, resized)
        try:
            first, second = reference.run(), reference.run()
        except Exception as error:
            failure = error
            continue
        if not first or any(np.isnan(array).any() for array in first.values()):
            raise ValueError("it gives no tensor, or NaN")
        if not all(np.array_equal(first[name], second[name]) for name in first):
            raise ValueError("it draws random numbers")
        return reference
    raise failure


def _setting(config: Any, names: str, default: int) -> int:
    parts = ("vision_config", "audio_config", "encoder_config")
    for holder in (*(getattr(config, part, None) for part in parts), config):
        for name in names.split():
            value = getattr(holder, name, None)
            if value := value[0] if isinstance(value, list | tuple) else value:
                return int(value)
    return default


def _inputs(model: Any, seed: int, rows: int, length: int) -> Iterator[Tensors]:
    """Guesses at what it takes, the fullest first."""
    torch.manual_seed(seed)
    config, accepted = model.config, inspect.signature(model.forward).parameters
    tokens = min(getattr(config.get_text_config(), "vocab_size", None) or 256, 256)
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[0, -3:] = 0
    text = {"input_ids": torch.randint(4, tokens, (rows, length)), "attention_mask": mask}
    text = {k: v for k, v in text.items() if k in accepted and "input_ids" in accepted}
    side, channels = _setting(config, "image_size", 64), _setting(config, "num_channels", 3)
    bins = _setting(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel", 80)
    frames = _setting(config, "num_frames frames_per_clip", 2)
    video = (frames, channels, side, side)
    shapes = {
        "pixel_values": [(channels, side, side), video],
        "pixel_values_videos": [video],
        "input_values": [
            (250 * length,),
            (1, 250 * length),
            (_setting(config, "max_length", 1), bins),
        ],
        "input_features": [
            (4 * length, bins),
            (bins, 4 * length),
            (bins, 2 * _setting(config, "max_source_positions", 1500)),
        ],
        "past_values": [(_setting(config, "context_length", 32), 1)],
    }
    media = [{k: torch.randn(rows, *s)} for k in shapes if k in accepted for s in shapes[k]]
    decoder = {}
    if "decoder_input_ids" in accepted:
        decoder = {"decoder_input_ids": torch.randint(4, tokens, (rows, length - 5))}
    for guess in [*(text | medium for medium in media), text, *(media if text else [])]:
        if guess:
            yield guess | decoder
