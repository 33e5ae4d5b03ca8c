"""A seeded Qwen2.5-VL: pictures of any size, windows in the encoder, positions on three axes."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

from testkit.pipelines import builder, folder, processors, text, vocabulary
from testkit.pipelines.folder import Change, Pipeline, Ports

PATCH, MERGE, WINDOW = 14, 2, 56
AREAS = {"min_pixels": 56 * 56, "max_pixels": 224 * 224}


class Vision(nn.Module):
    """One picture a call. Patches stay in their order, and a mask makes the windows."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.visual = model.model.visual

    def forward(self, pixels: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        index, across = torch.arange(pixels.shape[0]), grid[0, 2] // MERGE
        group, within = index // MERGE**2, index % MERGE**2
        row = group // across * MERGE + within // MERGE
        column = group % across * MERGE + within % MERGE
        window = row // (WINDOW // PATCH) * across + column // (WINDOW // PATCH)
        apart = torch.where(window[:, None] == window, 0.0, torch.finfo(torch.float32).min)
        hidden = self.visual.patch_embed(pixels)
        tables = self.visual.rotary_emb(hidden, torch.stack([row, column], -1))
        for number, block in enumerate(self.visual.blocks):
            bias = None if number in self.visual.fullatt_block_indexes else apart
            hidden = hidden + self.attend(block.attn, block.norm1(hidden), tables, bias)
            hidden = hidden + block.mlp(block.norm2(hidden))
        return self.visual.merger(hidden)

    def attend(self, attention: Any, x: torch.Tensor, tables: Any, bias: Any) -> torch.Tensor:
        shape = -1, 3, attention.num_heads, attention.head_dim
        query, key, value = attention.qkv(x).view(shape).unbind(1)
        query, key = apply_rotary_pos_emb_vision(query, key, *tables)
        scores = query.transpose(0, 1) @ key.permute(1, 2, 0) * attention.scaling
        weights = (scores if bias is None else scores + bias).softmax(-1)
        return attention.proj((weights @ value.transpose(0, 1)).transpose(0, 1).flatten(1))

    def signature(self) -> tuple[Ports, Ports]:
        inputs = {
            "pixel_values": (torch.randn(24, 3 * 2 * PATCH**2), {0: "num_patches"}),
            "image_grid_thw": (torch.tensor([[1, 4, 6]]), {}),
        }
        return inputs, {"image_features": (None, {0: "num_image_tokens"})}


def _tokenizer() -> Any:
    tokenizer = transformers.Qwen2Tokenizer(**vocabulary.byte_level())
    turns = "<|im_start|>", "<|im_end|>"
    picture = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
    tokenizer.add_tokens([*turns, *picture, "<|video_pad|>"], special_tokens=True)
    marks = {"image": "".join(picture)}
    tokenizer.chat_template = vocabulary.chat_template(*turns, "assistant", marks)
    return tokenizer


def make(root: Path, change: Change | None = None, built: str = "") -> Pipeline:
    """With a precision in `built`, onnxruntime-genai's builder writes the decoder."""
    pipeline, tokenizer = folder.start(root, image=True), _tokenizer()
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    ids = {f"{k}_token_id": tokenizer.convert_tokens_to_ids(f"<|{v}|>") for k, v in names.items()}
    rotary = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    layout = {"patch_size": PATCH, "spatial_merge_size": MERGE, "window_size": WINDOW}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text.TINY | vocabulary.token_settings(tokenizer) | {"rope_parameters": rotary},
        vision_config=layout
        | {
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_heads": 2,
            "out_hidden_size": text.TINY["hidden_size"],
            "fullatt_block_indexes": [1],
        },
        vision_end_token_id=tokenizer.convert_tokens_to_ids("<|vision_end|>"),
        **ids,
    )
    model = folder.seeded(transformers.Qwen2_5_VLForConditionalGeneration, config)
    model.save_pretrained(pipeline.reference)
    pictures = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": AREAS["min_pixels"], "longest_edge": AREAS["max_pixels"]}
    )
    processors.save(
        pipeline.reference, "Qwen2_5_VLProcessor", tokenizer=tokenizer, image_processor=pictures
    )
    if change:
        change(model)

    patches = {"patch_size": PATCH, "merge_size": MERGE}
    folder.write_image_steps(
        pipeline.port,
        Resize={"width": 224, "height": 224, "smart_resize": 1} | AREAS | patches,
        Rescale={"rescale_factor": pictures.rescale_factor},
        Normalize={"mean": pictures.image_mean, "std": pictures.image_std},
        PatchImage=patches | {"temporal_patch_size": 2},
    )
    embedding = text.Embedding(model, {"image_features": config.image_token_id})
    if built:
        builder.build(model, tokenizer, pipeline.port, built, "exclude_embeds=true")
    else:
        folder.write_decoder(pipeline.port, text.Decoder(model, position_axes=3), tokenizer)
    folder.add_to_config(
        pipeline.port,
        type="qwen2_5_vl",
        embedding=folder.section(embedding, pipeline.port / "embedding.onnx"),
        vision=folder.section(
            Vision(model),
            pipeline.port / "vision.onnx",
            config_filename="processor_config.json",
            **layout,
        ),
        **ids,
    )
    return pipeline
