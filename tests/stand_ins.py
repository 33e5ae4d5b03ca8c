"""Small files under the names that the manual uses, so that its commands run as they are written.

A hub id is a folder of that name. Each maker takes the path to write, in a folder where `need`
makes any other stand-in.
"""

import functools
import runpy
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

import driftline
import ports
from testkit import engines, hub_export, quantized
from testkit.corpus import gguf_ports
from testkit.pipelines import gemma4

ROOT = Path(__file__).resolve().parent.parent
PROMPTS = [engines.prompt(11), engines.prompt(7, seed=2)]
MAKERS = {}


def makes(*names):
    return lambda maker: MAKERS.update(dict.fromkeys(names, maker)) or maker


def need(folder, name):
    """Writes the stand-in of that name, unless a command of the manual already has."""
    path = folder / name
    if name in MAKERS and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        MAKERS[name](path)
    return path


@functools.cache
def tokenizer():
    words = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    return transformers.GPT2Tokenizer({w: i for i, w in enumerate(words)}, [("t", "h")])


def model(layers=2):
    special = {"bos_token_id": 0, "eos_token_id": 0}
    return engines.llama(layers, vocab_size=len(tokenizer()), **special)


def calm_model():
    """Its layers add little to the stream, as trained ones do, so four bits leave it usable."""
    calm = model(layers=3)
    for name, weight in calm.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data *= 0.05
    return calm


def faulty_model():
    wrong = model()
    wrong.model.layers[1].self_attn.scaling = 1.0
    return wrong


def _save(reference, path):
    reference.save_pretrained(path)
    tokenizer().save_pretrained(path)


@makes(
    "checkpoint",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "Qwen/Qwen3-0.6B",
    "sentence-transformers/all-MiniLM-L6-v2",
)
def _checkpoint(path):
    _save(model(), path)


@makes("model.onnx", "faulty.onnx")
def _export(path):
    source = faulty_model() if path.stem == "faulty" else model()
    hub_export.export(source, ports.tokens(), "logits", path)


@makes("export", "fixed")
def _export_with_cache(path):
    path.mkdir()
    hub_export.export_decoder(model(), path / "model.onnx")


@makes("model.gguf", "f16.gguf", "model-Q4_K_M.gguf")
def _gguf(path):
    kind = {"f16": "F16", "model-Q4_K_M": "Q4_K_M"}.get(path.stem, "F32")
    gguf_ports.write(model(), path, kind, tokenizer=tokenizer())


@makes("llama.cpp/build")
def _llama_cpp(path):
    path.symlink_to(Path(shutil.which("llama-quantize")).resolve().parent.parent)


@makes("prompts.txt")
def _prompts(path):
    lines = (f"The ferry left at {hour}:40, {61 * hour} seconds late.\n" for hour in range(16))
    path.write_text("".join(lines))


@makes("evaluate.py", "accept.py")
def _acceptance_test(path):
    path.write_text("import os, sys\nsys.exit(not os.path.exists(sys.argv[1]))\n")


@makes("net.py")
def _net(path):
    path.write_text("from ports import mlp as build\n")


@makes("net.onnx")
def _net_export(path):
    torch.onnx.export(ports.mlp(), (ports.signal()["x"],), path, input_names=["x"], dynamo=False)


@makes("encoder.py")
def _encoder(path):
    shutil.copy(ROOT / "examples/guide/encoder.py", path)


@makes("release.onnx")
def export_release(path, traced_length=False):
    """The guides' encoder with a tanh GELU, as an optimiser leaves it."""
    example = runpy.run_path(str(need(path.parent, "encoder.py")))
    encoder, inputs = example["build"]()
    encoder.act.approximate = "tanh"
    if not traced_length:
        encoder.pool.forward = lambda x: x.sum(1) / x.shape[1]
    example["export"](encoder, inputs, path)


@makes("inputs.npz")
def _net_inputs(path):
    np.savez(path, x=ports.signal()["x"].numpy())


@makes("reference.trace", "port.trace")
def _trace(path):
    source = faulty_model() if path.stem == "port" else model()
    with driftline.record(source, path):
        source(input_ids=torch.tensor(PROMPTS[:1]), use_cache=False)


@makes("tests/data/version1.trace")
def _stored_trace(path):
    shutil.copytree(ROOT / "tests/data/version1.trace", path)


def _serve(engine, path):
    with engines.sglang_dump(engine, path):
        engine.generate(PROMPTS[:1], 1)


@makes("sglang_dump")
def _sglang_dump(path):
    _serve(engines.Engine(model()), path)


@makes("golden.safetensors", "edgellm_dump.safetensors")
def _edge_llm(path):
    forced = engines.edge_llm_golden(model().half(), PROMPTS, path.with_stem("golden"), 2)
    engine = engines.Engine(model(), dtype=torch.float16)
    engines.edge_llm_dump(engine, PROMPTS, path.with_stem("edgellm_dump"), [[1, 1]] * 2, forced)


@makes("llama")
def _calm_llama(path):
    _save(calm_model(), path)


@makes("llama-nvfp4", "nvfp4_dump")
def _quantized_run(path):
    reference = calm_model()
    linear = quantized.quantize(reference, "nvfp4", path.parent / "llama-nvfp4", engines.prompt(40))
    _serve(engines.Engine(reference, linear=linear), path.parent / "nvfp4_dump")


@makes("port.py")
def _port(path):
    path.write_text("from stand_ins import calm_model\n\nbuild = lambda: calm_model().bfloat16()\n")


@makes("multimodal", "pipeline", "photo.png", "speech.wav")
def _pipeline(path):
    made = gemma4.make(path.parent / "gemma4")
    made.reference.rename(path.parent / "multimodal")
    made.port.rename(path.parent / "pipeline")
    made.image.rename(path.parent / "photo.png")
    made.audio.rename(path.parent / "speech.wav")


def variables():
    """What the manual's Python takes as given."""
    return {"model": model(), "input_ids": torch.tensor(PROMPTS[:1])}
