"""`fix`: what it writes is judged on the plain engine, on inputs that it never had."""

import copy
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

import driftline as api
import stand_ins
from ports import Net, edit_weight, faults, llama, mlp, node_named, signal, tokens
from test_crashes import on_toy
from test_folders import vit
from testkit import hub_export
from testkit.corpus import generation, gguf_ports
from testkit.corpus.architecture import load
from testkit.reported import CASES, grading

# Opset 10 cannot say what the reference does, and `fix` keeps a model's opset.
NO_CAUSE = {"resize_opset10"}
# A branch that was never traced has no nodes to edit.
NO_REPAIR = NO_CAUSE | {"padding_branch"}
ROWS = {"dynamic_axes": {"x": {0: "rows", 1: "steps"}}}


def plain_error(model, path, x):
    session = onnxruntime.InferenceSession(path)
    half = "16" in session.get_inputs()[0].type
    actual = session.run(None, {"x": (x.half() if half else x).numpy()})[0]
    with torch.no_grad():
        expected = model(x).numpy()
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture
def fix(bench):
    def run(reference, port, inputs, **options):
        port = port if isinstance(port, onnx.ModelProto) else bench.export(port, inputs)
        path, given = bench.save(port, inputs)
        before = path.read_bytes()
        result = api.fix(reference, path, bench.folder / "fixed.onnx", given, threads=1, **options)
        assert path.read_bytes() == before
        return result, bench.folder / "fixed.onnx"

    return run


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_publicly_reported_faults(bench, case):
    grade = grading.grade(case, bench.folder)
    assert grade.detected and grade.right_module and not grade.wrong_proof, grade.text
    assert grade.right_cause or case.name in NO_CAUSE, grade.text
    assert grade.mending == ("not mended" if case.name in NO_REPAIR else "mended"), grade.text


def test_a_healthy_port_is_copied_as_it_is(bench, fix):
    result, out = fix(mlp(), mlp(), signal())
    assert (result.exit_code, result.edits) == (0, [])
    assert out.read_bytes() == (bench.folder / "port.onnx").read_bytes()


def test_several_faults_are_mended_and_all_else_is_kept(bench, fix):
    model, wrong = mlp(), mlp()
    wrong.blocks[0].act = nn.ReLU()
    wrong.blocks[2].norm.eps = 1e-2
    port = bench.export(wrong, signal(), **ROWS)
    edit_weight(port, "blocks.1.down.bias", lambda bias: 2 * bias)
    helper.set_model_props(port, {"licence": "<mine>"})
    port.doc_string = "three blocks"
    result, out = fix(model, port, signal())
    assert result.exit_code == 0, result.text
    assert {edit.module.split(".")[1] for edit in result.edits} == {"0", "1", "2"}
    assert not any(edit.splice for edit in result.edits)
    assert plain_error(model, out, torch.randn(5, 3, 32)) < 1e-6
    fixed = onnx.load(out)
    onnx.checker.check_model(fixed, full_check=True)
    for field in ("metadata_props", "doc_string", "opset_import", "producer_name", "ir_version"):
        assert getattr(fixed, field) == getattr(port, field)
    assert (fixed.graph.input, fixed.graph.output) == (port.graph.input, port.graph.output)
    untouched = [node for node in port.graph.node if "blocks.1" in node.name]
    assert [node for node in untouched if node not in fixed.graph.node] == []


def test_a_repair_is_in_the_ports_own_precision(bench, fix):
    model, inputs = mlp(), {"x": signal()["x"].half()}
    wrong = mlp(nn.ReLU()).half()
    result, out = fix(model, wrong, inputs)
    assert result.exit_code == 0, result.text
    assert plain_error(model, out, torch.randn(2, 19, 32)) < 2e-3
    assert {one.data_type for one in onnx.load(out).graph.initializer if one.dims} == {10}


def test_external_data_stays_external(bench):
    model = mlp()
    port = bench.export(model, signal())
    edit_weight(port, "blocks.1.down.bias", lambda bias: -bias)
    source, out = bench.folder / "port.onnx", bench.folder / "out" / "fixed.onnx"
    onnx.save(port, source, save_as_external_data=True, location="weights.bin")
    out.parent.mkdir()
    assert api.fix(model, source, out, signal(), threads=1).exit_code == 0
    (bench.folder / "weights.bin").unlink()
    assert len(list(out.parent.iterdir())) == 2 and out.stat().st_size < 20_000
    assert plain_error(model, out, torch.randn(2, 19, 32)) < 1e-6


def test_a_splice_keeps_dynamic_axes(bench, fix):
    def net(function):
        torch.manual_seed(0)
        inner = Net(lambda _, x: function(x))
        return Net(lambda m, x: m.b(m.f(m.a(x))), a=nn.Linear(32, 8), f=inner, b=nn.Linear(8, 4))

    model = net(lambda x: x.cumsum(1).sin() * x.mean(1, keepdim=True)).eval()
    result, out = fix(model, bench.export(net(torch.erf), signal(), **ROWS), signal())
    assert result.exit_code == 0 and [edit.splice for edit in result.edits] == [True], result.text
    assert plain_error(model, out, torch.randn(7, 5, 32)) < 1e-5


def test_a_guard_that_these_inputs_do_not_need_is_kept(fix):
    def net(least):
        return Net(lambda _, x: x.square().clamp(min=least).log())

    result, out = fix(net(1e-10), net(1e-3), signal())
    assert result.exit_code == 0, result.text
    assert plain_error(net(1e-10), out, torch.zeros(2, 19, 32)) < 1e-6


def test_an_edit_that_holds_only_below_the_traced_size_is_not_passed(bench, fix):
    inputs, axes = signal(2, 3, 12, 12), {"x": {2: "height", 3: "width"}}
    port = bench.export(nn.AvgPool2d(12), inputs, dynamic_axes=axes)
    model = Net(lambda m, x: m.pool(x), pool=nn.AdaptiveAvgPool2d(1))
    result, out = fix(model, port, inputs)
    assert result.exit_code == 1 or plain_error(model, out, torch.randn(2, 3, 32, 17)) < 1e-5


def test_a_wrong_shape_at_another_size_is_a_fault(bench):
    inputs, axes = signal(2, 3, 12, 12), {"x": {2: "height"}}
    port = bench.export(nn.MaxPool2d(2), inputs, dynamic_axes=axes)
    model = Net(lambda m, x: m.pool(x), pool=nn.MaxPool2d(2, ceil_mode=True))
    assert bench.check(model, port, inputs).exit_code == 1


def test_a_traced_last_index(bench, fix):
    model, wrong = Net(lambda _, x: x[:, -1].tanh()), Net(lambda _, x: x[:, 3].tanh())
    result, out = fix(model, bench.export(wrong, signal(2, 4, 8), **ROWS), signal(2, 4, 8))
    assert result.exit_code == 0 and plain_error(model, out, torch.randn(3, 9, 8)) < 1e-6


def test_a_square_weight_is_turned_back(bench, fix):
    model, wrong = llama(), llama()
    weight = wrong.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T.contiguous()
    result, _ = fix(model, wrong, tokens())
    assert result.exit_code == 0 and [edit.splice for edit in result.edits] == [False], result.text


def test_exchanged_weights_are_one_fault(bench, fix):
    model, wrong = llama(), llama()
    block = wrong.model.layers[1].mlp
    block.gate_proj, block.up_proj = block.up_proj, block.gate_proj
    assert [cause for _, cause, _ in faults(bench.check(model, wrong, tokens()))] == ["weights"]
    assert fix(model, wrong, tokens())[0].exit_code == 0


def test_a_ruinous_quantizer_is_taken_out_alone(bench, fix):
    model, inputs = mlp(nn.ReLU()), signal()
    port = bench.quantize(bench.export(model, inputs), inputs)
    quantizer = node_named(port, "blocks.1/up/MatMul", "QuantizeLinear")
    edit_weight(port, quantizer.input[1], lambda scale: 40 * scale)
    result, out = fix(model, port, inputs)
    assert result.exit_code == 0 and result.edits[0].cause == "quantization", result.text
    count = [
        sum(n.op_type == "QuantizeLinear" for n in m.graph.node) for m in (port, onnx.load(out))
    ]
    assert count[1] == count[0] - 1


def test_a_fusion_that_the_provider_breaks_is_kept_from_firing(fix, toy):
    model = Net(lambda m, x: (x.tanh() @ m.a.weight + m.a.bias).tanh(), a=nn.Linear(8, 8))
    result, _ = fix(model, model, signal(4, 8), **on_toy(toy, fault="rank"))
    assert "disable_specified_optimizers=MatMulAddFusion" in result.text, result.text


def test_a_fault_that_remains_gives_exit_1_and_no_file(bench):
    [case] = (case for case in CASES if case.name == "padding_branch")
    port, out = bench.folder / "port.onnx", bench.folder / "fixed.onnx"
    case.write(port)
    result = api.fix(case.reference(), port, out, case.inputs(0), threads=1)
    assert (result.exit_code, [fault.cause for fault in result.faults]) == (1, ["traced-shape"])
    assert list(bench.folder.iterdir()) == [port]


def test_every_report_has_the_edit(bench, fix):
    files = {kind: bench.folder / f"report.{kind}" for kind in ("html", "markdown", "junit")}
    result, _ = fix(mlp(layers=1), mlp(nn.ReLU(), layers=1), signal(), **files)
    (edit,) = result.edits
    assert (edit.before, edit.after) == ("Relu", "GELU")
    assert edit.error_after < 1e-6 < 1e-2 < edit.error_before
    for text in (result.text, *(path.read_text() for path in files.values())):
        assert "Relu" in text and "GELU" in text


def test_with_no_cause_both_sides_are_shown(bench):
    model, wrong = Net(lambda _, x: x.cumsum(1)), Net(lambda _, x: x.erf())
    result = bench.check(model, wrong, signal(), html=bench.folder / "report.html")
    assert faults(result) == [([""], "unknown", False)]
    for text in (result.text, result.html):
        assert "cumsum(dim=1)" in text and "Erf" in text


def test_the_input_is_never_the_output(bench):
    port, _ = bench.save(bench.export(mlp(nn.ReLU()), signal()), signal())
    before = port.read_bytes()
    with pytest.raises(api.Error):
        api.fix(mlp(), port, port, signal())
    assert port.read_bytes() == before


def test_a_dump_gets_advice(bench):
    wrong = mlp(nn.ReLU())
    with api.record(wrong, bench.folder / "port.trace"):
        wrong(**signal())
    with pytest.raises(api.Error, match=r"blocks\.0"):
        api.fix(mlp(), bench.folder / "port.trace", bench.folder / "out", signal())
    assert not (bench.folder / "out").exists()


def test_a_folders_graph_and_preprocessor(bench):
    torch.manual_seed(0)
    model, processor, shape = vit()
    reference, port, out = (bench.folder / name for name in ("reference", "port", "out"))
    model.save_pretrained(reference)
    processor.save_pretrained(reference)
    shutil.copytree(reference, port, ignore=shutil.ignore_patterns("*.safetensors"))
    wrong = copy.deepcopy(model)
    wrong.classifier.weight.data *= -1
    wrapped = Net(lambda m, x: m.model(x).logits, model=wrong).eval()
    graph = bench.export(wrapped, {"pixel_values": torch.randn(shape)}, output_names=["logits"])
    onnx.save(graph, port / "model.onnx")
    config = json.loads((port / "preprocessor_config.json").read_text())
    (port / "preprocessor_config.json").write_text(json.dumps(config | {"resample": 0}))
    (port / "notes.txt").write_text("mine")
    result = api.fix(str(reference), port, out, threads=1)
    assert result.exit_code == 0 and len(result.edits) == 2, result.text
    assert json.loads((out / "preprocessor_config.json").read_text()) == config
    assert (out / "notes.txt").read_text() == "mine"


def test_a_decoders_folder_with_a_cache(bench):
    port = bench.folder / "port"
    port.mkdir()
    hub_export.export_decoder(stand_ins.faulty_model(), port / "model.onnx")
    result = api.fix(stand_ins.model(), port, bench.folder / "out", threads=1)
    assert result.exit_code == 0 and result.data["coverage"]["steps"] == 4, result.text
    assert [edit.module for edit in result.edits] == ["model.layers.1.self_attn"]


def test_a_folders_tokenizer(bench):
    reference, port, out = (bench.folder / name for name in ("checkpoint", "export", "out"))
    for folder in (reference, port):
        stand_ins.need(bench.folder, folder.name)
    stand_ins.tokenizer().save_pretrained(port)
    spelled = json.loads((port / "tokenizer.json").read_text())
    vocabulary = spelled["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]
    (port / "tokenizer.json").write_text(json.dumps(spelled))
    result = api.fix(str(reference), port, out, threads=1)
    assert result.exit_code == 0, result.text
    assert [edit.cause for edit in result.edits] == ["preprocessing"]


def test_a_pipelines_settings(bench, pipelines):
    made = pipelines("gemma3")
    port = shutil.copytree(made.port, bench.folder / "port")
    config = json.loads((port / "genai_config.json").read_text())
    right = copy.deepcopy(config)
    config["model"]["decoder"]["head_size"] *= 2
    (port / "genai_config.json").write_text(json.dumps(config))
    result = api.fix(str(made.reference), port, bench.folder / "out", threads=1)
    assert result.exit_code == 0, result.text
    assert json.loads((bench.folder / "out/genai_config.json").read_text()) == right


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("fault", gguf_ports.FAULTS)
def test_a_gguf_file_becomes_its_healthy_twin(bench, fault):
    model = load(generation.GGUF_ARCHITECTURES["llama"])
    twin = gguf_ports.write(model, bench.folder / "twin.gguf", "Q8_0")
    port = gguf_ports.write(model, bench.folder / "port.gguf", "Q8_0", fault)
    result = api.fix(model, port, bench.folder / "fixed.gguf", threads=1)
    assert result.exit_code == 0, result.text
    assert (bench.folder / "fixed.gguf").read_bytes() == twin.read_bytes()


def test_an_edit_that_fits_a_mean_by_chance_is_not_kept(bench, fix):
    inputs = {"x": torch.tensor([[torch.nan, 2.0], [0.0, 1.0]])}
    model = Net(lambda _, x: 1.5 * x.nanmean())
    port = Net(lambda _, x: torch.where(x.isnan(), 0, x).sum() / (~x.isnan()).sum())
    result, out = fix(model, port, inputs)
    assert result.exit_code == 0, result.text
    assert plain_error(model, out, inputs["x"].nan_to_num(4.0) * 0.3) < 1e-6, result.text
    assert not bench.check(model, port, inputs).faults[0].proven
