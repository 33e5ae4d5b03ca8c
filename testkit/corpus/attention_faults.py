"""Faults in the code of attention: its scale, mask, soft cap, heads and layout."""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

from testkit.corpus.attention import Call, Edit, intercept
from testkit.corpus.fault import Blame, kind, planted_modules
from testkit.corpus.survey import Attention, Survey, family, parent
from testkit.corpus.workbench import Workbench


def _attention_kind(
    cause: str,
    fits: Callable[[Attention], object] = lambda _: True,
    blame: Blame = planted_modules,
    common: bool = False,
) -> Callable[[Edit], object]:
    def targets(survey: Survey) -> list[str]:
        return [path for path, attention in survey.attention.items() if fits(attention)]

    def register(edit: Edit) -> object:
        @wraps(edit)
        def plant(bench: Workbench, path: str, _: object) -> None:
            bench.patches.enter_context(intercept([bench.module(path)], edit))

        return kind("code", cause, targets, blame, common)(plant)

    return register


def or_mask_builder(survey: Survey, paths: list[str]) -> list[list[str]]:
    """A mask that is wrong in every layer that shares it may have been built wrong above them."""
    first = survey.attention[paths[0]]
    sharing = [
        path
        for path, attention in survey.attention.items()
        if family(path) == family(paths[0]) and attention.reach == first.reach
    ]
    if not set(sharing) <= set(paths):
        return [paths]
    stack = parent(family(paths[0]).partition(".*")[0])
    builder = stack if hasattr(survey.model.get_submodule(stack), "main_input_name") else None
    return [paths, [parent(stack) if builder is None else builder]]


def _distance(call: Call) -> Tensor:
    """How far each key lies behind each query."""
    return torch.arange(call.query.shape[2])[:, None] - torch.arange(call.key.shape[2])


def _hide(call: Call, hidden: Tensor) -> Tensor:
    dtype = call.query.dtype
    mask = torch.zeros_like(hidden, dtype=dtype) if call.mask is None else call.mask
    call.mask = torch.where(hidden, torch.tensor(torch.finfo(dtype).min, dtype=dtype), mask)
    return call.run()


def _padding_only(call: Call) -> Tensor:
    return call.mask.amax(dim=2, keepdim=True)


@_attention_kind("scale", lambda a: a.options["scaling"] != 1, common=True)
def scores_unscaled(call: Call) -> Tensor:
    """The attention scores are not divided by the root of the head size."""
    call.options["scaling"] = 1.0
    return call.run()


@_attention_kind("scale", common=True)
def scores_slightly_large(call: Call) -> Tensor:
    """The attention scores are 2% too large."""
    call.options["scaling"] *= 1.02
    return call.run()


@_attention_kind("mask", lambda a: a.causal and not a.reach, or_mask_builder, common=True)
def causal_mask_dropped(call: Call) -> Tensor:
    """Queries see later tokens."""
    call.mask = _padding_only(call)
    return call.run()


@_attention_kind("mask", lambda a: a.causal and not a.reach, or_mask_builder, common=True)
def causal_mask_off_by_one(call: Call) -> Tensor:
    """Each query also sees the next token."""
    call.mask = _padding_only(call)
    return _hide(call, _distance(call) < -1)


@_attention_kind("mask", lambda a: not a.causal, or_mask_builder, common=True)
def causal_mask_added(call: Call) -> Tensor:
    """Attention that should see every token is causal."""
    return _hide(call, _distance(call) < 0)


@_attention_kind("mask", lambda a: a.padded, or_mask_builder)
def padding_mask_ignored(call: Call) -> Tensor:
    """Queries see padding tokens."""
    call.mask = call.mask[-1:]
    return call.run()


@_attention_kind("mask", lambda a: a.reach, or_mask_builder)
def window_ignored(call: Call) -> Tensor:
    """The sliding window is not applied."""
    call.mask = _padding_only(call)
    causal = getattr(call.module, "is_causal", False)
    return _hide(call, _distance(call) < 0) if causal else call.run()


@_attention_kind("mask", lambda a: a.reach, or_mask_builder)
def window_off_by_one(call: Call) -> Tensor:
    """The sliding window is one token too short."""
    distance = _distance(call).abs()
    reach = int(distance[call.mask[-1, 0] == 0].max())
    return _hide(call, distance >= reach)


@_attention_kind("softcap", lambda a: a.options.get("softcap"))
def softcap_dropped(call: Call) -> Tensor:
    """The attention scores are not capped."""
    call.options["softcap"] = None
    return call.run()


@_attention_kind("softcap", lambda a: a.options.get("softcap"))
def softcap_changed(call: Call) -> Tensor:
    """The cap on the attention scores is 1.5 times too high."""
    call.options["softcap"] *= 1.5
    return call.run()


@_attention_kind(
    "softcap", lambda a: not {"softcap", "position_bias"} & a.options.keys(), common=True
)
def softcap_added(call: Call) -> Tensor:
    """The attention scores are capped at 30, though the reference has no cap."""
    groups = call.query.shape[1] // call.key.shape[1]
    key, value = (t.repeat_interleave(int(groups), dim=1) for t in (call.key, call.value))
    scores = call.query @ key.transpose(2, 3) * call.options["scaling"]
    scores = torch.tanh(scores / 30) * 30
    if call.mask is not None:
        scores = scores + call.mask
    return (scores.softmax(dim=-1) @ value).transpose(1, 2).contiguous()


@_attention_kind("head-mapping", lambda a: a.heads > a.key_heads)
def key_heads_tiled(call: Call) -> Tensor:
    """Key and value heads are repeated as 0 1 0 1, where the reference has 0 0 1 1."""
    groups = int(call.query.shape[1] // call.key.shape[1])
    call.key, call.value = (t.repeat(1, groups, 1, 1) for t in (call.key, call.value))
    call.module.num_key_value_groups = 1
    return call.run()


@_attention_kind("head-mapping", common=True)
def value_heads_shifted(call: Call) -> Tensor:
    """Each head reads the values of its neighbour."""
    call.value = call.value.roll(1, dims=1)
    return call.run()


@_attention_kind("layout", common=True)
def heads_merged_untransposed(call: Call) -> Tensor:
    """The heads are merged by a reshape, without the transpose before it."""
    attended = call.run()
    return attended.transpose(1, 2).reshape(attended.shape)


@_attention_kind("layout", common=True)
def values_split_untransposed(call: Call) -> Tensor:
    """The values are split into heads by a reshape, without the transpose after it."""
    call.value = call.value.transpose(1, 2).reshape(call.value.shape)
    return call.run()
