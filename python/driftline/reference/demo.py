"""Exports the demo's model twice: as it is, and with one fault planted in the graph."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers

_REAL = "sentence-transformers/all-MiniLM-L6-v2"
_LAYER = 2


class _HiddenStates(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def prepare(folder: str) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModel.from_pretrained(_REAL, attn_implementation="eager")
        made = {"reference": _REAL, "shown": _REAL, "title": _REAL}
    except Exception:  # each network library has its own errors for an unreachable hub
        reference = str(Path(folder, "seeded-bert"))
        _seeded_model().save_pretrained(reference)
        model = transformers.AutoModel.from_pretrained(reference, attn_implementation="eager")
        title = "a small seeded BERT (the Hugging Face hub is out of reach)"
        made = {"reference": reference, "shown": "./seeded-bert", "title": title}
    healthy = Path(folder, "healthy.onnx")
    names = ["input_ids", "attention_mask"]
    torch.onnx.export(
        _HiddenStates(model).eval(),
        (torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])),
        str(healthy),
        input_names=names,
        output_names=["last_hidden_state"],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in [*names, "last_hidden_state"]},
        dynamo=False,
    )
    graph = onnx.load(healthy)
    _drop_attention_scale(graph.graph)
    onnx.save(graph, Path(folder, "faulty.onnx"))
    return {**made, "module": f"encoder.layer.{_LAYER}.attention.self"}


def _seeded_model() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 1000}
    config = transformers.BertConfig(
        num_hidden_layers=4, num_attention_heads=4, initializer_range=0.1, **sizes
    )
    return transformers.BertModel(config)


def _drop_attention_scale(graph: Any) -> None:
    makers = {output: node for node in graph.node for output in node.output}
    node = [node for node in graph.node if node.op_type == "Softmax"][_LAYER]
    while node.op_type not in ("Mul", "Div"):
        node = makers[node.input[0]]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(1, np.float32), "one"))
    node.input[1] = "one"
