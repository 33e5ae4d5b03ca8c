"""The pipelines that other tests call healthy are so, by their real runtime and not by us."""

from dataclasses import replace

import pytest

from testkit.pipelines.runtime import measure


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen", "qwen-built", "smolvlm", "whisper"])
def test_the_runtime_generates_what_transformers_does(pipelines, name):
    agreement = measure(pipelines(name))
    assert agreement.logits < 1e-4
    assert agreement.tokens == agreement.expected


def test_a_causal_mask_over_the_picture_shows_only_with_a_picture(pipelines):
    pipeline = pipelines("gemma3-causal")
    assert measure(pipeline).logits > 1e-2
    assert measure(replace(pipeline, image=None)).logits < 1e-4
