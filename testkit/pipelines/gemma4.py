"""A seeded Gemma 4: pictures and sound, inputs for each layer, and layers that borrow keys."""

import types
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional

from testkit.pipelines import folder, processors, text, vocabulary
from testkit.pipelines.folder import Change, Pipeline, Ports

PATCH, POOL, SOFT_TOKENS, MELS = 4, 3, 70, 32


class Vision(nn.Module):
    """Patches at position -1 are padding, and give no rows."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_tower, self.embed_vision = model.model.vision_tower, model.model.embed_vision

    def forward(self, pixels: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        tower, padding = self.vision_tower, positions[..., 0] < 0
        hidden = tower.patch_embedder(pixels, positions, padding)
        tables = tower.encoder.rotary_emb(hidden, positions)
        bias = torch.where(padding, torch.finfo(torch.float32).min, 0.0)[:, None, None]
        for layer in tower.encoder.layers:
            hidden = layer(
                hidden, attention_mask=bias, position_embeddings=tables, position_ids=positions
            )
        column, row = (positions.clamp(min=0) // POOL).unbind(-1)
        cell = column + (column.amax(1, keepdim=True) + 1) * row
        member = cell[:, None] == torch.arange(pixels.shape[1] // POOL**2)[:, None]
        member = member & ~padding[:, None]
        pooled = (member.float() / POOL**2) @ hidden * tower.pooler.root_hidden_size
        return self.embed_vision(pooled[member.any(-1)])

    def signature(self) -> tuple[Ports, Ports]:
        free = {0: "num_images", 1: "num_patches"}
        positions = torch.cartesian_prod(torch.arange(3), torch.arange(6)).flip(-1)
        inputs = {
            "pixel_values": (torch.rand(2, 18, 3 * PATCH**2), free),
            "pixel_position_ids": (positions.repeat(2, 1, 1), free),
        }
        return inputs, {"image_features": (None, {0: "num_image_tokens"})}


def _block_context(attention: Any, x: torch.Tensor) -> torch.Tensor:
    """The reference unfolds here, which the exporter cannot do along a free axis."""
    chunk, before = attention.chunk_size, attention.max_past_horizon
    starts = torch.arange((x.shape[1] + chunk - 1) // chunk) * chunk
    padded = functional.pad(x, (0, 0, 0, 0, before, attention.context_size - before - 1))
    return padded[:, starts[:, None] + torch.arange(attention.context_size)]


class Speech(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.audio_tower, self.embed_audio = model.model.audio_tower, model.model.embed_audio
        for layer in self.audio_tower.layers:
            attention = layer.self_attn
            attention._extract_block_context = types.MethodType(_block_context, attention)

    def forward(self, features: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tower = self.audio_tower
        hidden, mask = tower.subsample_conv_projection(features, mask)
        places = torch.arange(hidden.shape[1])
        behind = places[:, None] - places
        seen = (behind >= 0) & (behind < tower.config.attention_context_left - 1)
        bias = torch.where(seen & mask[:, None, None], 0.0, torch.finfo(torch.float32).min)
        bias, positions = tower._convert_4d_mask_to_blocked_5d(bias), tower.rel_pos_enc(hidden)
        for layer in tower.layers:
            hidden = layer(hidden, attention_mask=bias, position_embeddings=positions)
        return self.embed_audio(tower.output_proj(hidden))

    def signature(self) -> tuple[Ports, Ports]:
        free = {0: "batch_size", 1: "num_frames"}
        inputs = {
            "input_features": (torch.randn(2, 110, MELS), free),
            "input_features_mask": (torch.ones(2, 110, dtype=torch.bool), free),
        }
        return inputs, {"audio_features": (None, {0: "batch_size", 1: "num_audio_tokens"})}


class Embedding(text.Embedding):
    """Also looks up each layer's own input, where a placeholder counts as padding."""

    def __init__(self, model: Any, placeholders: dict[str, int]) -> None:
        super().__init__(model, placeholders)
        self.embed_tokens_per_layer = model.get_decoder().embed_tokens_per_layer

    def forward(self, ids: torch.Tensor, *features: torch.Tensor) -> Any:
        words = ids
        for token in self.placeholders.values():
            words = torch.where(ids == token, self.embed_tokens.padding_idx, words)
        return super().forward(ids, *features), self.embed_tokens_per_layer(words)

    def signature(self) -> tuple[Ports, Ports]:
        inputs, outputs = super().signature()
        return inputs, outputs | {"per_layer_inputs": (None, text.TOKENS)}


class Decoder(text.Decoder):
    def arguments(self, given: dict[str, torch.Tensor]) -> dict[str, Any]:
        flat, config = given["per_layer_inputs"], self.model.config
        shape = *flat.shape[:2], config.num_hidden_layers, config.hidden_size_per_layer_input
        return super().arguments(given) | {"per_layer_inputs": flat.view(shape)}

    def leading_inputs(self) -> Ports:
        example = torch.randn(2, 3, self.model.embed_tokens_per_layer.embedding_dim)
        return super().leading_inputs() | {"per_layer_inputs": (example, text.TOKENS)}


def _config(tokenizer: Any) -> Any:
    tokens = vocabulary.token_settings(tokenizer)
    encoder = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    named = ("boi", "eoi", "image", "boa", "audio")
    return transformers.Gemma4Config(
        text_config=text.TINY
        | tokens
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "head_dim": 16,
            "global_head_dim": 32,
            "sliding_window": 64,
            "vocab_size_per_layer_input": tokens["vocab_size"],
            "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 30.0,
        },
        vision_config=encoder
        | {
            "intermediate_size": 48,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "patch_size": PATCH,
            "position_embedding_size": SOFT_TOKENS * POOL,
        },
        audio_config=encoder | {"subsampling_conv_channels": [MELS, 8], "output_proj_dims": 48},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in named},
        eoa_token_index=tokenizer.eoa_token_id,
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
    )


def make(root: Path, change: Change | None = None) -> Pipeline:
    pipeline = folder.start(root, image=True, audio=True)
    tokenizer = vocabulary.gemma_tokenizer(
        ("<|turn>", "<turn|>"),
        {"image": "<|image|>", "audio": "<|audio|>"},
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        audio_token="<|audio|>",
    )
    tokenizer.add_tokens(["<|video|>"], special_tokens=True)
    config = _config(tokenizer)
    model = folder.seeded(transformers.Gemma4ForConditionalGeneration, config)
    model.save_pretrained(pipeline.reference)
    patches = {"patch_size": PATCH, "max_soft_tokens": SOFT_TOKENS, "pooling_kernel_size": POOL}
    processors.save(
        pipeline.reference,
        "Gemma4Processor",
        tokenizer=tokenizer,
        image_processor=transformers.Gemma4ImageProcessorPil(**patches),
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(feature_size=MELS),
    )
    if change:
        change(model)

    folder.write_image_steps(pipeline.port, Gemma4ImageTransform=patches)
    folder.write_audio_steps(pipeline.port, Gemma4LogMel={"feature_size": MELS})
    placeholders = {
        "image_features": config.image_token_id,
        "audio_features": config.audio_token_id,
    }
    folder.write_decoder(pipeline.port, Decoder(model), tokenizer)
    folder.add_to_config(
        pipeline.port,
        type="gemma4",
        embedding=folder.section(Embedding(model, placeholders), pipeline.port / "embedding.onnx"),
        vision=folder.section(
            Vision(model), pipeline.port / "vision.onnx", config_filename="processor_config.json"
        ),
        speech=folder.section(
            Speech(model),
            pipeline.port / "speech.onnx",
            {"input_features": "audio_embeds", "input_features_mask": "attention_mask"},
            config_filename="audio_feature_extraction.json",
        ),
    )
    return pipeline
