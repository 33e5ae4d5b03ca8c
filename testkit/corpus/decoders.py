"""Ports with a cache, as an engine's author would write them: each convention and each fault."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Style:
    """How a port is written. `fault` is planted in `layers`, or in all if that is empty."""

    fault: str = ""
    layers: tuple[int, ...] = ()
    named: bool = True  # otherwise the cache's ports have names that say nothing
    tokens_first: bool = False  # [batch, tokens, heads, channels]
    stacked: bool = False  # keys and values in one tensor
    interleaved: bool = False  # the channels of keys in llama.cpp's order
    cropped: bool = False  # rows behind the window are dropped
    only_new: bool = False  # the caller appends what comes out
    unrotated: bool = False  # keys are rotated each time that they are read
    buffer: int = 0  # a fixed number of rows, written in place
    last_logits: bool = False
    positions: bool = True  # whether it takes them, or counts from the cache's length


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


class AttentionPort(nn.Module):
    """A Llama, Mistral or Qwen, on the reference's own layers."""

    def __init__(self, model: Any, style: Style) -> None:
        super().__init__()
        self.model, self.lm_head, self.style = model.model, model.lm_head, style
        self.window = getattr(model.config, "sliding_window", None)
        self.size = self.model.layers[0].self_attn.head_dim
        self.heads = model.config.num_key_value_heads

    def has(self, fault: str, layer: int) -> bool:
        return self.style.fault == fault and layer in (self.style.layers or (layer,))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, *rest: torch.Tensor) -> Any:
        style, count = self.style, ids.shape[1]
        if style.buffer:
            places, *rest = rest
        else:
            places = torch.arange(mask.shape[1] - count, mask.shape[1])
        positions, *past = rest if style.positions else (places[None], *rest)
        if style.fault == "positions-do-not-advance":
            positions = positions - positions[:, :1]
        hidden, presents = self.model.embed_tokens(ids), []
        tables = self.model.rotary_emb(hidden, positions)
        for index, layer in enumerate(self.model.layers):
            held = past[index].unbind(0) if style.stacked else past[2 * index : 2 * index + 2]
            held = [self.convert(t, t is held[0], inward=True) for t in held]
            mixed, kept = self.attend(
                index, layer.input_layernorm(hidden), tables, mask, places, held
            )
            kept = [self.convert(t, t is kept[0], inward=False) for t in kept]
            presents += [torch.stack(kept)] if style.stacked else kept
            hidden = hidden + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        hidden = self.model.norm(hidden)
        return self.lm_head(hidden[:, -1:] if style.last_logits else hidden), *presents

    def convert(self, tensor: torch.Tensor, keys: bool, inward: bool) -> torch.Tensor:
        if keys and self.style.interleaved:
            order = torch.arange(self.size).view(2, -1).t().flatten()
            tensor = tensor[..., order.argsort() if inward else order]
        return tensor.transpose(1, 2) if self.style.tokens_first else tensor

    def attend(self, index: int, x: Any, tables: Any, mask: Any, places: Any, held: Any) -> Any:
        style, attention = self.style, self.model.layers[index].self_attn
        query, key, value = (
            getattr(attention, f"{name}_norm", lambda t: t)(
                getattr(attention, f"{name}_proj")(x).view(x.shape[0], x.shape[1], -1, self.size)
            ).transpose(1, 2)
            for name in "qkv"
        )
        query, turned = _rotated(query, *tables), _rotated(key, *tables)
        new = [key if style.unrotated else turned, value]
        whole = [self.write(index, old, rows, places) for old, rows in zip(held, new, strict=True)]
        keys, values = whole
        if style.unrotated:
            every = (mask.cumsum(-1) - 1).clamp(min=0)
            keys = _rotated(keys, *self.model.rotary_emb(x, every))
        if self.has("keys-cached-before-rotation", index):
            whole[0] = torch.cat([held[0], key], 2)
        if self.has("earlier-row-overwritten", index):
            late = (torch.arange(values.shape[2]) == 1) & (places[0] > 0)
            whole[1] = torch.where(late[:, None], value[:, :, -1:], values)
        keys, values = (
            t.repeat_interleave(query.shape[1] // self.heads, 1) for t in (keys, values)
        )
        scores = query @ keys.transpose(2, 3) * attention.scaling
        scores = scores + self.bias(index, mask, places, keys.shape[2])
        if style.cropped:
            whole = [t[:, :, 1 - self.window :] for t in whole]
        return scores.softmax(-1) @ values, new if style.only_new else whole

    def write(self, index: int, old: Any, rows: Any, places: Any) -> torch.Tensor:
        if self.style.buffer:
            written = old.index_copy(2, places, rows)
            stray = self.has("unused-row-written", index)
            return written.index_copy(2, places[-1:] + 2, rows[:, :, -1:]) if stray else written
        whole = torch.cat([old, rows], 2)
        if self.has("stale-row", index):
            rows = torch.arange(whole.shape[2])
            return whole[:, :, rows - ((rows >= places[0]) & (places[0] > 0)).long()]
        return whole

    def bias(self, index: int, mask: Any, places: Any, length: Any) -> torch.Tensor:
        keys = torch.arange(mask.shape[1] - length, mask.shape[1])
        queries = (places - places[0] if self.has("mask-at-wrong-corner", index) else places)[
            :, None
        ]
        seen = keys <= queries
        if self.window:
            seen = seen & (queries - keys < self.window + self.has("window-one-too-wide", index))
        seen = seen & (mask[:, None, None, keys] != 0)
        return torch.where(seen, 0.0, torch.finfo(torch.float32).min)

    def signature(self) -> tuple[dict[str, torch.Tensor], dict[str, dict[int, str]]]:
        """Example inputs, and their free axes. The caches are named for what they hold."""
        style, free = self.style, {0: "batch", 1: "tokens"}
        ids = torch.ones(2, 3, dtype=torch.long)
        inputs = {"input_ids": ids, "attention_mask": ids.new_ones(2, style.buffer or 5)}
        axes = {
            "input_ids": free,
            "attention_mask": {0: "batch"} | ({} if style.buffer else {1: "all"}),
        }
        if style.buffer:
            inputs["cache_position"], axes["cache_position"] = torch.arange(3), {0: "tokens"}
        if style.positions:
            inputs["position_ids"], axes["position_ids"] = ids.cumsum(1), free
        rows = 1 if style.tokens_first else 2
        shape = [2, self.heads, self.size]
        shape.insert(rows, style.buffer or 2)
        for layer in range(len(self.model.layers)):
            for kind in [""] if style.stacked else [".key", ".value"]:
                name = f"past_key_values.{layer}{kind}"
                inputs[name] = torch.randn([2] * style.stacked + shape)
                axes[name] = {int(style.stacked): "batch"} | (
                    {} if style.buffer else {rows + style.stacked: "past"}
                )
        return inputs, axes


class MambaPort(nn.Module):
    """One token a pass, with a convolution state and a recurrent state for each layer."""

    def __init__(self, model: Any, style: Style) -> None:
        super().__init__()
        self.backbone, self.lm_head, self.style = model.backbone, model.lm_head, style

    has = AttentionPort.has

    def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> Any:
        hidden, presents = self.backbone.embeddings(ids), []
        for index, layer in enumerate(self.backbone.layers):
            mixer, (window, state) = layer.mixer, past[2 * index : 2 * index + 2]
            x, gate = mixer.in_proj(layer.norm(hidden))[:, 0].chunk(2, -1)
            window = torch.cat(
                [window * float(not self.has("convolution-state-lost", index)), x[..., None]], -1
            )
            x = functional.silu((window * mixer.conv1d.weight[:, 0]).sum(-1) + mixer.conv1d.bias)
            sizes = [mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size]
            step, into, out_of = mixer.x_proj(x).split(sizes, -1)
            step = functional.softplus(mixer.dt_proj(step))[..., None]
            added = step * into[:, None] * x[..., None]
            lost = self.has("state-not-carried", index)
            state = added if lost else (-mixer.A_log.exp() * step).exp() * state + added
            y = (state * out_of[:, None]).sum(-1) + x * mixer.D
            hidden = hidden + mixer.out_proj(y * functional.silu(gate))[:, None]
            presents += [window[..., 1:], state]
        return self.lm_head(self.backbone.norm_f(hidden)), *presents

    def signature(self) -> tuple[dict[str, torch.Tensor], dict[str, dict[int, str]]]:
        inputs = {"input_ids": torch.ones(2, 1, dtype=torch.long)}
        for index, layer in enumerate(self.backbone.layers):
            width, _, kernel = layer.mixer.conv1d.weight.shape
            inputs[f"past.{index}.conv"] = torch.randn(2, width, kernel - 1)
            inputs[f"past.{index}.ssm"] = torch.randn(2, width, layer.mixer.ssm_state_size)
        return inputs, {name: {0: "batch"} for name in inputs}


def export(model: Any, style: Style, path: Path) -> Path:
    port = (MambaPort if hasattr(model, "backbone") else AttentionPort)(model, style).eval()
    inputs, axes = port.signature()
    caches = [name for name in inputs if name.startswith("past")]
    outputs = ["present" + name[name.index(".") :] for name in caches]
    names = {name: name for name in inputs}
    if not style.named:
        names |= {name: f"a{7 * index}" for index, name in enumerate(caches)}
        outputs = [f"b{100 - index}" for index in range(len(caches))]
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            port,
            tuple(inputs.values()),
            str(path),
            input_names=list(names.values()),
            output_names=["logits", *outputs],
            dynamic_axes={names[name]: free for name, free in axes.items()},
            dynamo=False,
        )
    return path
