"""The architectures kept aside. Do not read this file while working on the checker.

Their folders are numbered, so that listing a built corpus gives nothing away.
"""

from testkit.corpus.architecture import (
    BLOCKS,
    DECODER,
    TOKENS,
    Architecture,
    signal,
    text,
    with_decoder,
)

_MODELS = [
    ("GPTNeoXForCausalLM", text("left"), DECODER | {"hidden_size": 128}, ("logits",)),
    (
        "Qwen2MoeForCausalLM",
        text(),
        DECODER
        | {
            "num_hidden_layers": 2,
            "num_key_value_heads": 2,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 48,
            "shared_expert_intermediate_size": 160,
            "norm_topk_prob": True,
        },
        ("logits",),
    ),
    (
        "ModernBertModel",
        text(),
        TOKENS
        | BLOCKS
        | {
            "max_position_embeddings": 64,
            "local_attention": 8,
            "global_attn_every_n_layers": 2,
            "cls_token_id": 1,
            "sep_token_id": 2,
        },
        ("last_hidden_state",),
    ),
    (
        "BartForConditionalGeneration",
        with_decoder(text()),
        TOKENS
        | {f"{stack}_layers": 2 for stack in ("encoder", "decoder")}
        | {f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")}
        | {f"{stack}_ffn_dim": 160 for stack in ("encoder", "decoder")}
        | {"d_model": 64, "max_position_embeddings": 64},
        ("logits", "encoder_last_hidden_state"),
    ),
    (
        "ConvNextForImageClassification",
        signal("pixel_values", 2, 3, 48, 48),
        {"num_stages": 2, "hidden_sizes": [32, 64], "depths": [2, 2], "num_labels": 24},
        ("logits",),
    ),
    (
        "Wav2Vec2ForCTC",
        signal("input_values", 2, 800),
        TOKENS
        | BLOCKS
        | {
            "num_hidden_layers": 2,
            "conv_dim": [32, 32, 32],
            "conv_stride": [5, 3, 2],
            "conv_kernel": [10, 3, 3],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 4,
            "mask_time_prob": 0.0,
        },
        ("logits",),
    ),
]

SEEDED = [
    Architecture(f"held-out-{number}", *model, split="held-out")
    for number, model in enumerate(_MODELS, start=1)
]
