"""PyTorch ports of a saved Llama. Their faults go by position, so they repeat on the same input."""

import os
import resource
import types

import torch
import transformers
from torch import nn
from torch.nn import functional

FAULTY_LAYER = 1


def same(folder, dtype="float32"):
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).eval()


def _on_decode(folder, edit):
    """`edit(model, position, arguments, key)` runs before the faulty layer attends to one token
    more. `arguments[key]` is the cache, whose name changes between releases."""
    model = same(folder)

    def hook(_, positional, arguments):
        for key, given in arguments.items():
            if isinstance(given, transformers.Cache) and given.get_seq_length(FAULTY_LAYER):
                edit(model, given.get_seq_length(FAULTY_LAYER), arguments, key)
        return positional, arguments

    model.model.layers[FAULTY_LAYER].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def lost_value_row(folder, at):
    def edit(_, position, arguments, key):
        cache = arguments[key]

        def update(keys, values, *rest, **named):
            return cache.update(keys, torch.zeros_like(values), *rest, **named)

        if position == at:
            arguments[key] = types.SimpleNamespace(update=update)

    return _on_decode(folder, edit)


def stale_position(folder, at):
    def edit(model, position, arguments, _):
        if position >= at:
            stale = torch.tensor([[at - 1]])
            tables = model.model.rotary_emb(arguments["hidden_states"], stale)
            arguments["position_embeddings"] = tables

    return _on_decode(folder, edit)


def raising(folder, at):
    def edit(_, position, *__):
        if position >= at:
            raise RuntimeError("the page table has no free page")

    return _on_decode(folder, edit)


def aborting(folder):
    def abort(*_):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()

    model = same(folder)
    model.model.layers[FAULTY_LAYER].register_forward_pre_hook(abort)
    return model


def wrong_at_one_length(folder, length):
    model = same(folder)
    model.model.layers[FAULTY_LAYER].mlp.act_fn.register_forward_hook(
        lambda _, given, result: given[0].relu() if result.size(1) == length else result
    )
    return model


class _Attention(nn.Module):
    def __init__(self, source, capacity, last_row):
        super().__init__()
        weight = torch.cat([source.q_proj.weight, source.k_proj.weight, source.v_proj.weight])
        self.wqkv, self.wo = nn.Linear(*weight.t().shape, bias=False), source.o_proj
        self.wqkv.weight = nn.Parameter(weight)
        self.size, self.last_row = source.head_dim, last_row
        self.widths = [source.q_proj.out_features, *[source.k_proj.out_features] * 2]
        shape = (1, source.config.num_key_value_heads, capacity, self.size)
        self.register_buffer("k_cache", torch.zeros(shape))
        self.register_buffer("v_cache", torch.zeros(shape))

    def forward(self, x, angles, seen, input_pos):
        def rotated(heads):
            a, b = heads.chunk(2, -1)
            cos, sin = angles.cos(), angles.sin()
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        parts = self.wqkv(x).split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        rows = input_pos.clamp(max=self.last_row)
        self.k_cache[:, :, rows], self.v_cache[:, :, rows] = rotated(k), v
        y = functional.scaled_dot_product_attention(
            rotated(q), self.k_cache, self.v_cache, seen, enable_gqa=True
        )
        return self.wo(y.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, source, capacity, last_row):
        super().__init__()
        self.attention_norm, self.ffn_norm = source.input_layernorm, source.post_attention_layernorm
        self.attention = _Attention(source.self_attn, capacity, last_row)
        self.feed_forward = source.mlp

    def forward(self, x, *context):
        x = x + self.attention(self.attention_norm(x), *context)
        return x + self.feed_forward(self.ffn_norm(x))


class StaticCache(nn.Module):
    """In gpt-fast's style: one row, a cache in its own buffers, and no mask. From position `at` on,
    the faulty layer writes over the row before that one."""

    def __init__(self, folder, at=None, capacity=32):
        super().__init__()
        source = same(folder)
        body, ends = source.model, {FAULTY_LAYER: at or capacity}
        self.tok_embeddings, self.norm, self.output = body.embed_tokens, body.norm, source.lm_head
        self.layers = nn.ModuleList(
            _Block(layer, capacity, ends.get(index, capacity) - 1)
            for index, layer in enumerate(body.layers)
        )
        self.register_buffer("angles", torch.arange(capacity)[:, None] * body.rotary_emb.inv_freq)
        self.register_buffer("causal", torch.ones(capacity, capacity, dtype=torch.bool).tril())

    def forward(self, input_ids, input_pos):
        x = self.tok_embeddings(input_ids)
        for layer in self.layers:
            x = layer(x, self.angles[input_pos], self.causal[input_pos], input_pos)
        return self.output(self.norm(x))


class Wrapped(nn.Module):
    """Returns `(logits, cache)`. The cache is tuples of keys and values, an object that hides them,
    or missing. With `wrong`, a step from it negates the logits."""

    def __init__(self, folder, form, wrong=False):
        super().__init__()
        self.inner, self.form, self.wrong = same(folder), form, wrong

    def forward(self, input_ids, attention_mask=None, position_ids=None, cache=None):
        past = transformers.DynamicCache()
        for layer, pair in enumerate(getattr(cache, "pairs", cache) or ()):
            past.update(*pair, layer)
        logits = self.inner(input_ids, attention_mask, position_ids, past, use_cache=True).logits
        pairs = tuple((layer.keys, layer.values) for layer in past.layers)
        forms = {"tuples": pairs, "object": types.SimpleNamespace(pairs=pairs), "none": None}
        return -logits if self.wrong and cache else logits, forms[self.form]


def heads_first(folder):
    """Also shows each layer's keys as [rows, heads, tokens, size]."""
    model = same(folder)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.keys = nn.Identity()

        def show(_, __, keys, attention=attention):
            attention.keys(keys.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2))

        attention.k_proj.register_forward_hook(show)
    return model
