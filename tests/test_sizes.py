"""Models that take no tokens: other sizes of their axes, and outputs as their users read them."""

import json
import runpy

import onnx
import pytest
import torch
import transformers
from torch import nn

import driftline as api
from ports import Net, faults, llama, mlp, signal, tokens

AXES = {"x": {0: "rows", 2: "height", 3: "width"}}


def detector(grid):
    """Adds to each cell its column, as a share of the width that `grid` gives."""
    torch.manual_seed(0)

    def forward(model, x):
        cells = model.conv(x)
        return cells + torch.ones_like(cells).cumsum(3) / grid(cells)

    return Net(forward, conv=nn.Conv2d(3, 4, 3, stride=2, padding=1)).eval()


def check(bench, model, axes=AXES, **options):
    inputs = signal(2, 3, 64, 64)
    return bench.check(model, bench.export(model, inputs, dynamic_axes=axes), inputs, **options)


def test_each_dynamic_axis_is_tried_at_a_second_size(bench):
    model = detector(lambda cells: cells.size(3))
    result = check(bench, model)
    assert (result.exit_code, result.coverage.trials) == (0, 3), result.text
    assert check(bench, model, sweep=True).coverage.trials > 15


def test_a_size_that_is_baked_in_is_found(bench):
    model = detector(lambda cells: int(cells.size(3)))
    (fault,) = check(bench, model).faults
    assert fault.input == "x [2, 3, 64, 32]"
    assert check(bench, model, axes={"x": {0: "rows"}}).exit_code == 0


def test_a_size_that_the_reference_refuses_is_listed(bench):
    result = check(bench, detector(lambda _: 1), axes={"x": {1: "channels"}})
    assert result.exit_code == 0, result.text
    assert "other sizes of axis channels" in result.coverage.unexercised[0]


@pytest.mark.parametrize(("pixels", "expected"), [(1, []), (640, ["quantization"])])
def test_boxes_may_not_take_all_the_levels_of_scores(bench, pixels, expected):
    torch.manual_seed(0)
    heads = {"box": nn.Linear(32, 4), "score": nn.Linear(32, 3)}
    model = Net(
        lambda m, x: torch.cat([m.box(x).sigmoid() * pixels, m.score(x).sigmoid()], -1), **heads
    )
    result = bench.check(model, bench.quantize(bench.export(model, signal()), signal()), signal())
    assert [cause for _, cause, _ in faults(result)] == expected, result.text


def test_an_output_of_another_rank_is_named(bench):
    result = bench.check(Net(lambda _, x: x.exp()), Net(lambda _, x: x.exp()[None]), signal())
    assert result.exit_code == 0
    assert "has shape [1, 2, 19, 32], and the reference's has [2, 19, 32]" in result.warnings[0]


@pytest.mark.parametrize(
    "names", [["model_quantized"], ["net"], ["model_optimized", "model_optimized_quantized"]]
)
def test_an_exporters_folder_is_taken_by_its_content(bench, names):
    folder = bench.folder / "export"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({}))
    for name in names:
        onnx.save(bench.export(mlp(), signal()), folder / f"{name}.onnx")
    result = api.check(mlp(), folder, signal(), threads=1)
    assert result.exit_code == 0, result.text
    assert (f"checked {names[0]}.onnx, and not" in result.text) == (len(names) > 1)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(90, 8)

    def forward(self, items):
        return self.table(items).sum(1) / int(items.shape[1])


class TextBag(Bag):
    def forward(self, input_ids):
        return super().forward(input_ids)


@pytest.mark.parametrize(("kind", "name"), [(Bag, "items"), (TextBag, "input_ids")])
def test_a_baked_length_is_found_where_the_inputs_are_integers(bench, kind, name):
    inputs = {name: torch.randint(90, (2, 16), generator=torch.Generator().manual_seed(0))}
    port = bench.export(kind(), inputs, dynamic_axes={name: {0: "rows", 1: "length"}})
    result = bench.check(kind(), port, inputs)
    assert [fault.cause for fault in result.faults] == ["traced-shape"], result.text


def test_a_sweep_does_not_repeat_the_references_examples(bench):
    """Its length is baked in only from 40 tokens on, which no size of the examples reaches."""
    (bench.folder / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Embedding):\n"
        "    def forward(self, input_ids):\n"
        "        return super().forward(input_ids) * (1 if input_ids.shape[1] < 40 else 2)\n"
        "def build():\n"
        "    torch.manual_seed(0)\n"
        "    return Net(90, 8), torch.arange(16).view(2, 8)\n"
    )
    model, ids = runpy.run_path(str(bench.folder / "net.py"))["build"]()
    axes = {"input_ids": {0: "rows", 1: "length"}}
    port, _ = bench.save(bench.export(model, {"input_ids": ids}, dynamic_axes=axes), {})
    result = api.check(f"{bench.folder}/net.py:build", port, sweep=True, threads=1)
    assert [fault["input"] for fault in result.data["faults"]] == ["40 tokens"], result.text


def test_a_length_that_was_not_varied_is_listed(bench):
    axes = {name: {0: "rows", 1: "length"} for name in tokens()}
    port = bench.export(llama(), tokens(), dynamic_axes=axes)
    for sweep in (False, True):
        result = bench.check(llama(), port, tokens(), sweep=sweep)
        assert result.exit_code == 0, result.text
        assert ("other lengths, which --sweep tries" in result.coverage.unexercised) != sweep


@pytest.mark.parametrize("segments", [False, True])
def test_a_classifier_that_cannot_take_pairs_is_noted(bench, segments):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, vocab_size=96)
    model = transformers.BertForSequenceClassification(config).eval()
    inputs = tokens() | ({"token_type_ids": tokens()["input_ids"] % 2} if segments else {})
    result = bench.check(model, model, inputs)
    assert result.exit_code == 0, result.text
    assert any("right only on single texts" in note for note in result.notes) != segments


def test_token_types_that_neither_model_takes_are_left_out(bench):
    inputs = tokens() | {"token_type_ids": torch.zeros(2, 13, dtype=torch.long)}
    result = bench.check(llama(), bench.export(llama(), tokens()), inputs)
    assert result.exit_code == 0, result.text
    assert any("neither model takes token_type_ids" in note for note in result.notes)
