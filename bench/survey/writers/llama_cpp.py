"""llama.cpp's own converter and `llama-quantize`, for each language model that it knows.

The converter recognises only published tokenizers, so it is told that the toy's is GPT-2's.
"""

import functools
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import convert_hf_to_gguf as converter
import numpy as np

from bench.survey import decoders
from bench.survey.port import FP32_LIMIT, QUANTIZED_LIMIT, Port, Reference, Writer, relative_error

if not shutil.which("llama-debug"):
    raise ImportError("llama.cpp's programs are not on PATH")

VARIANTS = ("F32", "Q8_0", "Q4_K_M")
# Even in F32, llama.cpp reads GELU from a table in fp16.
GELU_LIMIT = 2e-3


@functools.cache
def classes() -> dict[str, str]:
    names = converter.ModelBase._model_classes[converter.ModelType.TEXT]
    return decoders.by_model_type([name for name in names if "ConditionalGeneration" not in name])


def build(architecture: str, seed: int) -> Reference:
    # The K formats need rows of 256.
    return decoders.build(classes()[architecture], seed, width=4)


def write(reference: Reference, variant: str, folder: Path) -> Port:
    source = decoders.save(reference, folder / "scratch/source")
    target = folder / "model.gguf"
    exact = target if variant == "F32" else folder / "scratch/exact.gguf"
    kind = converter.ModelBase.from_model_architecture(type(reference.module).__name__)
    with (
        mock.patch.object(sys, "argv", ["", str(source), "--outtype=f32", f"--outfile={exact}"]),
        mock.patch.object(kind, "set_vocab", converter.TextModel._set_vocab_gpt2),
        mock.patch.object(kind, "get_vocab_base_pre", return_value="gpt-2"),
    ):
        converter.main()
    gelu = "gelu" in str(reference.module).lower()
    port = _run(reference, exact, GELU_LIMIT if gelu else FP32_LIMIT, folder / "scratch")
    if variant == "F32":
        return port
    subprocess.run(["llama-quantize", exact, target, variant, "1"], check=True)
    return decoders.given(port, _run(reference, target, QUANTIZED_LIMIT, folder / "scratch"))


def fresh_error(reference: Reference, path: Path) -> float:
    prompt = " ".join(reversed(decoders.PROMPT.split()))
    inputs = dict(reference.tokenizer(prompt, return_tensors="pt"))
    return _run(replace(reference, inputs=inputs), path, 0, path.parent, prompt).error


def _run(
    reference: Reference, path: Path, limit: float, scratch: Path, prompt: str = decoders.PROMPT
) -> Port:
    """llama.cpp's own tool gives the logits of the last token only."""
    command = ["llama-debug", "-m", path, "-p", prompt, "-t", "1", "-c", "256"]
    command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--save-logits"]
    result = subprocess.run(
        [*command, "--logits-output-dir", scratch], capture_output=True, text=True, errors="replace"
    )
    saved = scratch / f"llamacpp-{path.stem}.bin"
    if result.returncode or not saved.exists():
        lines = [line for line in result.stderr.splitlines() if "error" in line or "ASSERT" in line]
        return Port(path.name, float("inf"), limit, note=f"the engine refuses it: {lines[:1]}")
    tokens = np.fromfile(scratch / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    if tokens.tolist() != reference.inputs["input_ids"][0].tolist():
        return Port(path.name, float("inf"), limit, note="llama.cpp reads other tokens")
    expected = {"logits": reference.run()["logits"][0, -1]}
    error = relative_error(expected, {"logits": np.fromfile(saved, np.float32)})
    return Port(path.name, error, limit, ["logits"])


WRITERS = {"llama-cpp": Writer(lambda: sorted(classes()), VARIANTS, build, write, fresh_error)}
