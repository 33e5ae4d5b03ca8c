"""Optimum's `export`, `optimize` and `quantize`, on trained models of several tasks."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from bench.survey import onnx_ports, writers
from bench.survey.port import (
    FP32_LIMIT,
    QUANTIZED_LIMIT,
    Port,
    Reference,
    Tensors,
    Writer,
    relative_error,
)

ENVIRONMENT = os.environ | {"PYTHONPATH": str(writers.packages("optimum"))}
# By model type: a trained model, its task, and the class that transformers loads for that task.
MODELS = {
    "bert": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "text-classification",
        "SequenceClassification",
    ),
    "distilbert": (
        "distilbert/distilbert-base-cased-distilled-squad",
        "question-answering",
        "QuestionAnswering",
    ),
    "roberta": ("FacebookAI/roberta-base", "fill-mask", "MaskedLM"),
    "gpt2": ("distilbert/distilgpt2", "text-generation", "CausalLM"),
    "vit": ("google/vit-base-patch16-224", "image-classification", "ImageClassification"),
    "resnet": ("microsoft/resnet-50", "image-classification", "ImageClassification"),
    "dinov2": ("facebook/dinov2-small", "feature-extraction", ""),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "automatic-speech-recognition", "CTC"),
    "sentence-transformers": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction", ""),
}
STEPS = {
    "export": [],
    "O1": ["optimize", "-O1"],
    "O2": ["optimize", "-O2"],
    # Its tanh GELU is a true difference, so a port that has one is recorded as `differs`.
    "O3": ["optimize", "-O3"],
    "int8": ["quantize", "--avx512_vnni"],
}
TEXTS = ["The cat sat on the mat.", "Where is the largest city of France, and who lives there?"]


class _Pooled(torch.nn.Module):
    """What the modules.json of the sentence-transformers model asks for."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model, self.name_or_path = model, model.name_or_path
        model.pooler = None

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Tensors:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1).float()
        mean = (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        return {
            "token_embeddings": tokens,
            "sentence_embedding": torch.nn.functional.normalize(mean, dim=1),
        }


def build(architecture: str, seed: int) -> Reference:
    name, _, head = MODELS[architecture]
    loader = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    model = loader.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    torch.manual_seed(seed)
    shapes = {"pixel_values": (2, 3, 224, 224), "input_values": (2, 8000)}
    if model.main_input_name in shapes:
        return Reference(model, {model.main_input_name: torch.randn(shapes[model.main_input_name])})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    if head == "CausalLM":
        inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1]).repeat(len(TEXTS), 1)
    if architecture == "sentence-transformers":
        inputs.pop("token_type_ids", None)
        model = _Pooled(model).eval()
    return Reference(model, inputs, tokenizer=tokenizer)


def write(reference: Reference, variant: str, folder: Path) -> Port:
    name, task, _ = next(m for m in MODELS.values() if m[0] == reference.module.name_or_path)
    target = folder / "port"
    exported = folder / "scratch/exported" if STEPS[variant] else target
    _optimum("export", "onnx", "--model", name, "--task", task, exported)
    if STEPS[variant]:
        _optimum("onnxruntime", *STEPS[variant], "--onnx_model", exported, "--output", target)
    limit = QUANTIZED_LIMIT if variant == "int8" else FP32_LIMIT
    port = Port(target.name, float("inf"), limit, reference=name)
    try:
        actual = onnx_ports.run(next(target.glob("*.onnx")), reference.inputs)
    except Exception as refusal:
        return replace(port, note=f"the engine refuses it: {refusal}"[:400])
    expected = reference.run()
    shared = {name: array for name, array in actual.items() if name in expected}
    if "attention_mask" in reference.inputs:  # fused attention leaves padded rows undefined
        real = reference.inputs["attention_mask"].numpy() == 1
        for name in (name for name, array in shared.items() if array.shape[:2] == real.shape):
            shared[name], expected[name] = shared[name][real], expected[name][real]
    if not shared:
        return replace(port, note="no output has a name that the reference's have")
    return replace(port, error=relative_error(expected, shared), outputs=list(shared))


def _optimum(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", *arguments]
    subprocess.run(command, env=ENVIRONMENT, check=True)


WRITERS = {"optimum": Writer(lambda: list(MODELS), tuple(STEPS), build, write)}
