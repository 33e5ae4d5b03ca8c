"""Whisper, seeded or from the hub, as onnxruntime-genai's model builder writes it."""

from pathlib import Path
from typing import Any

import transformers

from testkit.pipelines import builder, folder, vocabulary
from testkit.pipelines.folder import Change, Pipeline

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def _seeded() -> tuple[Any, Any]:
    tokenizer = transformers.WhisperTokenizer(**vocabulary.byte_level(), pad_token="<|endoftext|>")
    start, english, transcribe, untimed = PROMPT
    # The tokenizer finds a language's token by its distance from the first of these.
    specials = [start, english, "<|translate|>", transcribe, "<|startofprev|>", untimed]
    tokenizer.add_special_tokens({"additional_special_tokens": specials})
    ids = dict(zip(specials, tokenizer.convert_tokens_to_ids(specials), strict=True))
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        d_model=32,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **vocabulary.token_settings(tokenizer),
        decoder_start_token_id=ids[start],
        begin_suppress_tokens=None,
    )
    model = folder.seeded(transformers.WhisperForConditionalGeneration, config)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=ids[start],
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        pad_token_id=config.pad_token_id,
        max_length=config.max_target_positions,
        is_multilingual=True,
        lang_to_id={english: ids[english]},
        task_to_id={"transcribe": ids[transcribe], "translate": ids["<|translate|>"]},
        no_timestamps_token_id=ids[untimed],
    )
    return model, transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer)


def make(
    root: Path, change: Change | None = None, source: str = "", precision: str = "fp32"
) -> Pipeline:
    """`source` is a hub id such as openai/whisper-tiny. Without one the weights are seeded."""
    pipeline = folder.start(root, audio=True)
    if source:
        model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
        processor = transformers.AutoProcessor.from_pretrained(source)
    else:
        model, processor = _seeded()
    model.save_pretrained(pipeline.reference)
    processor.save_pretrained(pipeline.reference)
    if change:
        change(model)
    builder.build(model, processor, pipeline.port, precision)
    return pipeline
