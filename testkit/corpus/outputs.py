"""Runs a port and measures its outputs, by relative error and by the fixed gates in common use."""

import numpy as np
import onnx
import onnxruntime

from testkit.corpus.architecture import Arrays

GATES = ("polygraphy", "cosine", "sglang")


def run(model: onnx.ModelProto, inputs: Arrays) -> Arrays:
    """The outputs on the CPU with default optimisations, widened to fp32."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feed = {
        value.name: inputs[value.name].astype(np.float16)
        if value.type == "tensor(float16)"
        else inputs[value.name]
        for value in session.get_inputs()
    }
    names = [value.name for value in session.get_outputs()]
    arrays = session.run(names, feed)
    return {name: array.astype(np.float32) for name, array in zip(names, arrays, strict=True)}


def unpadded(outputs: Arrays, inputs: Arrays) -> Arrays:
    """Each output flattened to doubles, without its padded positions."""
    mask = inputs.get("attention_mask")
    kept = {}
    for name, array in outputs.items():
        by_token = mask is not None and array.ndim == 3 and array.shape[:2] == mask.shape
        kept[name] = (array[mask == 1] if by_token else array).astype(np.float64).ravel()
    return kept


def relative_error(reference: Arrays, candidate: Arrays) -> float:
    """The relative L2 error of the worst output; infinite if one is not finite."""
    if not all(np.isfinite(array).all() for array in candidate.values()):
        return float("inf")
    norm = np.linalg.norm
    return max(float(norm(candidate[name] - x) / norm(x)) for name, x in reference.items())


def passed_gates(reference: Arrays, candidate: Arrays) -> dict[str, bool]:
    """Whether every output passes each of `GATES`."""
    verdicts = [_gates(x, candidate[name]) for name, x in reference.items()]
    return {gate: all(verdict[gate] for verdict in verdicts) for gate in GATES}


@np.errstate(all="ignore")
def _gates(x: np.ndarray, y: np.ndarray) -> dict[str, bool]:
    difference = np.abs(y - x)
    x_norm, y_norm = np.linalg.norm(x), np.linalg.norm(y)
    return {
        # Polygraphy fails an element only if it misses both of its default tolerances.
        "polygraphy": bool(np.all((difference <= 1e-5) | (difference <= 1e-5 * np.abs(x)))),
        "cosine": bool(x @ y / (x_norm * y_norm) >= 0.99 and abs(y_norm / x_norm - 1) <= 0.25),
        "sglang": bool(1 - 2 * (x @ y) / (x_norm**2 + y_norm**2) <= 1e-3),
    }
