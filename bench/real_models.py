"""Checks ports of six real models, healthy and with one planted fault each.

    python -m bench.real_models [--only WORD] [--driftline COMMAND]

A fault counts as found if the report names its module, its node and its cause, and nothing else.
Exits with 1 if any check gives another answer.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnx import NodeProto, numpy_helper
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

from testkit import hub_export


def drop_scale(graph: onnx.GraphProto, node: NodeProto) -> None:
    graph.initializer.append(numpy_helper.from_array(np.array(1, np.float32), "one"))
    node.input[1] = "one"


def drop_bias(_: onnx.GraphProto, node: NodeProto) -> None:
    del node.input[2:]


def transpose_weight(graph: onnx.GraphProto, node: NodeProto) -> None:
    weight = next(tensor for tensor in graph.initializer if tensor.name == node.input[1])
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight).T.copy(), weight.name))


def drop_mask(graph: onnx.GraphProto, node: NodeProto) -> None:
    node.input[1] = f"{node.name}/zero"
    graph.initializer.append(numpy_helper.from_array(np.array(0, np.float32), node.input[1]))


def use_relu(_: onnx.GraphProto, node: NodeProto) -> None:
    node.op_type = "Relu"
    del node.attribute[:]


@dataclass(frozen=True)
class Case:
    name: str
    plant: Callable[[onnx.GraphProto, NodeProto], None]
    cause: str
    module: str  # where the fault must be reported
    scope: str  # the planted node is the last of type `operator` whose name holds this
    operator: str


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = (
    Case(
        MINILM,
        drop_scale,
        "scale",
        "encoder.layer.3.attention.self",
        "layer.3/attention/self/Div",
        "Div",
    ),
    Case(
        "distilbert/distilgpt2",
        drop_bias,
        "offset",
        "transformer.h.2.mlp.c_fc",
        "h.2/mlp/c_fc/",
        "Gemm",
    ),
    Case(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        drop_mask,
        "mask",
        "model.layers.17.self_attn",
        "layers.17/self_attn/",
        "Add",
    ),
    Case(
        "google/vit-base-patch16-224",
        transpose_weight,
        "weights",
        "layers.5.attention.v_proj",
        "layers.5/attention/v_proj/",
        "MatMul",
    ),
    Case(
        "microsoft/resnet-50",
        drop_bias,
        "offset",
        "stages.2.layers.1.layer.1",  # the node holds its convolution and its norm, folded
        "stages.2/layers.1/layer/layer.1/",
        "Conv",
    ),
    Case(
        "openai/whisper-tiny",
        use_relu,
        "activation",
        "model.encoder.layers.1.activation_fn",
        "layers.1/activation_fn/",
        "Gelu",
    ),
)


def minilm_ports(folder: Path) -> dict[str, Path]:
    """Each published variant; one that is out of reach is made with ONNX Runtime's own tools."""

    def block4(model: onnx.ModelProto) -> onnx.ModelProto:
        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
        quantizer.process()
        return quantizer.model.model

    def bnb4(model: onnx.ModelProto) -> onnx.ModelProto:
        quantizer = MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.NF4, 64)
        quantizer.process()
        return quantizer.model.model

    def fp16(model: onnx.ModelProto) -> onnx.ModelProto:
        return convert_float_to_float16(model, keep_io_types=True, op_block_list=["Cast"])

    makers = {"_fp16": fp16, "_q4": block4, "_q4f16": lambda m: fp16(block4(m)), "_bnb4": bnb4}
    paths = {}
    for variant in ("", "_quantized", "_int8", "_uint8", *makers):
        file = f"model{variant}.onnx"
        try:
            paths[file] = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
        except OSError:
            if variant not in makers:
                print(f"{MINILM}, {file}: out of reach, so not checked")
                continue
            onnx.save(makers[variant](onnx.load(paths["model.onnx"])), folder / file)
            paths[f"{file} (made here)"] = folder / file
    return paths


def ports(name: str, folder: Path) -> dict[str, Path]:
    """The model's ports by title. The first has TorchScript's node names."""
    if name == MINILM:
        return minilm_ports(folder)
    model, inputs, output = hub_export.load(name), hub_export.tokens(2, 16), "logits"
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    elif model.main_input_name == "input_features":
        model, output = model.get_encoder(), "last_hidden_state"
        inputs = {"input_features": torch.zeros(1, 80, 3000)}
    paths = {"TorchScript": folder / "script.onnx", "dynamo": folder / "dynamo.onnx"}
    for title, path in paths.items():
        hub_export.export(model, inputs, output, path, dynamo=title == "dynamo")
    return paths


def run(case: Case, command: str, folder: Path) -> bool:
    def check(path: Path) -> dict:
        words = [command, "check", case.name, path, "--json", "-"]
        return json.loads(subprocess.run(words, capture_output=True, check=False).stdout)

    right = True
    healthy = ports(case.name, folder)
    for title, path in healthy.items():
        report = check(path)
        right &= report.get("verdict") == "pass"
        error = report["outputs"][0]["error"] if report.get("outputs") else float("nan")
        print(f"{case.name}, {title}: {report.get('verdict', report)}, output error {error:.1e}")
    model = onnx.load(next(iter(healthy.values())))
    node = [n for n in model.graph.node if case.scope in n.name and n.op_type == case.operator][-1]
    case.plant(model.graph, node)
    onnx.save(model, folder / "faulty.onnx")
    faults = check(folder / "faulty.onnx").get("faults", [])
    found = [
        (
            len(f["modules"]),
            f["modules"][0].endswith(case.module),
            f["node"],
            f["cause"],
            f["proven"],
        )
        for f in faults
    ]
    exact = found == [(1, True, node.name, case.cause, True)]
    print(f"  {case.plant.__name__} at {node.name}: {'found' if exact else 'MISSED'}", flush=True)
    for fault in faults:
        print(f"    {', '.join(fault['modules'])} ({fault['node']}): {fault['summary']}")
    return right and exact


def main() -> int:
    parser = argparse.ArgumentParser(description="Check ports of real models.")
    parser.add_argument("--only", default="", help="part of a model's name")
    parser.add_argument("--driftline", default="driftline", help="the installed command")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    right = True
    for case in (case for case in CASES if arguments.only in case.name):
        with tempfile.TemporaryDirectory() as folder:
            right &= run(case, arguments.driftline, Path(folder))
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
