"""`--memory`, `--device`, and what is remembered between runs."""

import contextlib
import os
import time

import numpy as np
import pytest
import torch
import torch._lazy.ts_backend
import transformers
from onnx import numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import driftline as api
from driftline.reference import checkpoint, deferred, loading
from driftline.reference.deferred import Deferred
from ports import Net, edit_weight, faults, llama, mlp, signal, tokens
from testkit import processes, seeded_llama
from testkit.corpus import decoders, generation, gguf_ports

SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
IN_PIECES = "the whole model in one session"


def test_a_model_larger_than_the_free_memory_gets_a_full_check(driftline, tmp_path):
    seeded_llama.build(tmp_path, seeded_llama.llama(17, 1024, 2000), torch.bfloat16)
    assert (tmp_path / "weights.bin").stat().st_size > 750e6
    command = [driftline.binary, "check", tmp_path / "checkpoint", tmp_path / "faulty.onnx"]
    run = processes.measure(["prlimit", "--rss=833333340", *command], driftline.environment())
    (tmp_path / "weights.bin").unlink()
    assert run.exit_code == 1, run.report
    (fault,) = run.report["faults"]
    assert (fault["modules"], fault["cause"]) == (["model.layers.16.self_attn"], "scale")
    assert run.report["coverage"]["unmatched"] == []
    assert 200e6 < run.peak < 750e6
    assert "ran in pieces within 750 MB" in run.report["notes"][-1]


@pytest.fixture(scope="module")
def several_pieces(tmp_path_factory):
    """Under a small limit, each of its layers is a piece."""
    folder = tmp_path_factory.mktemp("pieces")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(seeded_llama.llama(3, 512, 300)).eval()
    model.save_pretrained(folder, max_shard_size="20MB")
    return model, folder


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_healthy_port_passes_in_pieces(bench, several_pieces, precision):
    model, folder = several_pieces
    port = decoders.export(model, decoders.Style(), bench.folder / "port.onnx")
    generation.lower(port, precision)
    result = api.check(folder, port, threads=1, decode=2, memory="0.5 GiB")
    assert (result.exit_code, result.data["coverage"]["steps"]) == (0, 2), result
    assert any(IN_PIECES in what for what in result.data["coverage"]["unexercised"])


def test_a_decode_fault_is_found_in_pieces_as_in_the_whole(bench, several_pieces):
    model, folder = several_pieces
    port = decoders.export(model, generation.faulty_style("stale-row"), bench.folder / "port.onnx")
    whole, pieces = (api.check(folder, port, threads=1, memory=m) for m in ("8GB", "500MB"))
    assert faults(pieces) == faults(whole) == [(["model.layers.1.self_attn"], "stale", True)]
    assert (IN_PIECES in pieces.text, IN_PIECES in whole.text) == (True, False)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("lots", "not a size"),
        ("0", "not a size"),
        ("50MB", "needs about"),
        ("210MB", "was stopped"),
    ],
)
def test_a_limit_that_cannot_be_met_is_an_error(bench, driftline, several_pieces, limit, message):
    port, _ = bench.save(bench.export(mlp(), signal()), {})
    result = driftline("check", several_pieces[1], port, "--memory", limit)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("fault", ["", "keys-permuted-by-query-heads"])
def test_a_gguf_file_is_judged_in_pieces_as_in_the_whole(bench, several_pieces, fault):
    model, folder = several_pieces
    port = gguf_ports.write(model, bench.folder / "port.gguf", "Q4_K_M", fault)
    whole, pieces = (
        api.check(folder, port, threads=1, decode=2, memory=m) for m in (None, "500MB")
    )
    assert (pieces.exit_code, faults(pieces)) == (bool(fault), faults(whole)), pieces


def test_a_decode_fault_of_a_rounded_port_is_found_in_pieces(bench, several_pieces):
    model, folder = several_pieces
    port = decoders.export(model, generation.faulty_style("stale-row"), bench.folder / "port.onnx")
    generation.lower(port, "fp16")
    result = api.check(folder, port, threads=1, memory="500MB")
    assert faults(result) == [(["model.layers.1.self_attn"], "stale", True)]


@pytest.mark.parametrize(
    ("config", "dtype", "pickled"),
    [
        (
            transformers.MixtralConfig(**SIZES, **HEADS),
            torch.bfloat16,
            False,
        ),  # experts are stacked
        (transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4), torch.float32, False),  # tied
        (transformers.LlamaConfig(**SIZES, **HEADS), torch.float16, True),
    ],
)
def test_weights_left_on_disk_compute_the_same(tmp_path, config, dtype, pickled):
    model = transformers.AutoModelForCausalLM.from_config(config).to(dtype)
    model.save_pretrained(tmp_path)
    if pickled:
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with contextlib.ExitStack() as restore, torch.inference_mode():
        loaded, lazy = (
            loading.load(restore, None, str(tmp_path), "", False, lazy=lazy).module
            for lazy in (False, True)
        )
        assert list(dict(lazy.named_parameters())) == list(dict(loaded.named_parameters()))
        assert all(isinstance(w, Deferred) for w in lazy.parameters() if w.dim() > 1)
        torch.testing.assert_close(lazy(**tokens()).logits, loaded(**tokens()).logits)


@pytest.fixture
def settled(monkeypatch):
    """Every checkpoint counts as large. Gets an entry when one is read into memory after all."""
    calls, fetch = [], deferred.fetch_for_good
    monkeypatch.setattr(checkpoint, "LARGE", 0)
    monkeypatch.setattr(deferred, "fetch_for_good", lambda homes: calls.append(fetch(homes)))
    return calls


@pytest.mark.parametrize("steps", [0, 2])
def test_a_large_checkpoint_stays_on_disk_unless_it_is_read_often(bench, settled, steps):
    model = llama(tie_word_embeddings=True).bfloat16()
    model.save_pretrained(bench.folder / "model")
    model = transformers.LlamaForCausalLM.from_pretrained(bench.folder / "model", dtype="float32")
    port = decoders.export(model, decoders.Style(), bench.folder / "port.onnx")
    result = api.check(bench.folder / "model", port, threads=1, decode=steps)
    assert (result.exit_code, len(settled)) == (0, steps > 0), result.text


def test_a_large_model_may_write_to_its_weights(bench, settled):
    torch.manual_seed(0)
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**SIZES, rescale_every=1)).eval()
    model.save_pretrained(bench.folder / "model")
    inputs = {"input_ids": tokens(5)["input_ids"]}
    model(**inputs)
    result = bench.check(bench.folder / "model", bench.export(model, inputs), inputs)
    assert (result.exit_code, len(settled)) == (0, 1), result.text


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_large_quantized_matrix_is_judged_in_every_band(bench, symmetric):
    torch.manual_seed(0)
    model = Net(lambda m, x: m.head(x), head=torch.nn.Linear(96, 33_001, bias=False))
    inputs = {"x": torch.eye(96)[None]}
    quantizer = MatMulNBitsQuantizer(
        bench.export(model, inputs), block_size=32, is_symmetric=symmetric
    )
    quantizer.process()
    port = quantizer.model.model
    result = bench.check(model, port, inputs)
    assert result.exit_code == 0, result.text
    (cost,) = [c["error"] for c in result.data["costs"] if c["source"] == "4-bit weights"]
    assert cost == pytest.approx(result.data["outputs"][0]["error"], rel=1e-3)

    (scales,) = [t for t in port.graph.initializer if t.name.endswith("scales")]
    last = np.arange(numpy_helper.to_array(scales).size).reshape(scales.dims) >= 3 * 33_000
    edit_weight(port, scales.name, lambda values: np.where(last, values[::-1] * -3, values))
    assert [modules for modules, *_ in faults(bench.check(model, port, inputs))] == [["head"]]


def test_a_checkpoint_that_is_cut_short_is_named(tmp_path):
    llama().save_pretrained(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 20_000)
    with contextlib.ExitStack() as restore, pytest.raises(api.Error, match="cut short"):
        loading.load(restore, None, str(tmp_path), "", False, lazy=True)


def test_the_reference_computes_on_another_device(bench):
    """PyTorch's lazy device needs no hardware, and refuses CPU operands as a GPU does. It has
    no views, so the model is a bare product."""
    torch._lazy.ts_backend.init()
    model = Net(lambda m, x: torch.mm(x, m.w).tanh(), w=torch.nn.Parameter(torch.randn(32, 16)))
    weights = list(model.parameters())
    result = bench.check(model, model, signal(19, 32), device="lazy")
    assert (result.exit_code, "applied its weights on lazy" in result.text) == (0, True), result
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))
    with pytest.raises(api.Error, match="no device `cuda:99`"):
        bench.check(model, model, signal(19, 32), device="cuda:99")


def test_a_checkpoints_hash_is_remembered_only_while_it_holds(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, folder = llama(), tmp_path / "checkpoint"
    model.save_pretrained(folder)
    large = folder / "zz.safetensors"
    large.write_bytes(bytes(20_000_000))
    written = time.time()
    port = bench.export(model, tokens())

    def hashed():
        return bench.check(folder, port, tokens()).data["preflight"]["reference"]["files"][-1][
            "xxh128"
        ]

    time.sleep(max(written + 3 - time.time(), 0))  # a file that has just changed is not remembered
    monkeypatch.setenv("DRIFTLINE_NO_CACHE", "1")
    first = hashed()
    assert not (tmp_path / "cache/driftline").exists()
    monkeypatch.delenv("DRIFTLINE_NO_CACHE")
    assert hashed() == first
    (entry,) = (tmp_path / "cache/driftline/digests").iterdir()
    assert entry.read_text().startswith("driftline digest 1\n")
    kept = entry.stat().st_ino
    assert (hashed(), entry.stat().st_ino) == (first, kept)
    entry.write_text(entry.read_text().replace(first, "0" * 32))
    assert hashed() == first

    times = large.stat()
    with large.open("r+b") as file:
        file.write(b"x")
    os.utime(large, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert hashed() != first
