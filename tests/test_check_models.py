"""`check` on each kind of model, export and input that it takes."""

import json
import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import helper
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import driftline as package
from ports import Net, faults, llama, mlp, model_of, node_named, signal, tokens

ROOT = Path(__file__).resolve().parent.parent
DYNAMIC = {"dynamic_axes": {name: {0: "rows", 1: "tokens"} for name in [*tokens(), "logits"]}}


@pytest.fixture
def saved(bench):
    """A Llama as a Hugging Face folder with a tokenizer, and its export."""
    words = {word: index for index, word in enumerate(["?", "café", *map(str, range(60))])}
    splitter = Tokenizer(models.WordLevel(words, unk_token="?"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = bench.folder / "llama"
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter).save_pretrained(folder)
    llama().save_pretrained(folder)
    return folder, bench.save(bench.export(llama(), tokens(), **DYNAMIC), tokens())[0]


@pytest.mark.parametrize("dynamo", [False, True])
def test_both_exporters_pass_and_a_fault_is_named_at_its_node(bench, dynamo):
    assert bench.check(llama(), bench.export(llama(), tokens(), dynamo), tokens()).exit_code == 0
    model = llama(attn_implementation="eager")
    model.model.layers[1].self_attn.scaling *= 3
    port = bench.export(model, tokens(), dynamo)
    result = bench.check(llama(), port, tokens())
    assert faults(result) == [(["model.layers.1.self_attn"], "scale", True)]
    fault = result.data["faults"][0]
    assert fault["parameters"] == {"factor": 3}
    assert fault["source"].startswith("modeling_llama.py:")
    assert next(node.op_type for node in port.graph.node if node.name == fault["node"]) == "Mul"


def test_a_fault_in_a_shared_table_is_one_entry_at_its_maker(bench):
    result = bench.check(
        llama(), llama(rope_parameters={"rope_type": "default", "rope_theta": 5e5}), tokens()
    )
    assert faults(result) == [(["model.rotary_emb"], "rope", True)]
    assert result.data["faults"][0]["parameters"] == {"base": 5e5}
    assert "rope_theta" in result.text


def test_folded_batch_norm_passes_and_its_faults_are_found(bench):
    def network():
        torch.manual_seed(0)
        layers = []
        for channels in (3, 8, 8):
            layers += [nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
            layers[-2].running_var.uniform_(0.5, 2)
            layers[-2].running_mean.normal_()
        return Net(lambda m, x: m.body(x), body=nn.Sequential(*layers)).eval()

    inputs, port = signal(2, 3, 12, 12), network()
    assert bench.check(network(), port, inputs).exit_code == 0
    port.body[3].padding_mode = "reflect"
    assert faults(bench.check(network(), port, inputs)) == [(["body.3"], "padding", True)]


def test_writes_in_place_through_views_are_replayed(bench):
    def overwrite(factor):
        def function(m, x):
            y = m.first(x)
            half = y[..., :16]
            y[:, 0] = 0
            y[..., 16:] = y[..., 16:] * factor
            return m.second(y) + half.sum(-1, keepdim=True)

        torch.manual_seed(0)
        return Net(function, first=nn.Linear(32, 32), second=nn.Linear(32, 32))

    for factor, code in ((2, 0), (2.5, 1)):
        port = bench.export(overwrite(factor), signal(), dynamo=True)
        assert bench.check(overwrite(2), port, signal()).exit_code == code


def test_torch_own_transformer_and_recurrent_layers_pass(bench):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = Net(
        lambda m, x: m.lstm(m.encoder(x))[0],
        encoder=encoder,
        lstm=nn.LSTM(32, 16, batch_first=True),
    ).eval()
    result = bench.check(model, model, signal())
    assert result.exit_code == 0, result


def test_local_functions_are_opened(bench):
    body = [
        helper.make_node("Exp", ["a"], ["e"]),
        helper.make_node("LeakyRelu", ["a"], ["l"]),
        helper.make_node("Mul", ["e", "l"], ["b"]),
    ]
    body[1].attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=1))
    port = model_of([helper.make_node("Gate", ["x"], ["y"], domain="local", slope=0.3)], signal())
    port.functions.append(
        helper.make_function("local", "Gate", ["a"], ["b"], body, port.opset_import, ["slope"])
    )
    port.opset_import.append(helper.make_opsetid("local", 1))
    result = bench.check(
        Net(lambda _, x: x.exp() * nn.functional.leaky_relu(x, 0.1)), port, signal()
    )
    assert result.data["faults"][0]["parameters"] == {"slope": 0.3}


def test_inputs_are_made_even_when_the_exporter_named_them(bench, saved):
    port = bench.export(llama(), tokens(), input_names=None)
    result = package.check(saved[0], bench.save(port, {})[0])
    assert result.exit_code == 0, result
    assert "padding" not in result.data["coverage"]["unexercised"]


def test_a_port_with_an_empty_cache_has_its_keys_and_values_judged(bench, saved):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = llama(attn_implementation="eager")

        def forward(self, ids, *past):
            cache = transformers.DynamicCache()
            for layer in range(2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(ids, past_key_values=cache).logits
            return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    parts = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    past = {f"past_key_values.{part}": torch.zeros(2, 2, 3, 8) for part in parts}
    names = ["logits", *(f"present.{part}" for part in parts)]
    axes = {name: {0: "rows", 2: "past"} for name in past} | {"input_ids": {0: "rows", 1: "tokens"}}
    port = bench.export(
        Cached().eval(),
        {"input_ids": tokens()["input_ids"], **past},
        output_names=names,
        dynamic_axes=axes,
    )
    result = package.check(saved[0], bench.save(port, {})[0])
    assert result.exit_code == 0, result
    assert [output["name"] for output in result.data["outputs"]] == names
    assert result.data["coverage"]["steps"] == 4


def test_a_prompts_file_reads_the_same_however_it_was_saved(bench, saved):
    def error(content):
        (bench.folder / "prompts.TXT").write_bytes(content.encode())
        return package.check(*saved, bench.folder / "prompts.TXT").data["outputs"][0]["error"]

    clean = error("1 2 café 4\n5 6\n")
    assert clean == error("\ufeff1 2 café 4\r\n\r\n  \r\n5 6")
    assert clean != error("1 2 café 4\n")
    (bench.folder / "prompts.txt").write_bytes("café".encode("latin-1"))
    with pytest.raises(package.Error, match="not UTF-8"):
        package.check(*saved, bench.folder / "prompts.txt")


def test_a_picture_and_a_sound_go_through_the_model_own_processors(bench):
    class Hidden(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x).last_hidden_state

    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    vit = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes))
    (bench.folder / "vit").mkdir()
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (bench.folder / "vit/preprocessor_config.json").write_text(json.dumps(settings))
    Image.effect_noise((40, 30), 60).save(bench.folder / "picture.png")
    convolutions = {"conv_dim": [8], "conv_stride": [40], "conv_kernel": [80]}
    speech = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **convolutions))
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(bench.folder / "speech")
    with wave.open(str(bench.folder / "sound.wav"), "wb") as sound:
        sound.setparams((2, 2, 8000, 0, "NONE", ""))
        sound.writeframes((np.sin(np.arange(1600) / 9) * 9000).astype("<i2").tobytes())
    for name, model, shape, given in (
        ("vit", vit, (1, 3, 16, 16), {"image": bench.folder / "picture.png"}),
        ("speech", speech, (1, 1600), {"audio": bench.folder / "sound.wav"}),
    ):
        model.save_pretrained(bench.folder / name)
        port = bench.save(bench.export(Hidden(model).eval(), signal(*shape)), {})[0]
        result = package.check(bench.folder / name, port, **given)
        assert (result.exit_code, result.data["notes"]) == (0, []), result


def test_a_reproducer_fails_on_its_own_and_holds_only_the_fault(bench):
    port = bench.export(mlp(), signal())
    node_named(port, "blocks.1/act", "Gelu").CopyFrom(
        helper.make_node(
            "Relu",
            *(
                getattr(node_named(port, "blocks.1/act", "Gelu"), side)
                for side in ("input", "output")
            ),
        )
    )
    for _ in range(2):  # the second replaces the first
        assert bench.check(mlp(), port, signal(), reproducer=bench.folder / "bug").exit_code == 1
    cut = onnx.load(bench.folder / "bug/model.onnx")
    onnx.checker.check_model(cut)
    assert [node.op_type for node in cut.graph.node] == ["Relu"]
    script = [sys.executable, "-I", bench.folder / "bug/reproduce.py"]
    assert subprocess.run(script, capture_output=True, check=False).returncode == 1
    cut.graph.node[0].op_type = "Gelu"
    onnx.save(cut, bench.folder / "bug/model.onnx")
    assert subprocess.run(script, capture_output=True, check=False).returncode == 0


def test_captures_of_both_sides_compare(bench, saved, driftline):
    reference, port = bench.folder / "reference.trace", bench.folder / "port.trace"
    assert driftline("capture", saved[0], "--prompt", "1 2 3 4 5", "-o", reference).returncode == 0
    faulty = llama()
    faulty.model.layers[1].mlp.up_proj.weight.data *= 1.1
    onnx.save(bench.export(faulty, tokens(), **DYNAMIC), bench.folder / "faulty.onnx")
    for model, expected in (
        (saved[1], []),
        (bench.folder / "faulty.onnx", [["model.layers.1.mlp.up_proj"]]),
    ):
        assert driftline("capture", model, "--inputs", reference, "-o", port).returncode == 0
        compared = driftline("compare", reference, port)
        assert [fault["modules"] for fault in compared.json["faults"]] == expected
        assert compared.returncode == len(expected)
    described = driftline("inspect", saved[1]).json
    assert described["inputs"][0] == {"name": "input_ids", "type": "i64 [rows, tokens]"}


def test_the_demo_runs_without_the_hub(driftline, tmp_path):
    result = driftline(
        "demo", env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.json["healthy"]["verdict"] == "pass"
    assert result.json["faults"][0]["cause"] == "scale"
    assert "seeded" in result.stdout
    assert "\x1b" not in result.stdout


def test_the_quick_slice_of_the_corpus_meets_every_target(driftline, tmp_path):
    environment = {**driftline.environment(), "DRIFTLINE_BINARY": os.fspath(driftline.binary)}
    for arguments in (["build", tmp_path, "--quick"], ["score", tmp_path]):
        command = [sys.executable, "-m", "bench.corpus", *arguments]
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert "Every target is met" in done.stdout


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_can_stand_in_for_the_reference(bench, dynamo):
    port = bench.export(llama(), tokens(), dynamo=dynamo)
    reference = bench.folder / "reference.onnx"
    onnx.save(port, reference)
    healthy = bench.check(reference, bench.quantize(port) if not dynamo else port, tokens())
    assert healthy.exit_code == 0, healthy
    assert "not a golden one" in healthy.text
    result = bench.check(reference, llama(rms_norm_eps=1e-2), tokens())
    assert {cause for _, cause, _ in faults(result)} == {"epsilon"}, result
    assert any(module.endswith("layers.1.input_layernorm") for module in faults(result)[0][0])


def test_a_candidate_may_be_a_hub_id():
    reference, port = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
    result = package.check(reference, f"{port}:onnx/model_quantized.onnx", threads=1)
    assert result.exit_code == 0, result.text
    with pytest.raises(package.Error, match=r"the repository has no onnx/other\.onnx"):
        package.check(reference, f"{port}:onnx/other.onnx")
