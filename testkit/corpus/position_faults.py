"""Faults in the code of rotary embeddings and positions."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from testkit.corpus.fault import kind, or_parents
from testkit.corpus.survey import Survey, parent
from testkit.corpus.workbench import Workbench, rotate_interleaved


def rotaries(survey: Survey) -> list[str]:
    return survey.of_class(".*RotaryEmbedding")


def rotating_attention(survey: Survey) -> list[str]:
    return list(survey.attention) if rotaries(survey) else []


def or_rotary(survey: Survey, paths: list[str]) -> list[list[str]]:
    """What is wrong in every layer's rotation may be wrong in the table that they share."""
    return [paths, rotaries(survey)] if len(paths) == len(survey.attention) else [paths]


def _scaled_rotaries(survey: Survey) -> list[str]:
    return [p for p in rotaries(survey) if "factor" in survey.modules[p].config.rope_parameters]


def _position_tables(survey: Survey) -> list[str]:
    return [p for p in survey.of_class("Embedding") if p.endswith(("wpe", "position_embeddings"))]


def _relative_biases(survey: Survey) -> list[str]:
    return [path for path in survey.modules if path.endswith("relative_attention_bias")]


def _rebuild(bench: Workbench, path: str, edit: Callable[[dict[str, Any]], None]) -> None:
    rotary = bench.module(path)
    config = copy.deepcopy(rotary.config)
    parameters = config.rope_parameters
    # Models with several types of layer hold one set of parameters for each.
    for entry in [parameters] if "rope_theta" in parameters else parameters.values():
        edit(entry)
    for name, buffer in type(rotary)(config).named_buffers():
        rotary.get_buffer(name).copy_(buffer)


@kind("code", "rope", rotaries)
def rope_base_large(bench: Workbench, path: str, _: object) -> None:
    """The rotary base is ten times too large."""
    _rebuild(bench, path, lambda rope: rope.update(rope_theta=rope["rope_theta"] * 10))


@kind("code", "rope", rotaries, common=True)
def rope_base_near(bench: Workbench, path: str, _: object) -> None:
    """The rotary base is 2.4% too large."""
    _rebuild(bench, path, lambda rope: rope.update(rope_theta=rope["rope_theta"] * 1.024))


@kind("code", "rope", _scaled_rotaries)
def rope_scaling_dropped(bench: Workbench, path: str, _: object) -> None:
    """The scaling of the rotary frequencies is left out."""
    _rebuild(bench, path, lambda rope: rope.update(rope_type="default"))


@kind("code", "rope", rotating_attention, or_rotary)
def rope_interleaved(bench: Workbench, path: str, _: object) -> None:
    """The rotation pairs neighbouring channels, where the reference pairs the two halves."""
    bench.replace_rotation(path, rotate_interleaved)


@kind("code", "rope", rotating_attention, or_rotary, common=True)
def rope_dropped(bench: Workbench, path: str, _: object) -> None:
    """Queries and keys are not rotated."""
    bench.replace_rotation(path, lambda query, key, *_, **__: (query, key))


@kind("code", "position", rotaries, or_parents, common=True)
def positions_clamped(bench: Workbench, path: str, _: object) -> None:
    """Positions past 19 are given position 19."""
    rotary = bench.module(path)
    forward = rotary.forward

    def clamped(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(x, position_ids.clamp(max=19), *args, **kwargs)

    rotary.forward = clamped


@kind("code", "position", _position_tables, or_parents)
def positions_from_one(bench: Workbench, path: str, _: object) -> None:
    """Positions count from one."""
    bench.module(path).register_forward_pre_hook(lambda _, args: (args[0] + 1,))


@kind("code", "position", _position_tables, or_parents)
def positions_all_zero(bench: Workbench, path: str, _: object) -> None:
    """Every token is given position zero."""
    bench.module(path).register_forward_pre_hook(lambda _, args: (args[0] * 0,))


@kind("code", "position", _relative_biases, or_parents)
def relative_positions_shifted(bench: Workbench, path: str, _: object) -> None:
    """The distances that select the attention bias are off by one."""
    attention = bench.module(parent(path))
    bucket = attention._relative_position_bucket
    attention._relative_position_bucket = lambda distance, **kwargs: bucket(distance + 1, **kwargs)
