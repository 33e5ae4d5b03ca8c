"""References that sentence-transformers, timm and diffusers saved, loaded as those load them."""

import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import driftline as api
from tools import require

TEXT = ["input_ids", "attention_mask"]
SENTENCE = ["token_embeddings", "sentence_embedding"]
PLAIN = ["last_hidden_state", "pooler_output"]

pytestmark = [pytest.mark.usefixtures("bench"), pytest.mark.filterwarnings("ignore")]


def library(name):
    require(importlib.util.find_spec(name), f"no {name}; `make test` installs it")
    return importlib.import_module(name)


class Calling(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


@pytest.fixture
def export(tmp_path):
    """Every axis is dynamic, as Optimum leaves them, so the sizes must come from the reference."""

    def write(model, function, inputs, outputs):
        axes = {n: {i: f"{n}_{i}" for i in range(t.dim())} for n, t in inputs.items()}
        torch.onnx.export(
            Calling(model, function).eval(),
            tuple(inputs.values()),
            tmp_path / "port.onnx",
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            dynamo=False,
        )
        return tmp_path / "port.onnx"

    return write


def check(reference, port, **options):
    return api.check(reference, port, threads=1, **options)


def assert_passes(result, outputs):
    assert result.exit_code == 0, result.text
    assert [output["name"] for output in result.data["outputs"]] == outputs


def first_module(result):
    assert result.exit_code == 1, result.text
    return result.data["faults"][0]["modules"][0]


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """The folder of a BERT with mean pooling, a dense layer of the same width and normalization."""
    sentences = library("sentence_transformers")
    parts = importlib.import_module("sentence_transformers.models")
    plain, folder = tmp_path_factory.mktemp("bert"), tmp_path_factory.mktemp("embedder")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 24, "num_hidden_layers": 2}
    config = transformers.BertConfig(**sizes, num_attention_heads=4, initializer_range=0.2)
    transformers.BertModel(config).save_pretrained(plain)
    (plain / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    steps = [parts.Transformer(str(plain)), parts.Pooling(32), parts.Dense(32, 32)]
    model = sentences.SentenceTransformer(modules=[*steps, parts.Normalize()], device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def text():
    ids = torch.randint(5, 24, (2, 9), generator=torch.Generator().manual_seed(1))
    return dict(zip(TEXT, (ids, (torch.arange(9) < torch.tensor([[9], [6]])).long()), strict=True))


@pytest.fixture
def sentence_port(embedder, export, text):
    def write(change=lambda steps: None):
        model = library("sentence_transformers").SentenceTransformer(str(embedder), device="cpu")
        steps = torch.nn.Sequential(*model)
        change(steps)

        def embed(steps, *inputs):
            features = steps(dict(zip(TEXT, inputs, strict=True)))
            return tuple(features[name] for name in SENTENCE)

        return export(steps, embed, text, SENTENCE)

    return write


@pytest.fixture
def plain_port(embedder, export, text):
    def write(change=lambda model: None):
        model = transformers.AutoModel.from_pretrained(embedder, attn_implementation="eager")
        change(model)
        return export(model, lambda m, *inputs: m(*inputs)[:2], text, PLAIN)

    return write


def test_a_sentence_export_passes(embedder, sentence_port):
    assert_passes(check(embedder, sentence_port()), SENTENCE)


@pytest.mark.parametrize("mode", ["cls", "max"])
def test_another_pooling_fails(embedder, sentence_port, mode):
    def pool(steps):
        steps[1] = type(steps[1])(32, pooling_mode=mode)

    assert first_module(check(embedder, sentence_port(pool))) in ("pooling", "dense.linear")


def test_a_missing_normalization_fails(embedder, sentence_port):
    assert first_module(check(embedder, sentence_port(lambda steps: steps.pop(3)))) == "normalize"


@pytest.mark.parametrize("installed", [True, False])
def test_a_plain_export_needs_no_library(embedder, plain_port, monkeypatch, installed):
    def rescale(model):
        model.encoder.layer[1].attention.self.scaling = 1.0

    if not installed:
        monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert_passes(check(embedder, plain_port()), PLAIN)
    assert first_module(check(embedder, plain_port(rescale))) == "encoder.layer.1.attention.self"


def test_a_head_that_the_config_still_names_is_left_out(embedder, plain_port, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "copy")
    edit_json(folder / "config.json", lambda c: c.update(architectures=["BertForMaskedLM"]))
    assert_passes(check(folder, plain_port()), PLAIN)


def test_a_sentence_export_asks_for_the_library(embedder, sentence_port, monkeypatch):
    port = sentence_port()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(api.Error, match="pip install sentence-transformers"):
        check(embedder, port)


def test_a_module_of_the_checkpoint_runs_only_if_trusted(embedder, sentence_port, tmp_path):
    folder, mark = shutil.copytree(embedder, tmp_path / "copy"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from sentence_transformers.models import Normalize\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Unit(Normalize): pass\n"
    )
    edit_json(folder / "modules.json", lambda entries: entries[3].update(type="own.Unit"))
    port = sentence_port()
    with pytest.raises(api.Error, match="--trust-remote-code"):
        check(folder, port)
    assert not mark.exists()
    assert_passes(check(folder, port, trust_remote_code=True), SENTENCE)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """A pipeline's folder, and its parts by name."""
    diffusers, folder = library("diffusers"), tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    blocks = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    parts = {
        "unet": diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            mid_block_type=None,
            cross_attention_dim=12,
            attention_head_dim=2,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=34,
            **blocks,
        ),
        "vae": diffusers.AutoencoderKL(
            sample_size=16,
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            **blocks,
        ),
        "transformer": diffusers.SD3Transformer2DModel(
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            attention_head_dim=8,
            num_attention_heads=2,
            caption_projection_dim=16,
            joint_attention_dim=12,
            pooled_projection_dim=10,
            pos_embed_max_size=8,
        ),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    index = {name: ["diffusers", type(part).__name__] for name, part in parts.items()}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "Toy", **index}))
    return folder, parts


def test_a_unet_passes_and_its_fault_is_found(pipeline, export, monkeypatch):
    folder, parts = pipeline
    inputs = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor(7),
        "encoder_hidden_states": torch.randn(2, 5, 12),
        "text_embeds": torch.randn(2, 10),
        "time_ids": torch.randn(2, 6),
    }

    def denoise(unet, *given):
        added = {"text_embeds": given[3], "time_ids": given[4]}
        return unet(*given[:3], added_cond_kwargs=added).sample

    def port():
        return export(parts["unet"], denoise, inputs, ["out_sample"])

    assert_passes(check(folder / "unet", port()), ["out_sample"])
    monkeypatch.setattr(parts["unet"].down_blocks[1].resnets[0].norm2, "eps", 0.1)
    assert first_module(check(folder / "unet", port())) == "down_blocks.1.resnets.0.norm2"


def test_a_diffusion_transformer_passes(pipeline, export):
    folder, parts = pipeline
    inputs = {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "encoder_hidden_states": torch.randn(2, 5, 12),
        "pooled_projections": torch.randn(2, 10),
        "timestep": torch.rand(2),
    }
    port = export(parts["transformer"], lambda m, *given: m(*given).sample, inputs, ["out"])
    assert_passes(check(folder / "transformer", port), ["out"])


def test_each_half_of_an_autoencoder_passes(pipeline, export):
    folder, parts = pipeline
    pixels, latents = {"sample": torch.randn(1, 3, 16, 16)}, torch.randn(1, 4, 8, 8)
    port = export(parts["vae"], lambda m, x: m.encode(x)[0].parameters, pixels, ["moments"])
    assert_passes(check(folder / "vae", port), ["moments"])
    port = export(parts["vae"], lambda m, z: m.decode(z)[0], {"latent_sample": latents}, ["sample"])
    assert_passes(check(folder / "vae", port), ["sample"])


def test_a_whole_pipeline_lists_its_parts(pipeline, export):
    port = export(torch.nn.ReLU(), lambda m, x: m(x), {"x": torch.randn(2)}, ["y"])
    with pytest.raises(api.Error, match="its parts are unet, vae, transformer"):
        check(pipeline[0], port)


MAKE_TIMM = """
import timm, torch
from PIL import Image

torch.manual_seed(0)
model = timm.create_model("test_resnet", num_classes=10).eval()
model.pretrained_cfg |= {"input_size": (3, 48, 48), "mean": (0.2, 0.4, 0.6)}
for part in model.modules():
    if isinstance(part, torch.nn.BatchNorm2d):
        torch.nn.init.uniform_(part.weight, 0.5, 1.5)
timm.models._hub.save_for_hf(model, "reference", safe_serialization=True)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
pixels = transform(Image.open("picture.png"))[None]
axes = {"pixel_values": dict(enumerate(["batch", "channels", "height", "width"]))}
names = {"input_names": ["pixel_values"], "output_names": ["logits"], "dynamic_axes": axes}
torch.onnx.export(model, (pixels,), "port.onnx", dynamo=False, **names)

import driftline
from driftline.reference import loading, media
from contextlib import ExitStack

print(driftline.check("reference", "port.onnx", threads=1).text)
loaded = loading.load(ExitStack(), None, "reference", "", False)
print("same pixels:", torch.equal(media.pixels(loaded, ["picture.png"], 1, [], None), pixels))
print(driftline.check("reference", "port.onnx", image="picture.png", threads=1).text)
"""


def test_a_timm_model_takes_its_own_size_and_transform(driftline, tmp_path):
    """In a process of its own, which alone sees timm: see scripts/make_env.py."""
    folder = Path(os.getenv("DRIFTLINE_TEST_TIMM", Path(sys.prefix, "timm")))
    require(folder.is_dir(), "no timm; `make clean test` installs it")
    env = driftline.environment()
    env["PYTHONPATH"] += os.pathsep + str(folder)
    levels = torch.randint(256, (70, 90, 3), generator=torch.Generator().manual_seed(0))
    Image.fromarray(levels.byte().numpy()).save(tmp_path / "picture.png")
    command = [sys.executable, "-c", MAKE_TIMM]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.count("PASS") == 2, done.stdout + done.stderr
    assert "made up x [2, 3, 48, 48]" in done.stdout
    assert "same pixels: True" in done.stdout
