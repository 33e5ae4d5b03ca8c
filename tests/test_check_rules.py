"""Each rule against a wrong verdict in docs/method.md, on the case that it is there for."""

import copy

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import helper
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

from ports import Net, edit_weight, faults, llama, mlp, model_of, node_named, signal, tokens


def halved(inputs):
    return {name: tensor.half() for name, tensor in inputs.items()}


def test_a_weight_step_far_too_large_does_not_set_its_own_floor(bench):
    port = bench.quantize(bench.export(mlp(), signal()))
    codes = node_named(port, "blocks.1/up", "MatMulInteger").input[1]
    edit_weight(port, codes, lambda q: np.round((q - 127.0) / 32) + 127)
    edit_weight(port, codes.replace("quantized", "scale"), lambda scale: scale * 32)
    assert faults(bench.check(mlp(), port, signal())) == [(["blocks.1.up"], "quantization", True)]


@pytest.mark.parametrize("factor", [64, 1 / 16])
def test_an_activation_range_far_from_the_data_is_a_fault(bench, factor):
    port = bench.quantize(bench.export(mlp(), signal()), signal())
    assert bench.check(mlp(), port, signal()).exit_code == 0
    edit_weight(port, "/blocks/blocks.1/up/Add_output_0_scale", lambda scale: scale * factor)
    assert faults(bench.check(mlp(), port, signal())) == [(["blocks.1.up"], "quantization", True)]


def test_narrowed_angles_are_a_fault_where_they_grow_large(bench):
    def rotate(_, x):
        steps = torch.arange(x.shape[1], dtype=torch.float32)[:, None] * x.new_ones(1).float()
        return x * (steps * torch.linspace(0.3, 1, 32) + 0 * x.float()).to(x.dtype).cos()

    for length, expected in ((8, []), (2048, ["quantization"])):
        inputs = signal(1, length, 32)
        result = bench.check(Net(rotate), Net(rotate), halved(inputs))
        assert [cause for _, cause, _ in faults(result)] == expected, result


@pytest.mark.parametrize("form", [None, QuantFormat.QDQ, QuantFormat.QOperator])
def test_cost_is_reported_and_fails_only_a_gate(bench, form):
    port = bench.export(mlp(), signal())
    port = (
        bench.quantize(port) if form is None else bench.quantize(port, signal(), quant_format=form)
    )
    result = bench.check(mlp(), port, signal())
    assert result.exit_code == 0, result
    error = result.data["outputs"][0]["error"]
    assert 1e-4 < error < 0.1
    assert result.data["costs"][0]["source"].startswith("8-bit")
    gated = bench.check(mlp(), port, signal(), max_error=error / 2)
    assert (gated.exit_code, faults(gated)) == (1, [])
    assert bench.check(mlp(), port, signal(), max_error=error * 2).exit_code == 0


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_codebook_weights_are_decoded_as_the_engine_does(bench, kind):
    quantizer = MatMulBnb4Quantizer(bench.export(mlp(), signal()), kind, 16)
    quantizer.process()
    result = bench.check(mlp(), quantizer.model.model, signal())
    assert (result.exit_code, result.data["warnings"]) == (0, []), result
    assert result.data["costs"][0]["source"] == "4-bit weights"


def test_a_faithful_port_whose_output_is_useless_is_inconclusive(bench):
    torch.manual_seed(0)
    model = Net(lambda m, x: torch.sin(3000 * m.linear(x)), linear=nn.Linear(32, 32))
    result = bench.check(model, bench.quantize(bench.export(model, signal())), signal())
    assert (result.exit_code, faults(result)) == (3, [])
    assert "more than half wrong" in result.text


def test_a_bias_below_fp16_rounding_is_found(bench):
    healthy, tanh = mlp().half(), mlp().half()
    tanh.blocks[1].act = nn.GELU("tanh")
    assert bench.check(mlp(), healthy, halved(signal())).exit_code == 0
    result = bench.check(mlp(), tanh, halved(signal()))
    assert faults(result) == [(["blocks.1.act"], "activation", True)]
    assert result.data["faults"][0]["error"] < 2**-11


def test_integers_compare_exactly(bench):
    def ranks(offset):
        return Net(lambda _, x: x.argmax(-1) + 10_000_000 + offset)

    assert bench.check(ranks(0), ranks(0), signal()).exit_code == 0
    assert bench.check(ranks(0), ranks(1), signal()).exit_code == 1


@pytest.mark.parametrize(("fill", "expected"), [(-1e4, []), (-4.0, [([""], "mask", True)])])
def test_masks_compare_by_what_they_hide(bench, fill, expected):
    def attention(fill):
        mask = torch.full((19, 19), fill).triu(1)
        return Net(lambda _, x: (x @ x.transpose(1, 2) / 8 + mask).softmax(-1) @ x)

    assert faults(bench.check(attention(-torch.inf), attention(fill), signal())) == expected


@pytest.mark.parametrize("left_padded", [False, True])
def test_padded_positions_do_not_count(bench, left_padded):
    inputs = tokens(left_padded=left_padded)
    result = bench.check(llama(), llama(), inputs)  # exported with SDPA, replayed eagerly
    assert result.exit_code == 0, result


def test_permuted_channels_are_a_rewrite_unless_one_side_is_forgotten(bench):
    port, order = mlp(), torch.randperm(64)
    up, down = port.blocks[1].up, port.blocks[1].down
    up.weight.data, up.bias.data = up.weight.data[order], up.bias.data[order]
    assert bench.check(mlp(), port, signal()).exit_code == 1
    down.weight.data = down.weight.data[:, order]
    assert bench.check(mlp(), port, signal()).exit_code == 0


def test_a_bias_that_softmax_cancels_is_a_rewrite(bench):
    def attention(bias):
        torch.manual_seed(0)
        keys = nn.Linear(32, 32)
        keys.bias.data.fill_(bias)
        return Net(lambda m, x: (x @ m.keys(x).transpose(1, 2) / 8).softmax(-1) @ x, keys=keys)

    assert bench.check(attention(0.01), attention(0), signal()).exit_code == 0


def test_a_dead_branch_is_not_judged(bench):
    torch.manual_seed(0)
    model = Net(lambda m, x: (m.used(x), m.spare(x)), used=nn.Linear(32, 8), spare=nn.Linear(32, 4))
    port = copy.deepcopy(model)
    port.function = lambda m, x: m.used(x)
    assert bench.check(model, port, signal()).exit_code == 0


def test_a_slight_fault_behind_a_gross_one_is_found_and_nothing_between(bench):
    port = mlp(layers=4)
    port.blocks[0].function = lambda m, x: x + m.down(m.act(m.up(m.norm(x))) * -50)
    port.blocks[3].down.bias.data += 1e-3
    assert faults(bench.check(mlp(layers=4), port, signal())) == [
        (["blocks.0"], "scale", True),
        (["blocks.3.down"], "offset", True),
    ]


def test_one_bad_token_is_not_averaged_away(bench):
    inputs = signal(1, 4096, 32)
    factor = torch.ones(4096, 1)
    factor[7] += 1e-5
    result = bench.check(Net(lambda _, x: x * 3), Net(lambda _, x: x * 3 * factor), inputs)
    assert result.exit_code == 1
    assert result.data["faults"][0]["error"] < 16 * 2**-24


def test_a_rescaling_does_not_pass_for_a_wrong_epsilon(bench):
    port = mlp()
    port.blocks[2].norm.eps = 1e-3
    fault = bench.check(mlp(), port, signal()).data["faults"][0]
    assert (fault["cause"], fault["proven"]) == ("epsilon", True)
    assert fault["parameters"] == {"epsilon": 1e-3, "expected": 1e-5}


def test_causes_that_cannot_be_told_apart_are_not_proven(bench):
    inputs = {"x": nn.functional.layer_norm(signal()["x"], [32], eps=0)}  # equal variances
    result = bench.check(
        Net(lambda m, x: m.n(x), n=nn.LayerNorm(32)),
        Net(lambda m, x: m.n(x), n=nn.LayerNorm(32, eps=1e-2)),
        inputs,
    )
    assert [(modules, proven) for modules, _, proven in faults(result)] == [(["n"], False)]
    assert "fits as well" in result.text


def test_a_fault_says_where_its_error_sits(bench):
    bump = torch.zeros(32)
    bump[5] = 0.3
    result = bench.check(
        Net(lambda _, x: x.exp()), Net(lambda _, x: (x + bump * x.sin()).exp()), signal()
    )
    assert [cause for _, cause, _ in faults(result)] == ["node"]
    assert "channel 5" in result.data["faults"][0]["evidence"]


def test_an_output_with_no_counterpart_is_no_pass(bench):
    result = bench.check(Net(lambda _, x: x.exp()), Net(lambda _, x: (x.exp(), x.sum(1))), signal())
    assert result.exit_code == 3
    assert len(result.data["coverage"]["unmatched"]) == 1


def test_rows_of_a_table_that_the_inputs_do_not_read_are_judged(bench):
    port = llama()
    port.model.embed_tokens.weight.data[90] += 0.5
    result = bench.check(llama(), port, tokens())
    assert faults(result) == [(["model.embed_tokens"], "weights", False)]
    assert result.data["faults"][0]["parameters"] == {"rows": 90}


def test_what_the_inputs_never_reach_is_listed(bench):
    def branch(operator):
        nodes = [helper.make_node(operator, ["x"], [operator])]
        return helper.make_graph(
            nodes, operator, [], [helper.make_tensor_value_info(operator, 1, None)]
        )

    choice = helper.make_node(
        "If", ["yes"], ["y"], "choice", then_branch=branch("Exp"), else_branch=branch("Sin")
    )
    port = model_of([choice], signal(), [onnx.numpy_helper.from_array(np.array(True), "yes")])
    result = bench.check(Net(lambda _, x: x.exp()), port, signal())
    assert result.exit_code == 0
    assert result.data["coverage"]["unexercised"] == ["the else_branch of choice"]
    windowed = bench.check(llama(sliding_window=64), llama(), tokens())
    assert windowed.data["coverage"]["unexercised"] == ["lengths past sliding_window 64"]


def test_randomness_on_either_side_is_reported_and_not_absorbed(bench):
    noisy = Net(lambda _, x: x + 1e-3 * torch.rand_like(x))
    plain = Net(lambda _, x: x + 5e-4)
    assert "draws random numbers" in bench.check(noisy, plain, signal()).data["headline"]
    result = bench.check(plain, noisy, signal())
    assert result.exit_code == 3
    assert "draws random numbers" in result.data["headline"]


def test_overflow_that_the_cpu_hides_is_a_warning(bench):
    model = Net(lambda _, x: x * ((x * x).mean(-1, keepdim=True) + 1).rsqrt())
    inputs = halved({"x": signal()["x"] * 400})
    result = bench.check(model, model, inputs)
    assert "overflow" in result.text, result
    assert result.data["warnings"] or faults(result)[0][1] == "overflow"


def test_a_wrong_weight_is_not_hidden_by_four_bit_rounding(bench):
    model, port = mlp(width=64), mlp(width=64)
    weight = port.blocks[1].up.weight.data
    weight += 0.35 * weight.std() * signal(*weight.shape)["x"]
    inputs = signal(2, 19, 64)
    quantizer = MatMulNBitsQuantizer(bench.export(port, inputs), block_size=32, is_symmetric=True)
    quantizer.process()
    result = bench.check(model, quantizer.model.model, inputs)
    assert [fault[:2] for fault in faults(result)] == [(["blocks.1.up"], "weights")], result.text


@pytest.mark.parametrize("module", ["conv", "norm"])
def test_a_folded_norm_is_told_from_its_convolution(bench, module):
    torch.manual_seed(0)
    parts = {"conv": nn.Conv2d(3, 8, 3), "norm": nn.BatchNorm2d(8), "head": nn.Conv2d(8, 4, 1)}
    model = Net(lambda m, x: m.head(m.norm(m.conv(x)).relu()), **parts).eval()
    port, inputs = copy.deepcopy(model), signal(2, 3, 12, 12)
    weight = getattr(port, module).weight.data
    weight *= 1 + 0.3 * torch.randn(weight.shape)
    result = bench.check(model, bench.export(port, inputs, dynamo=True), inputs)
    assert faults(result) == [([module], "weights", True)], result.text


@pytest.mark.parametrize("cap", [50.0, None])
def test_a_soft_cap_that_fp16_all_but_hides(bench, cap):
    def gemma(cap):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "head_dim": 8}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
        sizes |= {"query_pre_attn_scalar": 8, "initializer_range": 0.2}
        config = transformers.Gemma2Config(
            **sizes, attn_logit_softcapping=cap, attn_implementation="eager"
        )
        return transformers.Gemma2ForCausalLM(config).eval().half()

    result = bench.check(gemma(50.0).float(), bench.export(gemma(cap), tokens()), tokens())
    assert result.exit_code == (0 if cap else 1), result.text
    assert [fault.cause for fault in result.faults] == ([] if cap else ["softcap"]), result.text


def test_a_number_that_is_fitted_to_one_value_proves_nothing(bench):
    def scorer(curve):
        torch.manual_seed(0)
        last = Net(lambda _, x: 2 * curve(x))
        return Net(lambda m, x: m.last(m.head(x)), head=nn.Linear(32, 1), last=last).eval()

    result = bench.check(scorer(torch.sin), scorer(torch.atan), signal(1, 32))
    assert faults(result) == [(["last"], "scale", False)]
    assert "one value cannot test that" in result.text


def test_one_score_that_nearly_cancels_is_no_false_alarm(bench):
    """Each input is all but at right angles to the weight, as with two unrelated embeddings."""
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(x), head=nn.Linear(256, 1, bias=False)).eval()
    port, weight = bench.export(model, signal(1, 256)), model.head.weight.detach()
    for seed in range(24):
        x = torch.randn(1, 256, generator=torch.Generator().manual_seed(seed))
        x -= 0.999 * (x @ weight.T) * weight / weight.square().sum()
        result = bench.check(model, port, {"x": x})
        assert result.faults == [], result.text


@pytest.mark.parametrize("margin", [1.0, 1.3])
def test_a_test_for_a_label_does_not_raise_the_floor(bench, margin):
    class Loss(nn.Module):
        def __init__(self, margin):
            super().__init__()
            self.margin = margin

        def forward(self, x, labels):
            return nn.functional.hinge_embedding_loss(3 * x, labels, self.margin, reduction="none")

    inputs = signal(64) | {"labels": signal(64)["x"].flip(0).sign()}
    result = bench.check(Loss(1.0), bench.export(Loss(margin), inputs, dynamo=True), inputs)
    assert result.exit_code == (margin != 1), result.text


def test_equal_scores_may_be_ranked_in_any_order(bench):
    def ranked(m, x):
        best = m.score(x)[..., 0].mul(4).round().topk(19).indices
        return m.head(x.gather(1, best[..., None].expand(-1, -1, 32))).sum(1)

    torch.manual_seed(0)
    model = Net(ranked, score=nn.Linear(32, 1), head=nn.Linear(32, 4)).eval()
    result = bench.check(model, model, signal())
    assert result.exit_code == 0, result.text


def test_a_fault_that_changes_how_many_tokens_are_routed_is_still_reported(bench):
    def routed(model, x):
        hidden = model.blocks(x).flatten(0, 1)
        chosen = hidden[model.router(hidden)[:, 0] > 0]
        return model.expert(chosen.reshape(int(chosen.size(0)), 1, 32)).sum(0)

    parts = {"blocks": mlp(), "router": nn.Linear(32, 1), "expert": nn.Linear(32, 8)}
    model = Net(routed, **parts).eval()
    port = copy.deepcopy(model)
    port.blocks.blocks[0].down.weight.data *= 9
    result = bench.check(model, port, signal())
    assert [modules for modules, *_ in faults(result)] == [["blocks.blocks.0.down"]], result.text
    assert "cannot run on the candidate's values" in result.text
