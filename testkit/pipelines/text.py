"""The embedding and the decoder of a multimodal model, on the reference's own layers."""

from typing import Any

import torch
from torch import nn

from testkit.pipelines.folder import Ports

TOKENS = {0: "batch_size", 1: "sequence_length"}

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}


class Embedding(nn.Module):
    """Looks tokens up, and puts one row of features in the place of each placeholder."""

    def __init__(self, model: Any, placeholders: dict[str, int]) -> None:
        """`placeholders` has the token for each input of features. They come as [rows, width]: with
        no picture, onnxruntime-genai feeds that rank whatever the graph declares."""
        super().__init__()
        self.embed_tokens = model.get_input_embeddings()
        self.placeholders = placeholders

    def forward(self, ids: torch.Tensor, *features: torch.Tensor) -> Any:
        embeds = self.embed_tokens(ids)
        width = self.embed_tokens.embedding_dim
        for token, rows in zip(self.placeholders.values(), features, strict=True):
            here = ids == token
            # Text reads a row of zeros put first, so that there is a row even with no features.
            rows = torch.cat([rows.new_zeros(1, width), rows])
            index = here.flatten().long().cumsum(0).view_as(ids) * here
            embeds = torch.where(here[..., None], rows[index], embeds)
        return embeds

    def signature(self) -> tuple[Ports, Ports]:
        inputs: Ports = {"input_ids": (torch.ones(2, 3, dtype=torch.long), TOKENS)}
        for name in self.placeholders:
            free = {0: f"num_{name.removesuffix('_features')}_tokens"}
            inputs[name] = torch.zeros(2, self.embed_tokens.embedding_dim), free
        return inputs, {"inputs_embeds": (None, TOKENS)}


class _Cache:
    """All that an attention layer asks of its cache."""

    def __init__(self, past: list[torch.Tensor]) -> None:
        self.tensors = past

    def update(self, key: Any, value: Any, layer: int, *_: Any, **__: Any) -> Any:
        for index, rows in enumerate((key, value), 2 * layer):
            self.tensors[index] = torch.cat([self.tensors[index], rows], 2)
        return self.tensors[2 * layer], self.tensors[2 * layer + 1]


class Decoder(nn.Module):
    """Takes `inputs_embeds` and a cache that grows."""

    def __init__(self, model: Any, image_token: int | None = None, position_axes: int = 1) -> None:
        """With `image_token` it also takes `input_ids`, and the tokens of one image see each other
        both ways."""
        super().__init__()
        self.model, self.lm_head = model.get_decoder(), model.lm_head
        self.image_token, self.position_axes = image_token, position_axes

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = dict(zip(self.names, tensors, strict=True))
        cache = _Cache([tensor for name, tensor in given.items() if name.startswith("past")])
        hidden = self.model(cache=cache, use_cache=False, **self.arguments(given))[0]
        logits = self.lm_head(hidden)
        if cap := getattr(self.model.config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits, *cache.tensors

    def arguments(self, given: dict[str, torch.Tensor]) -> dict[str, Any]:
        mask, config = given["attention_mask"], self.model.config
        keys = torch.arange(mask.shape[1])
        earlier = mask.shape[1] - given["inputs_embeds"].shape[1]
        queries = keys[earlier:, None]
        seen = (keys <= queries)[None]
        if self.image_token is not None:
            seen = seen | self.same_image(given["input_ids"], earlier)
        seen = seen[:, None] & (mask[:, None, None] != 0)
        masks = {"full_attention": seen}
        if "sliding_attention" in getattr(config, "layer_types", ()):
            masks["sliding_attention"] = seen & (queries - keys < config.sliding_window)
        lowest = torch.finfo(torch.float32).min
        masks = {kind: torch.where(seen, 0.0, lowest) for kind, seen in masks.items()}
        return {
            "inputs_embeds": given["inputs_embeds"],
            "position_ids": given["position_ids"],
            "attention_mask": masks if hasattr(config, "layer_types") else masks["full_attention"],
        }

    def same_image(self, ids: torch.Tensor, earlier: Any) -> torch.Tensor:
        """[batch, queries, keys]. Tokens of one image have equally many text tokens before them."""
        image = ids == self.image_token
        group = torch.where(image, (~image).long().cumsum(1), -1)
        keys = torch.cat([group.new_full((ids.shape[0], earlier), -1), group], 1)
        return (group[:, :, None] == keys[:, None]) & image[:, :, None]

    def cache_shapes(self) -> list[tuple[int, int]]:
        """Heads and channels, for each layer that has keys of its own."""
        layers = [layer.self_attn for layer in self.model.layers]
        return [
            (layer.k_proj.out_features // layer.head_dim, layer.head_dim)
            for layer in layers
            if hasattr(layer, "k_proj")
        ]

    def leading_inputs(self) -> Ports:
        ids = torch.ones(2, 3, dtype=torch.long)
        positions = ids.cumsum(1), TOKENS
        if self.position_axes > 1:
            free = {axis + 1: name for axis, name in TOKENS.items()}
            positions = ids.cumsum(1).repeat(self.position_axes, 1, 1), free
        return {
            "inputs_embeds": (torch.randn(2, 3, self.model.config.hidden_size), TOKENS),
            **({} if self.image_token is None else {"input_ids": (ids, TOKENS)}),
            "attention_mask": (ids.new_ones(2, 5), {0: "batch_size", 1: "total_sequence_length"}),
            "position_ids": positions,
        }

    def signature(self) -> tuple[Ports, Ports]:
        inputs, outputs = self.leading_inputs(), {"logits": (None, TOKENS)}
        for layer, (heads, channels) in enumerate(self.cache_shapes()):
            for name in (f"{layer}.key", f"{layer}.value"):
                example, batch = torch.randn(2, heads, 2, channels), {0: "batch_size"}
                inputs[f"past_key_values.{name}"] = example, batch | {2: "past_sequence_length"}
                outputs[f"present.{name}"] = None, batch | {2: "total_sequence_length"}
        self.names = list(inputs)
        return inputs, outputs
