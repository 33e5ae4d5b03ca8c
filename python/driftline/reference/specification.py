"""Runs a small ONNX model by the `onnx` package's reference implementation."""

from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator


def evaluate(model: str, result: str) -> dict[str, Any]:
    """The model has no inputs. Its first output is written to `result` as raw fp32."""
    with np.errstate(all="ignore"):
        outputs: Any = ReferenceEvaluator(model).run(None, {})
    np.asarray(outputs[0], dtype=np.float32).tofile(result)
    return {}
