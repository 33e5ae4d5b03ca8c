"""The parts of diffusers' pipelines, as toys. Their settings have no common names to shrink by."""

from typing import Any

import diffusers
import torch

from bench.survey import onnx_ports
from bench.survey.port import Reference, Writer, seed_weights

_BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
_CODER = _BLOCKS | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_HEADS = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 16}
_LATENTS = {"hidden_states": (2, 4, 8, 8), "timestep": (2,), "encoder_hidden_states": (2, 7, 24)}
# The settings of each class, and the shapes of its inputs.
PARTS: dict[str, tuple[dict[str, Any], dict[str, tuple[int, ...]]]] = {
    "UNet2DModel": (
        _BLOCKS
        | {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        {"sample": (2, 3, 16, 16), "timestep": (2,)},
    ),
    "UNet2DConditionModel": (
        _BLOCKS
        | {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": 24,
        },
        {"sample": (2, 4, 16, 16), "timestep": (2,), "encoder_hidden_states": (2, 7, 24)},
    ),
    "AutoencoderKL": (_CODER, {"sample": (2, 3, 16, 16)}),
    "AutoencoderTiny": (
        {"num_encoder_blocks": (1, 1, 1, 1), "num_decoder_blocks": (1, 1, 1, 1)},
        {"sample": (2, 3, 32, 32)},
    ),
    "VQModel": (_CODER, {"sample": (2, 3, 16, 16)}),
    "PixArtTransformer2DModel": (
        _HEADS
        | {"sample_size": 8, "cross_attention_dim": 64, "caption_channels": 24, "out_channels": 8},
        _LATENTS,
    ),
    "SD3Transformer2DModel": (
        _HEADS
        | {"sample_size": 8, "in_channels": 4, "out_channels": 4, "pos_embed_max_size": 8}
        | {"joint_attention_dim": 24, "caption_projection_dim": 64, "pooled_projection_dim": 20},
        _LATENTS | {"pooled_projections": (2, 20)},
    ),
    "FluxTransformer2DModel": (
        _HEADS
        | {"num_single_layers": 1, "in_channels": 8, "axes_dims_rope": (4, 4, 8)}
        | {"joint_attention_dim": 24, "pooled_projection_dim": 20},
        _LATENTS
        | {"hidden_states": (2, 16, 8), "pooled_projections": (2, 20)}
        | {"img_ids": (16, 3), "txt_ids": (7, 3)},
    ),
    "WanTransformer3DModel": (
        _HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 24, "ffn_dim": 128},
        _LATENTS | {"hidden_states": (2, 4, 2, 8, 8)},
    ),
    "CogVideoXTransformer3DModel": (
        _HEADS
        | {"in_channels": 4, "out_channels": 4, "text_embed_dim": 24, "time_embed_dim": 32}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5, "max_text_seq_length": 7},
        _LATENTS | {"hidden_states": (2, 2, 4, 8, 8)},
    ),
}


def build(architecture: str, seed: int) -> Reference:
    settings, shapes = PARTS[architecture]
    torch.manual_seed(seed)
    model = getattr(diffusers, architecture)(**settings).eval()
    seed_weights(model, seed)
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    if "timestep" in inputs:
        inputs["timestep"] = torch.rand(shapes["timestep"])
    return Reference(model, inputs)


WRITERS = {"diffusers": Writer(lambda: list(PARTS), onnx_ports.EXPORTERS, build, onnx_ports.write)}
