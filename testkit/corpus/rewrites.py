"""Changes to the PyTorch model that leave its function alone. A checker must pass them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from testkit.corpus.attention import Call, intercept
from testkit.corpus.module_faults import routers
from testkit.corpus.position_faults import rotaries
from testkit.corpus.survey import Survey, matrix, parent
from testkit.corpus.workbench import Workbench, rotate_interleaved


@dataclass(frozen=True)
class Rewrite:
    fits: Callable[[Survey], object]
    apply: Callable[[Workbench, Generator], None]


def _is_llama_like(survey: Survey) -> bool:
    """Two plain RMS norms a layer, each read only by the linear layers that `_readers` lists."""
    return survey.model.config.model_type in ("llama", "mistral", "qwen3")


def _projections(survey: Survey) -> list[tuple[str, str, str]]:
    """Each attention module with its query and key layers, if no norm comes after them."""
    return [
        (path, f"{path}.{query}", f"{path}.{key}")
        for path in survey.attention
        for query, key in (("q_proj", "k_proj"), ("query", "key"), ("q", "k"))
        if f"{path}.{query}" in survey.modules and f"{path}.q_norm" not in survey.modules
    ]


def _readers(model: nn.Module) -> list[tuple[nn.Module, list[nn.Module]]]:
    """Each norm of the residual stream, with the linear layers that read it."""
    readers = []
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        readers.append((layer.input_layernorm, qkv))
        readers.append((layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]))
    return [*readers, (model.model.norm, [model.lm_head])]


def _permute_outputs(linear: nn.Module, order: np.ndarray) -> None:
    matrix(linear).copy_(matrix(linear)[order])
    if linear.bias is not None:
        linear.bias.copy_(linear.bias[order])


def _fold_norm_gains(bench: Workbench, _: Generator) -> None:
    for norm, linears in _readers(bench.model):
        for linear in linears:
            linear.weight *= norm.weight
        norm.weight.fill_(1)


def _rotate_residual(bench: Workbench, rng: Generator) -> None:
    _fold_norm_gains(bench, rng)
    decoder = bench.model.model
    width = decoder.config.hidden_size
    rotation = torch.from_numpy(np.linalg.qr(rng.normal(size=(width, width)))[0]).float()
    readers = [linear for _, linears in _readers(bench.model) for linear in linears]
    for module in (decoder.embed_tokens, *readers):
        module.weight.copy_(module.weight @ rotation)
    for layer in decoder.layers:
        for writer in (layer.self_attn.o_proj, layer.mlp.down_proj):
            writer.weight.copy_(rotation.T @ writer.weight)


def _rescale_channels(bench: Workbench, rng: Generator) -> None:
    """Moves a factor for each channel from activations into weights, as AWQ does."""

    def factors(count: int) -> Tensor:
        return torch.from_numpy(rng.lognormal(0, 0.25, count)).float()

    for norm, linears in _readers(bench.model)[:-1]:
        scale = factors(len(norm.weight))
        norm.weight /= scale
        for linear in linears:
            linear.weight *= scale
    for layer in bench.model.model.layers:
        scale = factors(len(layer.mlp.up_proj.weight))
        layer.mlp.up_proj.weight /= scale[:, None]
        layer.mlp.down_proj.weight *= scale


def _permute_mlp(bench: Workbench, rng: Generator) -> None:
    for widening, narrowing in bench.survey.mlps():
        weight = matrix(bench.module(narrowing))
        order = rng.permutation(weight.shape[1])
        weight.copy_(weight[:, order])
        for path in widening:
            _permute_outputs(bench.module(path), order)


def _permute_queries_and_keys(bench: Workbench, rng: Generator) -> None:
    """Any order within a head; under a rotation, the order that makes it interleaved."""
    for path, query, key in _projections(bench.survey):
        size = len(matrix(bench.module(query))) // bench.survey.attention[path].heads
        order = rng.permutation(size)
        if rotaries(bench.survey):
            width = getattr(bench.module(path), "rotary_ndims", size)
            order = np.r_[np.arange(width).reshape(2, -1).T.ravel(), width:size]
            bench.replace_rotation(path, rotate_interleaved)
        for linear in (bench.module(query), bench.module(key)):
            heads = np.arange(len(matrix(linear))).reshape(-1, size)
            _permute_outputs(linear, heads[:, order].ravel())


def _reorder_experts(bench: Workbench, rng: Generator) -> None:
    for path in routers(bench.survey):
        router, experts = bench.module(path), bench.module(f"{parent(path)}.experts")
        order = np.roll(np.arange(experts.num_experts), rng.integers(1, experts.num_experts))
        for weight in (router.weight, experts.gate_up_proj, experts.down_proj):
            weight.copy_(weight[order])


def _soften_mask_fill(bench: Workbench, _: Generator) -> None:
    def attend(call: Call) -> Tensor:
        if call.mask is not None:
            call.mask = (call.mask < 0).to(call.mask.dtype) * -1e4
        return call.run()

    bench.patches.enter_context(intercept(list(bench.model.modules()), attend))


def _has_mask(survey: Survey) -> bool:
    return any(attention.causal or attention.padded for attention in survey.attention.values())


REWRITES = {
    "folded-gains": Rewrite(_is_llama_like, _fold_norm_gains),
    "rotated-residual": Rewrite(_is_llama_like, _rotate_residual),
    "awq": Rewrite(_is_llama_like, _rescale_channels),
    "reordered-experts": Rewrite(routers, _reorder_experts),
    "permuted-mlp": Rewrite(Survey.mlps, _permute_mlp),
    "permuted-qk": Rewrite(_projections, _permute_queries_and_keys),
    "mask-fill": Rewrite(_has_mask, _soften_mask_fill),
}
