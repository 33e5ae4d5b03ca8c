"""A Llama sharded over two real torch.distributed processes, in bf16."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist

import driftline as api
from testkit.engines import Engine, llama, prompt, sglang_dump

FAULTS = ["healthy", "no reduce", "two reduces", "sharded norm", "weights"]


def serve(rank, model, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for fault in FAULTS:
        engine = Engine(model, faults={fault: 1}, rank=rank, ranks=2)
        with (
            api.record(engine, folder / fault),
            sglang_dump(engine, folder / f"{fault} hook", rank),
        ):
            engine.generate([prompt(19)], 1)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, driftline):
    model, folder = llama(), tmp_path_factory.mktemp("ranks")
    fork = multiprocessing.get_context("fork")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("DRIFTLINE_BINARY", str(driftline.binary))
        ranks = [fork.Process(target=serve, args=(rank, model, folder)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
            assert process.exitcode == 0
        yield model, folder


@pytest.mark.parametrize("writer", ["", " hook"])
def test_sharded_run_passes(sharded, writer):
    model, folder = sharded
    result = api.check(model, folder / f"healthy{writer}", threads=1)
    assert result.exit_code == 0, result.text
    assert result.data["coverage"]["unmatched"] == []


@pytest.mark.parametrize("writer", ["", " hook"])
@pytest.mark.parametrize(
    ("fault", "module", "summary"),
    [
        ("no reduce", "self_attn.o_proj", "the all-reduce is missing"),
        ("two reduces", "mlp.down_proj", "the all-reduce is done twice"),
        ("sharded norm", "post_attention_layernorm", "computed on each shard"),
        ("weights", "mlp.down_proj", "on rank 1 only"),
    ],
)
def test_sharding_fault_is_located(sharded, fault, module, summary, writer):
    model, folder = sharded
    result = api.check(model, folder / f"{fault}{writer}", threads=1)
    found = [(f["modules"], f["cause"]) for f in result.data["faults"]]
    assert found == [([f"model.layers.1.{module}"], "shard")], result.text
    assert summary in result.data["faults"][0]["summary"]


def test_compare_joins_ranks_and_pairs_steps_by_content(sharded, driftline, tmp_path):
    model, folder = sharded
    engine = Engine(model)
    with sglang_dump(engine, tmp_path):
        engine.generate([prompt(5, seed=8)], 2, first_name=5)
        engine.generate([prompt(19)], 1)
    healthy = driftline("compare", tmp_path, folder / "healthy hook")
    assert healthy.returncode == 0, healthy.stdout
    assert healthy.json["coverage"]["compared"] > 60
    [fault] = driftline("compare", tmp_path, folder / "weights hook").json["faults"]
    assert fault["modules"] == ["model.layers.1.mlp.down_proj"]
