"""SmolVLM, seeded or from the hub, in the three files that Optimum's exports of it have.

onnxruntime-genai has no processor for it. Whoever runs these puts the features in place.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from testkit.pipelines import folder, text, vocabulary
from testkit.pipelines.folder import Change, Pipeline, Ports


class Vision(nn.Module):
    """Takes whole tiles, which is all that the processor makes of one prompt's pictures."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_model, self.connector = model.model.vision_model, model.model.connector

    def forward(self, pixels: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tower, patch = self.vision_model, self.vision_model.patch_size
        hidden = tower.embeddings.patch_embedding(pixels.flatten(0, 1)).flatten(2).transpose(1, 2)
        hidden = hidden + tower.embeddings.position_embedding.weight
        seen = mask.flatten(0, 1)[:, ::patch, ::patch].flatten(1)[:, None, None]
        bias = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
        hidden = tower.encoder(inputs_embeds=hidden, attention_mask=bias)[0]
        return self.connector(tower.post_layernorm(hidden))

    def signature(self) -> tuple[Ports, Ports]:
        side, free = self.vision_model.config.image_size, {0: "batch_size", 1: "num_images"}
        inputs = {
            "pixel_values": (torch.randn(1, 1, 3, side, side), free),
            "pixel_attention_mask": (torch.ones(1, 1, side, side, dtype=torch.bool), free),
        }
        return inputs, {"image_features": (None, {0: "num_tiles"})}


def _seeded() -> tuple[Any, Any]:
    tokenizer = transformers.GPT2Tokenizer(**vocabulary.byte_level(), pad_token="<|endoftext|>")
    turns = "<|im_start|>", "<end_of_utterance>"
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", *tiles]
    tokenizer.add_tokens([*turns, *marks], special_tokens=True)
    config = transformers.Idefics3Config(
        text_config=text.TINY | vocabulary.token_settings(tokenizer) | {"model_type": "llama"},
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 4,
        },
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    pictures = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    template = vocabulary.chat_template(*turns, "assistant", {"image": "<image>"})
    processor = transformers.Idefics3Processor(pictures, tokenizer, 16, template)
    return folder.seeded(transformers.Idefics3ForConditionalGeneration, config), processor


def make(root: Path, change: Change | None = None, source: str = "") -> Pipeline:
    """`source` is a hub id such as HuggingFaceTB/SmolVLM-256M-Instruct, or empty for a seed."""
    pipeline = folder.start(root, "onnx", image=True)
    if source:
        model = transformers.Idefics3ForConditionalGeneration.from_pretrained(
            source, dtype=torch.float32, attn_implementation="eager"
        )
        processor = transformers.AutoProcessor.from_pretrained(source)
    else:
        model, processor = _seeded()
    model.save_pretrained(pipeline.reference)
    processor.save_pretrained(pipeline.reference)
    if change:
        change(model)
    model.config.save_pretrained(pipeline.port)
    processor.save_pretrained(pipeline.port)
    folder.export(Vision(model), pipeline.port / "vision_encoder.onnx")
    folder.export(text.Embedding(model, {}), pipeline.port / "embed_tokens.onnx")
    folder.export(text.Decoder(model), pipeline.port / "decoder_model_merged.onnx")
    return pipeline
