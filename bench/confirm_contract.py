"""Confirms a tuned model's contract with PyTorch and ONNX Runtime alone, one input at a time.

    python -m bench.confirm_contract REFERENCE MODEL.onnx INPUTS [--max-kl X] [--max-error X]

INPUTS is a text file of prompts, or an npz file with a sample in each row. Exits with 1 if the
first output misses a limit.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

from testkit import hub_export

Feeds = dict[str, np.ndarray]


def read_samples(name: str, inputs: Path) -> Iterator[Feeds]:
    if inputs.suffix == ".npz":
        arrays = dict(np.load(inputs))
        for row in range(len(next(iter(arrays.values())))):
            yield {key: array[row : row + 1] for key, array in arrays.items()}
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt in inputs.read_text(encoding="utf-8").splitlines():
        ids = np.array([tokenizer(prompt)["input_ids"]])
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def with_empty_cache(session: onnxruntime.InferenceSession, sample: Feeds) -> Feeds:
    feeds = dict(sample)
    for port in session.get_inputs():
        if port.name == "position_ids":
            feeds[port.name] = np.arange(sample["input_ids"].shape[1])[None]
        elif port.name.startswith("past"):
            feeds[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
    return feeds


class Judge:
    """Holds the reference's first output on each sample."""

    def __init__(self, name: str, inputs: Path) -> None:
        reference = hub_export.load(name)
        self.samples = list(read_samples(name, inputs))
        with torch.inference_mode():
            self.expected = [
                reference(**{key: torch.from_numpy(array) for key, array in sample.items()})[0]
                for sample in self.samples
            ]

    def measure(self, model: Path) -> dict[str, float]:
        session = onnxruntime.InferenceSession(model)
        first = [session.get_outputs()[0].name]
        error = norm = kl = tokens = 0.0
        for sample, expected in zip(self.samples, self.expected, strict=True):
            ours = expected.double()
            theirs = torch.from_numpy(session.run(first, with_empty_cache(session, sample))[0])
            error += float((theirs - ours).square().sum())
            norm += float(ours.square().sum())
            p, q = ours.log_softmax(-1), theirs.double().log_softmax(-1)
            kl += float((p.exp() * (p - q)).sum())
            tokens += ours[..., 0].numel()
        return {"error": (error / norm) ** 0.5, "kl": kl / tokens}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reference")
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("--max-kl", type=float, default=np.inf)
    parser.add_argument("--max-error", type=float, default=np.inf)
    arguments = parser.parse_args()
    found = Judge(arguments.reference, arguments.inputs).measure(arguments.model)
    print(f"error {found['error']:.3g}, KL {found['kl']:.3g}")
    return 0 if found["kl"] <= arguments.max_kl and found["error"] <= arguments.max_error else 1


if __name__ == "__main__":
    sys.exit(main())
