"""A seeded Gemma 3: a picture of fixed size, whose tokens attend to each other both ways."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from testkit.pipelines import folder, text, vocabulary
from testkit.pipelines.folder import Change, Pipeline, Ports

SIDE = 64
IMAGE_TOKENS = 256  # onnxruntime-genai's processor knows no other number


class Vision(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_tower = model.model.vision_tower
        self.multi_modal_projector = model.model.multi_modal_projector

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.multi_modal_projector(self.vision_tower(pixel_values=pixels)[0]).flatten(0, 1)

    def signature(self) -> tuple[Ports, Ports]:
        inputs = {"pixel_values": (torch.randn(2, 3, SIDE, SIDE), {0: "num_images"})}
        return inputs, {"image_features": (None, {0: "num_image_tokens"})}


def make(root: Path, change: Change | None = None, causal_images: bool = False) -> Pipeline:
    """`causal_images` plants a fault: the decoder masks a picture's tokens as it does text."""
    pipeline = folder.start(root, image=True)
    tokenizer = vocabulary.gemma_tokenizer(
        ("<start_of_turn>", "<end_of_turn>"),
        {"image": "<start_of_image>"},
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    config = transformers.Gemma3Config(
        text_config=text.TINY
        | vocabulary.token_settings(tokenizer)
        | {
            "head_dim": 16,
            "query_pre_attn_scalar": 16,
            "sliding_window": 512,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": SIDE,
            "patch_size": 2,
            "vision_use_head": False,
        },
        mm_tokens_per_image=IMAGE_TOKENS,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    model = folder.seeded(transformers.Gemma3ForConditionalGeneration, config)
    model.save_pretrained(pipeline.reference)
    size = {"height": SIDE, "width": SIDE}
    pictures = transformers.Gemma3ImageProcessorPil(size=size)
    processor = transformers.Gemma3Processor(pictures, tokenizer, tokenizer.chat_template)
    processor.save_pretrained(pipeline.reference)
    if change:
        change(model)

    folder.write_image_steps(
        pipeline.port,
        Resize=size | {"interpolation": "LINEAR", "keep_aspect_ratio": 0},
        Rescale={"rescale_factor": pictures.rescale_factor},
        Normalize={"mean": pictures.image_mean, "std": pictures.image_std},
        Permute3D={"dims": [2, 0, 1]},
    )
    embedding = text.Embedding(model, {"image_features": config.image_token_id})
    decoder = text.Decoder(model, None if causal_images else config.image_token_id)
    folder.write_decoder(pipeline.port, decoder, tokenizer)
    folder.add_to_config(
        pipeline.port,
        type="gemma3",
        embedding=folder.section(embedding, pipeline.port / "embedding.onnx"),
        vision=folder.section(
            Vision(model), pipeline.port / "vision.onnx", config_filename="processor_config.json"
        ),
    )
    return pipeline
