"""Runs a pipeline in its runtime and in transformers, and measures how far apart they are."""

import json
import wave
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from testkit.pipelines import processors, whisper
from testkit.pipelines.folder import Pipeline


@dataclass(frozen=True)
class Agreement:
    same_prompt: bool  # whether both processors give the same token ids
    features: dict[str, float]  # the largest difference in each tensor of pixels or sound
    logits: float  # the same over all steps, relative to the largest logit, on the runtime's inputs
    tokens: list[int]  # the runtime's greedy choices
    expected: list[int]  # the reference's, after the same tokens


# The reference's name for each of the runtime's tensors, where it has another.
_NAMES = {
    "audio_features": "input_features",
    "audio_embeds": "input_features",
    "audio_attention_mask": "input_features_mask",
    "pixel_position_ids": "image_position_ids",
}


def _prompt(pipeline: Pipeline, processor: Any) -> str:
    if not processor.chat_template:
        return "".join(whisper.PROMPT)
    content = [{"type": kind} for kind in ("image", "audio") if getattr(pipeline, kind)]
    content.append({"type": "text", "text": "What is in this?"})
    messages = [{"role": "user", "content": content}]
    return processor.apply_chat_template(messages, add_generation_prompt=True)


def reference_inputs(pipeline: Pipeline) -> tuple[str, dict[str, torch.Tensor]]:
    """A prompt about the pipeline's samples, and what the reference's processor makes of them."""
    processor, media = processors.load(pipeline.reference), {}
    if pipeline.image:
        media["images"] = [Image.open(pipeline.image)]
    if pipeline.audio:
        with wave.open(str(pipeline.audio)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
            media |= {"audio": [samples / np.float32(32768)], "sampling_rate": file.getframerate()}
    prompt = _prompt(pipeline, processor)
    inputs = dict(processor(text=prompt, **media, add_special_tokens=False, return_tensors="pt"))
    if "labels" in inputs:
        inputs["input_ids"] = inputs.pop("labels")
    return prompt, inputs


def _generate(pipeline: Pipeline, prompt: str, steps: int) -> tuple[Any, list[int], Any]:
    import onnxruntime_genai as genai

    model, media = genai.Model(str(pipeline.port)), {}
    if pipeline.image:
        media["images"] = genai.Images.open(str(pipeline.image))
    if pipeline.audio:
        media["audios"] = genai.Audios.open(str(pipeline.audio))
    inputs = model.create_multimodal_processor()(prompt, **media)
    names = inputs.keys()
    tensors = {_NAMES.get(n, n): torch.tensor(inputs[n].as_numpy()) for n in names}
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.set_inputs(inputs)
    tokens, logits = [], []
    while len(tokens) < steps and not generator.is_done():
        logits.append(torch.tensor(generator.get_logits()[0, -1]))
        generator.generate_next_token()
        tokens.append(int(generator.get_next_tokens()[0]))
    return tensors, tokens, torch.stack(logits)


def _generate_from_parts(pipeline: Pipeline, inputs: Any, steps: int) -> tuple[Any, list[int], Any]:
    """The loop that users write around Optimum's files."""
    import onnxruntime

    vision, embedding, decoder = (
        onnxruntime.InferenceSession(pipeline.port / f"{name}.onnx")
        for name in ("vision_encoder", "embed_tokens", "decoder_model_merged")
    )
    ids, pixels = inputs["input_ids"].numpy(), inputs["pixel_values"].numpy()
    seen = inputs["pixel_attention_mask"].bool().numpy()
    (features,) = vision.run(None, {"pixel_values": pixels, "pixel_attention_mask": seen})
    (embeds,) = embedding.run(None, {"input_ids": ids})
    placeholder = json.loads((pipeline.port / "config.json").read_text())["image_token_id"]
    embeds[ids == placeholder] = features.reshape(-1, features.shape[-1])
    past = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in decoder.get_inputs()
        if port.name.startswith("past")
    }
    tokens, logits = [], []
    for length in range(ids.shape[1], ids.shape[1] + steps):
        feeds = {
            "inputs_embeds": embeds,
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - embeds.shape[1], length)[None],
        }
        scores, *present = decoder.run(None, feeds | past)
        past = dict(zip(past, present, strict=True))
        logits.append(torch.tensor(scores[0, -1]))
        tokens.append(int(logits[-1].argmax()))
        (embeds,) = embedding.run(None, {"input_ids": np.array([tokens[-1:]])})
    return inputs, tokens, torch.stack(logits)


def _logits(pipeline: Pipeline, inputs: dict[str, torch.Tensor], ids: torch.Tensor) -> Any:
    kind = json.loads((pipeline.reference / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, kind).from_pretrained(pipeline.reference)
    given = {name: t for name, t in inputs.items() if name not in ("input_ids", "attention_mask")}
    for name in given.keys() & {"token_type_ids", "mm_token_type_ids"}:
        audio = ids == getattr(model.config, "audio_token_id", -1)
        given[name] = (ids == model.config.image_token_id) + 3 * audio
    given["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"] = ids
    with torch.no_grad():
        return model(**given).logits[0]


def measure(pipeline: Pipeline, steps: int = 8) -> Agreement:
    prompt, inputs = reference_inputs(pipeline)
    if (pipeline.port / "genai_config.json").exists():
        tensors, tokens, logits = _generate(pipeline, prompt, steps)
    else:
        tensors, tokens, logits = _generate_from_parts(pipeline, inputs, steps)
    ids, features = tensors["input_ids"].long(), {}
    for name in inputs.keys() & tensors.keys():
        if inputs[name].is_floating_point():
            # The runtime drops the padding that the reference's processor adds.
            common = tuple(map(slice, map(min, inputs[name].shape, tensors[name].shape)))
            features[name] = float((inputs[name][common] - tensors[name][common]).abs().max())
    fed = {name: tensors.get(name, given).to(given.dtype) for name, given in inputs.items()}
    whole = torch.cat([ids, torch.tensor([tokens[:-1]], dtype=torch.long)], 1)
    expected = _logits(pipeline, fed, whole)[-len(tokens) :]
    return Agreement(
        same_prompt=torch.equal(ids, inputs["input_ids"]),
        features=features,
        logits=float((logits - expected).abs().max() / expected.abs().max()),
        tokens=tokens,
        expected=expected.argmax(-1).tolist(),
    )
