"""The architectures that the checker may be developed against."""

from dataclasses import replace

from torch import nn

from testkit.corpus.architecture import (
    BLOCKS,
    DECODER,
    TOKENS,
    Architecture,
    signal,
    text,
    with_decoder,
)

_GROUPED = DECODER | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_POOLED = ("last_hidden_state", "pooler_output")
_BOTH_STACKS = ("logits", "encoder_last_hidden_state")


def _soften_t5_attention(model: nn.Module) -> None:
    """T5 keeps the 1/sqrt(d) of attention inside its query weights."""
    for name, parameter in model.named_parameters():
        if name.endswith(".q.weight"):
            parameter *= 0.25


def _add_massive_activations(model: nn.Module) -> None:
    """Gives the last MLP outputs in the hundreds, whose squares pass the fp16 maximum."""
    model.model.layers[-1].mlp.down_proj.weight *= 300


def _add_huge_activations(model: nn.Module) -> None:
    """Gives the last MLP outputs that pass the fp16 maximum, from weights that do not."""
    *_, widening, narrowing = (w for n, w in model.named_parameters() if "mlp" in n and w.ndim == 2)
    widening *= 100
    narrowing *= 600


SEEDED = [
    Architecture("llama", "LlamaForCausalLM", text(), _GROUPED | {"rope_parameters": _LLAMA3_ROPE}),
    Architecture(
        "gpt2",
        "GPT2LMHeadModel",
        text("left"),
        TOKENS | {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 64},
    ),
    Architecture("qwen3", "Qwen3ForCausalLM", text("left"), _GROUPED),
    Architecture(
        "gemma2",
        "Gemma2ForCausalLM",
        text(),
        _GROUPED
        | {
            "num_hidden_layers": 4,
            "sliding_window": 8,
            "query_pre_attn_scalar": 12,
            "attn_logit_softcapping": 10.0,
            "final_logit_softcapping": 30.0,
        },
    ),
    Architecture("mistral", "MistralForCausalLM", text(), _GROUPED | {"sliding_window": 8}),
    Architecture("phi", "PhiForCausalLM", text(), DECODER | {"num_hidden_layers": 2}),
    Architecture(
        "mixtral",
        "MixtralForCausalLM",
        text(),
        _GROUPED | {"num_hidden_layers": 2, "num_local_experts": 4, "intermediate_size": 96},
    ),
    Architecture(
        "bert", "BertModel", text(), TOKENS | BLOCKS | {"max_position_embeddings": 64}, _POOLED
    ),
    Architecture(
        "t5",
        "T5ForConditionalGeneration",
        with_decoder(text()),
        TOKENS | {"d_model": 64, "d_kv": 16, "d_ff": 160, "num_layers": 2, "num_heads": 4},
        _BOTH_STACKS,
        adjust=_soften_t5_attention,
    ),
    Architecture(
        "vit",
        "ViTForImageClassification",
        signal("pixel_values", 2, 3, 32, 32),
        BLOCKS | {"image_size": 32, "patch_size": 8, "num_labels": 24},
    ),
    Architecture(
        "resnet",
        "ResNetForImageClassification",
        signal("pixel_values", 2, 3, 48, 48),
        {
            "embedding_size": 16,
            "hidden_sizes": [32, 64],
            "depths": [2, 2],
            "layer_type": "basic",
            "num_labels": 24,
        },
    ),
    Architecture(
        "whisper",
        "WhisperForConditionalGeneration",
        with_decoder(signal("input_features", 2, 16, 40)),
        TOKENS
        | {f"{stack}_layers": 2 for stack in ("encoder", "decoder")}
        | {f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")}
        | {f"{stack}_ffn_dim": 160 for stack in ("encoder", "decoder")}
        | {
            "d_model": 64,
            "num_mel_bins": 16,
            "max_source_positions": 20,
            "max_target_positions": 32,
            "decoder_start_token_id": 1,
            "begin_suppress_tokens": None,
        },
        _BOTH_STACKS,
    ),
]

# Models from above, with activations that strain fp16.
_BY_NAME = {architecture.name: architecture for architecture in SEEDED}
LARGE_VALUED = [
    replace(_BY_NAME["llama"], name="llama-massive", adjust=_add_massive_activations),
    replace(_BY_NAME["llama"], name="llama-huge", adjust=_add_huge_activations),
    replace(_BY_NAME["gpt2"], name="gpt2-huge", inputs=text(), adjust=_add_huge_activations),
    replace(_BY_NAME["vit"], name="vit-huge", adjust=_add_huge_activations),
]

HUB = [
    Architecture(
        "hub-minilm",
        "BertModel",
        text(vocabulary=range(2000, 8000)),
        outputs=_POOLED,
        hub_id="sentence-transformers/all-MiniLM-L6-v2",
    ),
    Architecture(
        "hub-distilgpt2",
        "GPT2LMHeadModel",
        text(vocabulary=range(256, 5000)),
        hub_id="distilbert/distilgpt2",
    ),
    # The port holds the encoder alone. The decoder's tokens are there to let the reference run.
    Architecture(
        "hub-whisper-encoder",
        "WhisperForConditionalGeneration",
        with_decoder(signal("input_features", 1, 80, 3000), length=2),
        outputs=("encoder_last_hidden_state",),
        hub_id="openai/whisper-tiny",
        part="model.encoder",
    ),
]
