"""Decode steps and caches, `--layers`, `--sweep`, `--again`, and the preflight."""

import json
import sys

import onnx
import pytest
import torch
import transformers
from torch import nn

import driftline as api
from ports import edit_weight, faults, llama, tokens
from testkit.corpus import decoders, generation
from testkit.corpus.architecture import load
from testkit.corpus.decoders import Style


@pytest.fixture(scope="module")
def models():
    return {name: load(each) for name, each in generation.ARCHITECTURES.items()}


@pytest.fixture
def check(bench, models):
    def run(name, style=None, precision="fp32", **options):
        port = decoders.export(models[name], style or Style(), bench.folder / "port.onnx")
        generation.lower(port, precision)
        return api.check(models[name], port, threads=1, **options)

    return run


@pytest.mark.parametrize("convention", generation.CONVENTIONS)
def test_each_cache_convention_is_found_from_the_graph(check, convention):
    result = check("mistral", generation.CONVENTIONS[convention], decode=6)
    assert result.exit_code == 0, result
    assert result.data["coverage"]["steps"] == 6


@pytest.mark.parametrize("fault", generation.FAULTS)
def test_a_fault_that_spares_the_prefill_is_found_at_its_step(check, fault):
    kind = generation.FAULTS[fault]
    result = check(kind.architectures[0], generation.faulty_style(fault), decode=6)
    assert faults(result) == [(generation.blamed(fault), kind.cause, True)], result
    assert result.data["faults"][0]["step"] == kind.step


def test_a_cache_gets_a_few_steps_by_default_and_recurrent_state_is_one(check):
    result = check("mamba", Style(named=False))
    assert (result.exit_code, result.data["coverage"]["steps"]) == (0, 4), result
    assert "decoding with a cache" in check("mamba", decode=0).data["coverage"]["unexercised"]


def test_quantization_does_not_hide_a_window_that_is_one_too_wide(check):
    assert check("mistral", precision="int8", decode=6).exit_code == 0
    result = check("mistral", generation.faulty_style("window-one-too-wide"), "int8", decode=6)
    (fault,) = result.data["faults"]
    assert (fault["step"], fault["parameters"]) == (4, {"window": 41})


def test_steps_that_were_asked_for_and_cannot_run_are_no_pass(check):
    assert check("llama", Style(buffer=16), decode=10).exit_code == 0
    result = check("llama", Style(buffer=16), decode=20)
    assert result.exit_code == 3, result
    assert "decode steps from 14 on" in result.data["coverage"]["unmatched"][0]


def test_a_prefill_fault_is_reported_once_beside_a_decode_fault(bench, models):
    model = models["llama"]
    port = onnx.load(decoders.export(model, Style("stale-row", (0,)), bench.folder / "a.onnx"))
    edit_weight(port, "model.layers.2.input_layernorm.weight", lambda gain: gain * 1.5)
    onnx.save(port, bench.folder / "port.onnx")
    found = api.check(model, bench.folder / "port.onnx", threads=1).data["faults"]
    assert [(f["modules"], f["step"]) for f in found] == [
        (["model.layers.2.input_layernorm"], 0),
        (["model.layers.0.self_attn"], 1),
    ]


class Tally(nn.Module):
    """A plain module that takes and returns its state."""

    def __init__(self, keep=0.9):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix, self.head = nn.Embedding(50, 24), nn.Linear(24, 24), nn.Linear(24, 50)
        self.keep = keep

    def forward(self, input_ids, state):
        state = self.keep * state + self.mix(self.embed(input_ids))
        return self.head(state.tanh()), state


def test_a_plain_module_carries_its_state_through_its_arguments(bench):
    inputs = {"input_ids": torch.tensor([[3], [7]]), "state": torch.zeros(2, 1, 24)}
    for keep, expected in ((0.9, []), (0.5, [([""], "scale", True)])):
        port = bench.export(Tally(keep), inputs, output_names=["logits", "new_state"])
        result = bench.check(Tally(), port, {"input_ids": inputs["input_ids"]}, decode=3)
        assert faults(result) == expected, result
        assert result.data["coverage"]["steps"] == (1 if expected else 3)


def test_a_few_layers_see_their_own_faults_and_no_later_ones(check, models):
    assert check("qwen3", Style("stale-row", (2,)), layers=2).exit_code == 0
    result = check("qwen3", Style("stale-row", (1,)), layers=2)
    assert faults(result) == [(["model.layers.1.self_attn"], "stale", True)]
    assert len(models["qwen3"].model.layers) == models["qwen3"].config.num_hidden_layers == 3


def test_a_few_layers_of_a_model_that_norms_after_each_sum(bench):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.BertConfig(**sizes, num_hidden_layers=3, vocab_size=96)
    model = transformers.BertForMaskedLM(config).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(bench.folder / "bert")
    result = bench.check(bench.folder / "bert", bench.export(model, tokens()), tokens(), layers=1)
    assert result.exit_code == 0, result
    assert result.data["preflight"]["reference"]["files"] == []


def test_a_sweep_of_a_healthy_port_passes(check):
    result = check("mistral", sweep=True)
    assert result.exit_code == 0, result
    assert result.data["coverage"]["trials"] > 25


def test_a_sweep_finds_the_smallest_input_that_fails(check):
    style = generation.faulty_style("window-one-too-wide")
    assert check("mistral", style, decode=1).exit_code == 0
    (fault,) = check("mistral", style, decode=1, sweep=True).data["faults"]
    assert (fault["cause"], fault["input"]) == ("mask", "41 tokens")


def test_a_sweep_finds_that_padding_moves_learned_positions(bench):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4, vocab_size=96, n_positions=40)
    model = transformers.GPT2LMHeadModel(config).eval()
    axes = {name: {0: "batch", 1: "tokens"} for name in tokens()}
    port = bench.export(model, tokens(), dynamic_axes=axes)
    (fault,) = bench.check(model, port, tokens(), sweep=True).data["faults"]
    assert (fault["modules"], fault["cause"]) == (["transformer.wpe"], "position")
    assert "padded on the left" in fault["input"]


@pytest.fixture
def first_report(bench, check):
    result = check("llama", Style("stale-row", (0,)), layers=1, decode=2, max_kl=0.1, seed=5)
    assert result.exit_code == 1
    (bench.folder / "first.json").write_text(json.dumps(result.data))
    return bench.folder / "first.json"


def test_again_goes_through_the_gate_the_model_and_the_test(check, first_report):
    def summary(style, test="pass"):
        result = check("llama", style, again=first_report, test=f"{sys.executable} -c '{test}'")
        again = result.data["again"]
        counts = [len(again[key]) for key in ("fixed", "remaining", "new")]
        assert result.data["request"]["inputs"]["seed"] == 5
        return result.exit_code, [stage["verdict"] for stage in again["stages"]], counts

    assert summary(Style("stale-row", (0,))) == (1, ["fail", "not run", "not run"], [0, 1, 0])
    assert summary(Style("stale-row", (2,))) == (1, ["pass", "fail", "not run"], [1, 0, 1])
    assert summary(Style(), "exit(1)") == (1, ["pass", "pass", "fail"], [1, 0, 0])
    assert summary(Style()) == (0, ["pass", "pass", "pass"], [1, 0, 0])


def test_again_refuses_anything_looser_or_other(bench, models, first_report):
    for options in ({"max_kl": 0.2}, {"decode": 1}, {"seed": 6}, {"prompt": "Other words"}):
        with pytest.raises(api.Error, match="--again repeats"):
            api.check(models["llama"], bench.folder / "port.onnx", again=first_report, **options)
    first_report.write_text('{"schema": 1}')
    with pytest.raises(api.Error, match="not the report of a check"):
        api.check(models["llama"], bench.folder / "port.onnx", again=first_report)


def test_the_preflight_names_files_weights_and_settings(bench):
    model = llama()
    model.save_pretrained(bench.folder / "reference")
    folder = bench.folder / "export"
    llama(rms_norm_eps=1e-3).config.save_pretrained(folder)
    model.model.layers[1].mlp.up_proj.weight.data[:3] += 1
    onnx.save(bench.export(model, tokens()), folder / "model.onnx")
    result = api.check(
        bench.folder / "reference", folder, bench.save(onnx.ModelProto(), tokens())[1]
    )
    preflight = result.data["preflight"]
    assert preflight["differing"] == ["model.layers.1.mlp.up_proj.weight"]
    assert ["rms_norm_eps is 0.001" in setting for setting in preflight["settings"]] == [True]
    for side in ("reference", "candidate"):
        assert [len(file["xxh128"]) for file in preflight[side]["files"]] == [32]


def test_a_genai_folder_is_read_through_its_config(bench, models):
    decoders.export(models["llama"], Style(), bench.folder / "net.onnx")
    config = {"model": {"decoder": {"filename": "net.onnx"}}}
    (bench.folder / "genai_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert api.check(models["llama"], bench.folder, threads=1).exit_code == 0
    config["model"]["vision"] = {"filename": "vision.onnx"}
    (bench.folder / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(api.Error, match="not in the folder"):
        api.check(models["llama"], bench.folder)


def test_a_given_mask_may_be_as_wide_as_the_buffer(check):
    inputs = tokens(left_padded=True)
    inputs["attention_mask"] = nn.functional.pad(inputs["attention_mask"], (0, 32 - 13))
    result = check("llama", Style(buffer=32), inputs=inputs, decode=2)
    assert (result.exit_code, result.data["coverage"]["steps"]) == (0, 2), result.text


def test_a_stray_write_to_a_buffer_is_mended(bench, models):
    style = generation.faulty_style("unused-row-written")
    port = decoders.export(models["llama"], style, bench.folder / "port.onnx")
    result = api.fix(models["llama"], port, bench.folder / "fixed.onnx", threads=1, decode=2)
    assert (result.exit_code, len(result.edits)) == (0, 2), result.text
