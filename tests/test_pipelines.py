"""Folders of several graphs, that the real onnxruntime-genai loads, with faults planted in them."""

import contextlib
import json
import shutil
import wave
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper

import driftline as api
from ports import edit_weight, llama
from testkit.pipelines import builder, gemma3, gemma4, media, qwen


@pytest.fixture
def check(bench):
    """Checks in this process, which spares PyTorch's start-up; the runtime still gets its own."""

    def run(pipeline, **options):
        kind = json.loads((pipeline.reference / "config.json").read_text())["architectures"][0]
        model = getattr(transformers, kind).from_pretrained(pipeline.reference)
        return api.check(model, pipeline.port, threads=1, **{"decode": 2} | options)

    return run


@pytest.fixture
def copy_of(pipelines, tmp_path):
    def copy(name):
        original = pipelines(name)
        return replace(original, port=shutil.copytree(original.port, tmp_path / "port"))

    return copy


@contextlib.contextmanager
def edited(path):
    content = onnx.load(path) if path.suffix == ".onnx" else json.loads(path.read_text())
    yield content
    onnx.save(content, path) if path.suffix == ".onnx" else path.write_text(json.dumps(content))


def found(result):
    report = result.json if hasattr(result, "returncode") else result.data
    return [(fault["stream"], fault["cause"]) for fault in report["faults"]]


def put_before(graph, name, nodes, **constants):
    """The graph's readers of `name` read "changed", which `nodes` make from it."""
    for node in graph.node:
        node.input[:] = ["changed" if read == name else read for read in node.input]
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)
    graph.initializer.extend(numpy_helper.from_array(np.array(v), n) for n, v in constants.items())


@pytest.mark.parametrize("name", ["gemma3", "qwen", "qwen-built", "gemma4", "whisper", "smolvlm"])
def test_a_healthy_pipeline_passes(pipelines, check, name):
    pipeline = pipelines(name)
    result = check(pipeline, image=pipeline.image, audio=pipeline.audio)
    assert result.exit_code == 0, result
    assert result.data["coverage"]["steps"] == 2
    assert result.data["outputs"][0]["top1"] == 1
    assert result.data["stages"][-1].startswith("onnxruntime-genai") == (name != "smolvlm")


def test_the_command_takes_a_folder_and_a_picture(pipelines, driftline):
    pipeline = pipelines("gemma3-causal")
    result = driftline("check", pipeline.reference, pipeline.port, "--image", pipeline.image)
    assert result.returncode == 1
    (fault,) = result.json["faults"]
    assert (fault["stream"], fault["cause"], fault["proven"]) == ("decoder", "mask", True)
    assert fault["input"] == "a prompt with a picture"
    assert "the mask is causal, and should not be" in result.stdout


def test_a_projector_with_its_norm_and_linear_swapped(tmp_path, check):
    def swap(model):
        projector = model.model.embed_vision
        norm, linear = projector.embedding_pre_projection_norm, projector.embedding_projection
        projector.forward = lambda inputs_embeds: norm(linear(inputs_embeds))

    result = check(gemma4.make(tmp_path / "swapped", swap))
    assert {stream for stream, _ in found(result)} == {"vision"}, result
    assert all("embed_vision" in fault["modules"][0] for fault in result.data["faults"])


def test_a_position_table_resized_without_antialiasing(tmp_path, check):
    def resize(model):
        table = model.model.vision_tower.embeddings.position_embedding.weight
        grid = table.T.reshape(1, -1, 32, 32)
        large = torch.nn.functional.interpolate(grid, scale_factor=2, mode="bicubic")
        small = torch.nn.functional.interpolate(large, scale_factor=0.5, mode="bilinear")
        table.data = small.flatten(2)[0].T.contiguous()

    (fault,) = check(gemma3.make(tmp_path / "resized", resize)).data["faults"]
    assert fault["stream"] == "vision"
    assert fault["cause"] in ("position", "weights")
    assert "vision_tower.embeddings" in fault["modules"][0]


def test_faults_in_three_parts_are_each_found(copy_of, check):
    pipeline = copy_of("gemma4")
    for file in ("vision.onnx", "speech.onnx", "model.onnx"):
        with edited(pipeline.port / file) as model:
            name = [t.name for t in model.graph.initializer if len(t.dims) == 2][-2]
            edit_weight(model, name, lambda weight: 2 * weight)
    result = check(pipeline)
    assert [stream for stream, _ in found(result)] == ["vision", "speech", "decoder"], result.text


def test_too_few_rows_for_the_placeholders(tmp_path, check):
    def pool_more(model):
        model.model.multi_modal_projector.avg_pool = torch.nn.AvgPool2d(4)

    result = check(gemma3.make(tmp_path / "pooled", pool_more))
    assert found(result) == [("vision", "layout")]
    assert result.data["faults"][0]["parameters"] == {"rows": 64, "placeholders": 256}


def test_features_merged_at_the_wrong_tokens(copy_of, check):
    pipeline = copy_of("gemma3")
    with edited(pipeline.port / "embedding.onnx") as model:
        nodes = [
            helper.make_node("Slice", ["image_features", "from", "to", "axis", "by"], ["changed"])
        ]
        ends = {"from": [-1], "to": [-(2**62)], "axis": [0], "by": [-1]}
        put_before(model.graph, "image_features", nodes, **ends)
    result = check(pipeline)
    assert found(result) == [("embedding", "layout")], result
    assert result.data["faults"][0]["input"] == "a prompt with a picture"


def test_the_prefills_embedding_reused_at_decode(copy_of, check):
    pipeline = copy_of("gemma3")
    bos = json.loads((pipeline.port / "genai_config.json").read_text())["model"]["bos_token_id"]
    with edited(pipeline.port / "embedding.onnx") as model:
        nodes = [
            helper.make_node("Size", ["input_ids"], ["count"]),
            helper.make_node("Equal", ["count", "one"], ["decoding"]),
            helper.make_node("Where", ["decoding", "first", "input_ids"], ["changed"]),
        ]
        put_before(model.graph, "input_ids", nodes, one=1, first=bos)
    result = check(pipeline)
    assert found(result) == [("embedding", "stale")]
    assert result.data["faults"][0]["step"] == 1


def test_the_runtime_counts_other_positions_over_a_picture(copy_of, check):
    pipeline = copy_of("qwen")
    with edited(pipeline.port / "genai_config.json") as config:
        config["model"]["vision_start_token_id"] = config["model"]["video_token_id"]
    result = check(pipeline)
    assert found(result) == [("decoder", "position")], result
    assert result.data["faults"][0]["proven"]


def _step(kind, **attrs):
    return {"operation": {"name": kind.lower(), "type": kind} | ({"attrs": attrs} if attrs else {})}


_SIZE = {"height": 64, "width": 64, "keep_aspect_ratio": 0, "interpolation": "LINEAR"}
PICTURE_FAULTS = {
    "channel order": (1, 1, [_step("ConvertRGB")]),
    "mean [0.485, 0.456, 0.406] and deviation [0.229, 0.224, 0.225]": (
        3,
        4,
        [_step("Normalize", mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])],
    ),
    "another method: bicubic": (1, 2, [_step("Resize", **_SIZE | {"interpolation": "CUBIC"})]),
    "cropped": (
        1,
        2,
        [
            _step("Resize", **_SIZE | {"width": 90}),
            _step("CenterCrop", height=64, width=64),
        ],
    ),
}


@pytest.mark.parametrize("words", PICTURE_FAULTS)
def test_a_cause_in_the_pictures_preprocessing_is_named(copy_of, check, words):
    pipeline = copy_of("gemma3")
    start, end, steps = PICTURE_FAULTS[words]
    with edited(pipeline.port / "processor_config.json") as config:
        config["processor"]["transforms"][start:end] = steps
    result = check(pipeline)
    assert found(result) == [("vision", "preprocessing")], result
    assert words in result.data["faults"][0]["summary"]


def test_a_wrong_sample_rate_is_named(copy_of, check):
    pipeline = copy_of("whisper")
    with edited(pipeline.port / "audio_processor_config.json") as config:
        config["feature_extraction"]["sequence"][0] = _step("AudioDecoder", target_sample_rate=8000)
    result = check(pipeline)
    assert found(result) == [("encoder", "preprocessing")], result
    assert "8000 Hz" in result.data["faults"][0]["summary"]


def test_a_sound_at_another_rate_raises_no_alarm(pipelines, check, tmp_path):
    sound = media.sound(tmp_path / "cd.wav", 1.0, 44100)
    with wave.open(str(sound)) as file:
        assert file.getframerate() == 44100
    result = check(pipelines("whisper"), audio=sound)
    assert result.exit_code == 0, result


@pytest.mark.parametrize(
    ("left_out", "summary"), [("{{ bos_token }}", "BOS"), ("<start_of_image>", "other ids")]
)
def test_a_template_without_its_bos_or_marker(copy_of, check, left_out, summary):
    pipeline = copy_of("gemma3")
    template = pipeline.port / "chat_template.jinja"
    template.write_text(template.read_text().replace(left_out, ""))
    (fault,) = check(pipeline).data["faults"]
    assert fault["cause"] == "preprocessing"
    assert summary in fault["summary"]


def test_a_half_precision_encoder_between_float_neighbours(copy_of, check, driftline):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    pipeline = copy_of("gemma3")
    path = pipeline.port / "vision.onnx"
    model = convert_float_to_float16(onnx.load(path), keep_io_types=False)
    assert model.graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT16
    onnx.save(model, path)
    assert found(driftline("inspect", pipeline.port)) == [("vision", "layout")]
    result = check(pipeline)
    assert found(result) == [("vision", "layout")], result
    assert "f16" in result.data["faults"][0]["summary"]


@pytest.fixture(scope="module")
def wide_decoder(tmp_path_factory, pipelines):
    """A lone decoder with Gemma's vocabulary, from the runtime's own builder."""
    root, donor = tmp_path_factory.mktemp("wide"), pipelines("gemma3")
    pipeline = replace(donor, reference=root / "reference", port=root / "genai")
    model = llama(head_dim=16)
    model.resize_token_embeddings(262144, mean_resizing=False)
    model.save_pretrained(pipeline.reference)
    tokenizer = transformers.AutoTokenizer.from_pretrained(donor.reference)
    tokenizer.save_pretrained(pipeline.reference)
    builder.build(model, tokenizer, pipeline.port, "fp32")
    return pipeline


def test_the_sampler_runs_at_the_full_vocabulary(wide_decoder, check, tmp_path):
    result = check(wide_decoder)
    assert result.exit_code == 0, result
    assert result.data["stages"][-1].startswith("onnxruntime-genai")

    broken = replace(wide_decoder, port=shutil.copytree(wide_decoder.port, tmp_path / "port"))
    with edited(broken.port / "genai_config.json") as config:
        config["search"] |= {"do_sample": True, "top_k": 300000}
    (fault,) = check(broken).data["faults"]
    assert (fault["node"], fault["stream"], fault["cause"]) == ("sampler", "decoder", "kernel")
    assert "262144 tokens" in fault["summary"]


def test_a_decoder_in_stages(wide_decoder, check, tmp_path):
    port = shutil.copytree(wide_decoder.port, tmp_path / "port")
    whole = onnx.load(port / "model.onnx")
    joint = next(node for node in whole.graph.node if "lm_head" in node.name).input[0]
    whole.graph.value_info.append(helper.make_tensor_value_info(joint, 1, ["b", "t", 32]))
    inputs, (logits, *cache) = (
        [p.name for p in side] for side in (whole.graph.input, whole.graph.output)
    )
    stages = {"layers": (inputs, [joint, *cache]), "head": ([joint], [logits])}
    for name, ports in stages.items():
        stage = onnx.utils.Extractor(whole).extract_model(*ports)
        if name == "head":
            edit_weight(stage, stage.graph.initializer[0].name, lambda weight: 3 * weight)
        onnx.save(stage, port / f"{name}.onnx")
    with edited(port / "genai_config.json") as config:
        del config["model"]["decoder"]["filename"]
        config["model"]["type"] = "decoder-pipeline"
        config["model"]["decoder"]["pipeline"] = [
            {
                n: {"filename": f"{n}.onnx", "inputs": i, "outputs": o}
                for n, (i, o) in stages.items()
            }
        ]
    (fault,) = check(replace(wide_decoder, port=port)).data["faults"]
    assert (fault["modules"], fault["cause"]) == (["lm_head"], "scale")
    assert fault["node"].startswith("head/")


def test_a_part_with_no_reference_is_never_a_pass(copy_of, check):
    pipeline = copy_of("qwen")
    with edited(pipeline.port / "genai_config.json") as config:
        config["model"]["mtp"] = {"filename": "embedding.onnx"}
    result = check(pipeline)
    assert result.exit_code == 3
    assert any(item.startswith("mtp") for item in result.data["coverage"]["unmatched"])


def test_another_checkpoint_is_inconclusive(pipelines, check, tmp_path):
    def reseed(model):
        for weight in model.parameters():
            weight.data = weight.data.flatten().flip(0).view_as(weight) + 0.01

    other = qwen.make(tmp_path / "other", reseed)
    result = check(other)
    assert (result.exit_code, found(result)) == (3, [])
    assert "another model or checkpoint" in result.data["headline"]


def test_a_config_cannot_make_the_runtime_load_a_library_or_write(copy_of, check, tmp_path):
    pipeline = copy_of("gemma3")
    with edited(pipeline.port / "genai_config.json") as config:
        config["model"]["decoder"]["session_options"] |= {
            "custom_ops_library": str(tmp_path / "absent.so"),
            "enable_profiling": str(tmp_path / "profile"),
        }
    result = check(pipeline)
    assert result.exit_code == 0, result
    assert not list(tmp_path.glob("profile*"))


def test_image_features_of_rank_three_pass_with_a_warning(copy_of, check):
    pipeline = copy_of("gemma3")
    sizes = helper.make_tensor_type_proto(TensorProto.FLOAT, ["images", "rows", 64])
    with edited(pipeline.port / "embedding.onnx") as model:
        flatten = helper.make_node("Flatten", ["image_features"], ["changed"], axis=2)
        put_before(model.graph, "image_features", [flatten])
        model.graph.input[1].type.CopyFrom(sizes)
    with edited(pipeline.port / "vision.onnx") as model:
        model.graph.node[-1].output[0] = "rows"
        model.graph.initializer.append(numpy_helper.from_array(np.array([0]), "first_axis"))
        model.graph.node.append(
            helper.make_node("Unsqueeze", ["rows", "first_axis"], ["image_features"])
        )
        model.graph.output[0].type.CopyFrom(sizes)
    result = check(pipeline)
    assert result.exit_code == 0, result
    assert any("only on prompts with a picture" in text for text in result.data["warnings"])


def test_a_reference_with_no_processor_gets_made_up_inputs(pipelines, bench, tmp_path):
    pipeline = pipelines("gemma3-causal")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(pipeline.reference / name, tmp_path)
    model = transformers.Gemma3ForConditionalGeneration.from_pretrained(tmp_path)
    assert found(api.check(model, pipeline.port, threads=1, decode=1)) == [("decoder", "mask")]


def test_a_few_layers_and_a_sweep(pipelines, check):
    result = check(pipelines("gemma3"), layers=1, sweep=True)
    assert result.exit_code == 0, result
    assert result.data["coverage"]["trials"] > 20
