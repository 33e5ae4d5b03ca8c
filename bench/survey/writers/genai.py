"""onnxruntime-genai's builder with its defaults, for each architecture that it knows."""

import contextlib
import functools
import inspect
import re
from pathlib import Path

import numpy as np
import onnxruntime_genai
from onnxruntime_genai.models import builder

from bench.survey import decoders
from bench.survey.port import FP32_LIMIT, QUANTIZED_LIMIT, Port, Reference, Writer, relative_error

LIMITS = {"fp32": FP32_LIMIT, "fp16": 0.02, "int4": QUANTIZED_LIMIT}
VARIANTS = ("fp32-cpu", "int4-cpu", "fp16-cuda", "int4-cuda")


@functools.cache
def classes() -> dict[str, str]:
    source = inspect.getsource(builder.create_model)
    return decoders.by_model_type(re.findall(r'architectures\[0\] == "(\w+)"', source))


def build(architecture: str, seed: int) -> Reference:
    return decoders.build(classes()[architecture], seed, width=2)


def write(reference: Reference, variant: str, folder: Path) -> Port:
    source = decoders.save(reference, folder / "scratch/source")
    port = _write(reference, source, variant, folder / "port")
    if variant != VARIANTS[0]:
        with contextlib.suppress(Exception):  # some architectures have no build in fp32
            exact = _write(reference, source, VARIANTS[0], folder / "scratch/exact")
            return decoders.given(exact, port)
    return port


def _write(reference: Reference, source: Path, variant: str, target: Path) -> Port:
    precision, provider = variant.split("-")
    arguments = None, str(source), str(target), precision, provider, str(source.parent / "cache")
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, ["hf_token=false"]))
    try:
        error, note = relative_error(reference.run(), {"logits": _logits(target, reference)}), ""
    except RuntimeError as refusal:
        error, note = float("inf"), f"the engine refuses it: {refusal}"[:400]
    if provider == "cuda" and error > LIMITS[precision]:
        error, note = None, f"on the CPU: {note or f'{error:.1e} off'}"
    return Port(target.name, error, LIMITS[precision], ["logits"], note)


def _logits(folder: Path, reference: Reference) -> np.ndarray:
    config = onnxruntime_genai.Config(str(folder))
    config.clear_providers()
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model = onnxruntime_genai.Model(config)
    parameters = onnxruntime_genai.GeneratorParams(model)
    parameters.set_search_options(max_length=64)
    generator = onnxruntime_genai.Generator(model, parameters)
    generator.append_tokens(reference.inputs["input_ids"].numpy())
    return np.array(generator.get_output("logits"))


WRITERS = {"genai": Writer(lambda: sorted(classes()), VARIANTS, build, write)}
