"""How much a fault matters, differences that are allowed, and kernels that are only less exact."""

import copy

import pytest
import torch
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from torch import nn

import driftline as api
from ports import Net, edit_weight, faults, llama, mlp, signal, tokens
from testkit.corpus import decoders
from testkit.corpus.decoders import Style


def relative_error(port, model):
    with torch.no_grad():
        expected = model(**signal())
        return float((port(**signal()) - expected).norm() / expected.norm())


def doubled_bias(model, block, layer):
    port = copy.deepcopy(model)
    getattr(port.blocks[block], layer).bias.data *= 2
    return port


def test_each_of_two_faults_gives_its_own_effect(bench):
    model = mlp()
    alone = [copy.deepcopy(model), doubled_bias(model, 2, "down")]
    alone[0].blocks[0].act = nn.ReLU()
    result = bench.check(model, doubled_bias(alone[0], 2, "down"), signal())
    expected = [relative_error(port, model) for port in alone]
    assert [fault.effect for fault in result.faults] == pytest.approx(expected, rel=1e-3)
    assert result.text.count("it alone moves the outputs") == 2


def test_a_fault_in_every_layer_has_one_effect(bench):
    (fault,) = bench.check(mlp(), mlp(nn.ReLU()), signal()).faults
    assert fault.effect == pytest.approx(relative_error(mlp(nn.ReLU()), mlp()), rel=1e-3)


def test_the_effect_leaves_out_what_the_precision_costs(bench):
    model, port = mlp(), doubled_bias(mlp(), 1, "down")
    (fault,) = bench.check(model, bench.quantize(bench.export(port, signal())), signal()).faults
    assert fault.effect == pytest.approx(relative_error(port, model), rel=0.02)


@pytest.mark.parametrize("activation", [nn.GELU("tanh"), nn.ReLU()])
def test_an_allowed_difference_passes_and_the_reference_takes_it_on(bench, activation):
    assert bench.check(mlp(), mlp(activation), signal()).exit_code == 1
    result = bench.check(mlp(), mlp(activation), signal(), allow=["activation"], max_error=1e-5)
    assert (result.exit_code, result.warnings) == (0, []), result.text
    (allowed,) = result.allowed
    assert allowed.modules == [f"blocks.{block}.act" for block in range(3)]
    assert "allowed: blocks.0.act and 2 more" in result.text


def test_a_slight_fault_is_found_beside_an_allowed_difference(bench):
    port = bench.export(mlp(nn.ReLU()), signal())
    edit_weight(port, "blocks.2.down.bias", lambda bias: bias * 1.01)
    result = bench.check(mlp(), port, signal(), allow=["activation"])
    assert [modules for modules, *_ in faults(result)] == [["blocks.2.down"]], result.text


def test_an_allowance_covers_only_its_modules(bench):
    allow = ["activation:blocks.[01]", "epsilon"]
    result = bench.check(mlp(), mlp(nn.ReLU()), signal(), allow=allow)
    assert faults(result) == [(["blocks.2.act"], "activation", True)]
    assert result.warnings == ["the allowance `epsilon` matched no proven difference"]


@pytest.mark.parametrize("text", ["unknown", "gelu", "activation:", "noise"])
def test_only_a_cause_that_can_be_proven_can_be_allowed(bench, text):
    with pytest.raises(api.Error, match="cannot be allowed"):
        bench.check(mlp(), mlp(), signal(), allow=[text])


def test_a_contract_allows_and_a_flag_cannot_loosen_it(bench):
    contract = bench.folder / "contract.toml"
    contract.write_text('allow = ["activation"]')
    assert bench.check(mlp(), mlp(nn.ReLU()), signal(), contract=contract).exit_code == 0
    with pytest.raises(api.Error, match="loosen"):
        bench.check(mlp(), mlp(nn.ReLU()), signal(), contract=contract, allow=["scale"])


def test_an_allowed_difference_holds_through_decode_steps(bench):
    port = decoders.export(llama(hidden_act="relu"), Style(), bench.folder / "decoder.onnx")
    result = api.check(llama(), port, tokens(), allow=["activation"], max_kl=1e-8, threads=1)
    assert (result.exit_code, result.coverage.steps) == (0, 4), result.text
    assert len(result.allowed) == 1


def test_a_pytorch_port_has_effects_and_allowances(bench):
    (bench.folder / "port.py").write_text(
        "import torch\n\nbuild = lambda: torch.load(__file__ + '.pt', weights_only=False)\n"
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)).eval()
    port = nn.Sequential(model[0], nn.ReLU(), model[2])
    torch.save(port, bench.folder / "port.py.pt")
    name, x = f"{bench.folder}/port.py:build", signal()["x"]
    (fault,) = api.check(model, name, x, threads=1).faults
    error = (port(x) - model(x)).norm() / model(x).norm()
    assert fault.effect == pytest.approx(error.item(), rel=1e-3)
    result = api.check(model, name, x, allow=["activation"], threads=1)
    assert (result.exit_code, len(result.allowed)) == (0, 1), result.text


def test_a_kernel_that_is_less_exact_is_a_cost(bench):
    """The engine's Fourier transform loses bits on a length that is no power of two."""
    window = torch.hann_window(400)
    model = Net(lambda _, x: torch.stft(x, 400, 160, window=window, return_complex=False))
    result = bench.check(model, model, signal(1, 4000))
    assert result.exit_code == 0, result.text
    assert [cost.source for cost in result.costs] == ["a less exact kernel"], result.text


def test_an_unexplained_difference_that_moves_the_outputs_is_a_fault(bench):
    port = Net(lambda _, x: x.exp() + 1e-3 * (37 * x).sin())
    result = bench.check(Net(lambda _, x: x.exp()), port, signal())
    assert faults(result) == [([""], "unknown", False)], result.text


def test_a_fusion_that_rounds_activations_is_a_cost_of_its_module(bench):
    settings = nbits.DefaultWeightOnlyQuantConfig(32, True, quant_format=QuantFormat.QDQ)
    quantizer = nbits.MatMulNBitsQuantizer(bench.export(mlp(), signal()), algo_config=settings)
    quantizer.process()
    result = bench.check(mlp(), quantizer.model.model, signal())
    assert result.exit_code == 0, result.text
    costs = [cost for cost in result.data["costs"] if "kernels" in cost["source"]]
    assert {cost["module"].split(".")[-1] for cost in costs} == {"up", "down"}, result.text
