"""Faults to patch into a running SGLang or vLLM, most of them after a public report.

Each changes the engine's own modules, weights or batch in every rank, and is undone when the next
is planted. They are in layer 1, unless the engine shares the module between layers.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional

BOTH = ("sglang", "vllm")
ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"
ROTARY = "model.rotary_emb model.layers.0.self_attn"


@dataclass(frozen=True)
class Fault:
    name: str
    patch: Callable
    modules: tuple[str, ...]  # the report must name one of these, or a part of one
    causes: tuple[str, ...]
    engines: tuple[str, ...]
    model: str  # of models.py
    sweep: bool  # no plain prompt shows it
    after: str  # the report that it follows


FAULTS: dict[str, Fault] = {}


def fault(modules, causes, engines=BOTH, model="llama", sweep=False, after=""):
    def add(patch):
        name = patch.__name__.replace("_", " ")
        places, kinds = tuple(modules.split()), tuple(causes.split())
        FAULTS[name] = Fault(name, patch, places, kinds, engines, model, sweep, after)

    return add


class Rank(contextlib.ExitStack):
    """One rank's model. Closing it undoes the changes."""

    def __init__(self, runner, engine):
        super().__init__()
        self.runner, self.model, self.is_sglang = runner, runner.model, engine == "sglang"
        self.is_draft = getattr(runner, "is_draft_worker", False)
        self.layers = self.model.model.layers
        self.layer = self.layers[0 if self.is_draft else 1]
        self.attention, self.mlp = self.layer.self_attn, self.layer.mlp
        self.index = torch.distributed.get_rank()

    def set(self, holder, name, value):
        self.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)

    def wrap(self, holder, wrapper, name="forward"):
        """`wrapper` takes the method, and then its arguments."""
        method = getattr(holder, name)
        self.set(holder, name, lambda *given, **named: wrapper(method, *given, **named))

    def edit(self, weight, change):
        self.set(weight, "data", change(weight.data.clone()).contiguous())

    def move_positions(self, change):
        def forward(method, positions, *more, **named):
            return method(change(positions), *more, **named)

        self.wrap(self.attention.rotary_emb, forward)

    def turn_by(self, base):
        """A rotary table with that base, and no scaling."""
        table = self.attention.rotary_emb.cos_sin_cache
        rates = base ** -(torch.arange(0, table.size(1), 2) / table.size(1))
        angles = torch.arange(len(table))[:, None] * rates
        self.edit(table, lambda _: torch.cat([angles.cos(), angles.sin()], 1).to(table.dtype))


def plant_before(runner_class, method_name, engine):
    """Before each pass, plants the fault that PLANTED_FAULT_FILE names."""
    method, planted = getattr(runner_class, method_name), {}

    def run(runner, *given, **named):
        name = Path(os.environ["PLANTED_FAULT_FILE"]).read_text()
        if planted.get(runner, ("",))[0] != name:
            planted.pop(runner, ("", contextlib.ExitStack()))[1].close()
            planted[runner] = name, Rank(runner, engine)
            if name:
                FAULTS[name].patch(planted[runner][1])
        return method(runner, *given, **named)

    setattr(runner_class, method_name, run)


def break_compiled_activation():
    """For vLLM, before it compiles: a fault that eager mode does not have."""
    from vllm.model_executor.layers.activation import SiluAndMul

    def forward(_, x):
        gate, up = x.chunk(2, -1)
        return (functional.relu if torch.compiler.is_compiling() else functional.silu)(gate) * up

    SiluAndMul.forward = forward


def _reduced(x):
    x = x.float()
    torch.distributed.all_reduce(x)
    return x


def _with_sdpa(rank, change):
    """Changes the arguments that SGLang's back end gives PyTorch's attention, in one layer."""
    from sglang.srt.layers.attention import torch_native_backend as backend

    def sdpa(q, k, v, **named):
        q, k, v, more = change(q, k, v)
        return functional.scaled_dot_product_attention(q, k, v, **named | more)

    def forward(method, *given, **named):
        with mock.patch.object(backend, "scaled_dot_product_attention", sdpa):
            return method(*given, **named)

    rank.wrap(rank.attention.attn, forward)


def _with_metadata(rank, change):
    """Changes what vLLM's attention kernel is told of the batch, in one layer."""

    def forward(method, layer, q, k, v, cache, metadata, *more, **named):
        with mock.patch.multiple(metadata, **change(metadata)):
            return method(layer, q, k, v, cache, metadata, *more, **named)

    rank.wrap(rank.attention.attn.impl, forward)


# ---- Masks


@fault(ATTENTION, "mask", ("sglang",), after="onnxruntime#29020")
def causal_mask_anchored_at_the_first_key(rank):
    _with_sdpa(rank, lambda q, k, v: (q, k, v, {"is_causal": True}))


@fault(ATTENTION, "mask", after="vllm#40106")
def prefill_is_not_causal(rank):
    if rank.is_sglang:
        _with_sdpa(rank, lambda q, k, v: (q, k, v, {"is_causal": False}))
    else:
        _with_metadata(rank, lambda _: {"causal": False})


@fault(ATTENTION, "mask")
def window_on_a_full_layer(rank):
    if rank.is_sglang:
        rank.set(rank.attention.attn, "sliding_window_size", 4)
    else:
        rank.set(rank.attention.attn.impl, "sliding_window", 5)


@fault(ATTENTION, "softcap", ("vllm",), after="onnxruntime#28379")
def soft_cap_on_a_model_without_one(rank):
    rank.set(rank.attention.attn.impl, "logits_soft_cap", 3.0)


@fault(ATTENTION, "scale")
def scores_scaled_by_the_hidden_size(rank):
    holder = rank.attention.attn if rank.is_sglang else rank.attention.attn.impl
    rank.set(holder, "scaling" if rank.is_sglang else "scale", 128**-0.5)


# ---- Positions


@fault(ROTARY, "rope", after="llama.cpp#8676")
def rotary_scaling_left_out(rank):
    rank.turn_by(10000.0)


@fault(ROTARY, "rope")
def rotary_pairs_interleaved(rank):
    rank.set(rank.attention.rotary_emb, "is_neox_style", False)


@fault(ROTARY, "position", after="optimum#1381")
def decode_positions_one_ahead(rank):
    rank.move_positions(lambda positions: positions + (positions.min() > 0))


@fault(ROTARY, "position", sweep=True, after="vllm#23279")
def positions_restart_after_a_cached_prefix(rank):
    rank.move_positions(lambda p: p - p[0] if len(p) > 3 and p[0] > 100 else p)


# ---- Caches


@fault(ATTENTION, "scale", after="vllm#54623")
def scale_of_cached_values_lost(rank):
    rank.wrap(rank.attention.attn, lambda method, q, k, v, *more: method(q, k, v / 2, *more))


@fault(ATTENTION, "mask stale", ("sglang",))
def decode_length_one_short(rank):
    def shorten(q, k, v):
        return (q, k[:, :, :-1], v[:, :, :-1], {}) if q.size(2) == 1 < k.size(2) else (q, k, v, {})

    _with_sdpa(rank, shorten)


@fault(ATTENTION, "stale", ("sglang",), after="sglang#24743")
def decode_writes_to_the_padding_slot(rank):
    def forward(method, q, k, v, batch):
        slots = batch.out_cache_loc * (not batch.forward_mode.is_decode())
        with mock.patch.object(batch, "out_cache_loc", slots):
            return method(q, k, v, batch)

    rank.wrap(rank.attention.attn, forward)
    cache = rank.runner.attn_backend.kv_layers.read(1)
    cache.key().zero_(), cache.value().zero_()  # as they are in a server that has just started


@fault(ATTENTION, "mask stale", ("sglang",), sweep=True)
def second_chunk_ignores_the_first(rank):
    def hide(q, k, v):
        seen = torch.ones(k.size(2), k.size(2), dtype=torch.bool).tril()
        seen[256:, :256] = False
        return q, k, v, {"attn_mask": seen, "is_causal": False} if q.size(2) > 256 else {}

    _with_sdpa(rank, hide)


# ---- The model's definition and weights


@fault(f"{ATTENTION}.k_proj", "weights layout", ("sglang",), after="llama.cpp#3364")
def keys_permuted_for_interleaved_rotation(rank):
    def permute(weight):
        keys = weight[rank.attention.q_size :][: rank.attention.kv_size]
        keys[:] = keys.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2).clone()
        return weight

    rank.edit(rank.attention.qkv_proj.weight, permute)


@fault("model.layers.0.input_layernorm", "epsilon")
def wrong_epsilon(rank):
    rank.set(rank.layers[0].input_layernorm, "variance_epsilon", 1e-2)


@fault(MLP, "activation")
def gelu_for_silu(rank):
    rank.wrap(rank.mlp.act_fn, lambda _, x: functional.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1])


@fault(ATTENTION, "head-mapping")
def queries_read_the_wrong_heads(rank):
    def forward(method, q, k, v, *more):
        k, v = (x.unflatten(-1, (-1, 32)).flip(-2).flatten(-2) for x in (k, v))
        return method(q, k, v, *more)

    rank.wrap(rank.attention.attn, forward)


@fault(f"{ATTENTION}.q_norm", "layout scale", model="experts", after="vllm#16311")
def query_norm_spans_all_heads(rank):
    norm, width = rank.attention.q_norm, rank.attention.q_size

    def forward(_, x, *__):
        whole = functional.rms_norm(x.reshape(-1, width), [width], eps=norm.variance_epsilon)
        return whole.view(x.shape) * norm.weight

    rank.wrap(norm, forward)


@fault(f"{MLP}.down_proj", "scale", ("sglang",), model="fp8", after="vllm#54623")
def fp8_weight_scale_never_loaded(rank):
    rank.edit(rank.mlp.down_proj.weight_scale, torch.ones_like)


# ---- Shards


@fault(f"{ATTENTION}.o_proj", "shard", after="sglang#32963")
def no_all_reduce(rank):
    if not rank.is_sglang:
        return rank.set(rank.attention.o_proj, "reduce_results", False)
    from sglang.srt.runtime_context import get_parallel

    due = []  # the layer reduces what attention returns
    rank.wrap(rank.attention, lambda method, **named: (due.append(1), method(**named))[1])
    skip = lambda method, x, **named: x if due and due.pop() else method(x, **named)  # noqa: E731
    groups = {get_parallel().tp_group, get_parallel().attn_tp_group}
    for group in groups:
        rank.wrap(group, skip, "all_reduce")
    return None


@fault(f"{MLP}.down_proj", "shard", after="vllm#49366")
def all_reduce_done_twice(rank):
    if rank.is_sglang:  # the layer reduces what this returns
        rank.set(rank.mlp.down_proj, "reduce_results", True)
    else:
        rank.wrap(rank.mlp, lambda method, x: _reduced(method(x)).to(x.dtype))


@fault("model.layers.1.post_attention_layernorm", "shard", after="sglang#38230")
def norm_computed_on_each_shard(rank):
    norm = rank.layer.post_attention_layernorm

    def forward(method, *given, **named):
        residual = method(*given, **named)[1]
        shards = functional.rms_norm(residual.unflatten(-1, (2, -1)), [64], eps=1e-6)
        return shards.flatten(-2) * norm.weight, residual

    rank.wrap(norm, forward)


@fault(MLP, "shard", ("sglang",), after="vllm#3775")
def fused_projection_sharded_as_one_block(rank):
    def reshard(weight):
        whole = torch.zeros(2, *weight.shape)
        whole[rank.index] = weight
        return _reduced(whole).chunk(2, 1)[rank.index].flatten(0, 1).to(weight.dtype)

    rank.edit(rank.mlp.gate_up_proj.weight, reshard)


@fault(f"{MLP}.down_proj", "shard", ("sglang",))
def both_ranks_load_the_first_shard(rank):
    def first(weight):
        return _reduced(weight * (rank.index == 0)).to(weight.dtype)

    rank.edit(rank.mlp.down_proj.weight, first)


# ---- Experts


def _routing(rank):
    return rank.mlp.topk.topk_config if rank.is_sglang else rank.mlp.experts.router


@fault(MLP, "routing", model="experts")
def routing_weights_not_normalised(rank):
    rank.set(_routing(rank), "renormalize", False)


@fault(MLP, "scale", model="experts", after="vllm#24119")
def routed_scale_applied_twice(rank):
    rank.wrap(rank.mlp.experts, lambda method, *given, **named: 2.5 * method(*given, **named))


@fault(MLP, "routing", ("sglang",), model="experts")
def expert_ids_off_by_one(rank):
    def forward(method, *given, **named):
        choice = method(*given, **named)
        return choice._replace(topk_ids=(choice.topk_ids + 1) % 4)

    rank.wrap(rank.mlp.topk, forward)


# ---- Drafts


@fault("model.fc", "layout", ("sglang",), model="eagle", after="vllm#43671")
def draft_fed_the_wrong_layer(rank):
    if not rank.is_draft:
        layers = rank.model.model.layers_to_capture
        rank.set(rank.model.model, "layers_to_capture", [layers[0] - 1, *layers[1:]])


@fault("model.midlayer.self_attn", "stale", ("sglang",), model="eagle", after="vllm#14649")
def draft_cache_keeps_its_guessed_states(rank):
    def forward(method, q, k, v, batch):
        return method(q, k, v, batch, save_kv_cache=not batch.forward_mode.is_draft_extend_v2())

    if rank.is_draft:
        rank.wrap(rank.attention.attn, forward)


@fault("model.rotary_emb model.midlayer.self_attn", "position", ("sglang",), model="eagle")
def draft_positions_one_ahead(rank):
    def forward(method, positions, hidden_states, forward_batch):
        return method(positions + (positions.min() > 0), hidden_states, forward_batch)

    if rank.is_draft:
        rank.wrap(rank.attention, forward)
