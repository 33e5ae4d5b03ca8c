"""Multimodal models as several graphs, each beside its Hugging Face reference.

Each module's `make(root)` writes a healthy pipeline; its other arguments plant faults. To write one
and see how far the real runtime is from transformers:

    python -m bench.pipelines gemma3 build/gemma3
"""

import os
from functools import partial

from testkit.pipelines import gemma3, gemma4, qwen, smolvlm, whisper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime-genai reads it once, as it loads

MAKERS = {
    "gemma3": gemma3.make,
    "gemma3-causal": partial(gemma3.make, causal_images=True),
    "gemma4": gemma4.make,
    "qwen": qwen.make,
    "qwen-built": partial(qwen.make, built="fp32"),
    "smolvlm": smolvlm.make,
    "smolvlm-256m": partial(smolvlm.make, source="HuggingFaceTB/SmolVLM-256M-Instruct"),
    "whisper": whisper.make,
    "whisper-tiny": partial(whisper.make, source="openai/whisper-tiny"),
}
