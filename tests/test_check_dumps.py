"""`check REFERENCE DUMP`: dense dumps, caches alone, quantized engines and PyTorch ports.

What the real SGLang can write on a CPU is in engines/test_sglang_dumps.py.
"""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import driftline as api
from testkit.engines import Engine, edge_llm_dump, edge_llm_golden, llama, prompt, sglang_dump
from testkit.quantized import FORMATS, quantize

PROMPTS = [prompt(19), prompt(11, seed=2)]
ROUNDS = [[1, 1]] * 3
TYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def binary(driftline, monkeypatch):
    monkeypatch.setenv("DRIFTLINE_BINARY", str(driftline.binary))
    monkeypatch.setenv("PYTHONPATH", driftline.environment()["PYTHONPATH"])


@pytest.fixture(scope="module")
def model():
    return llama()


def check(*arguments, **options):
    return api.check(*arguments, threads=1, **options)


def assert_passes(result):
    assert result.exit_code == 0, result.text


def only_fault(result, module, cause, step=0):
    assert result.exit_code == 1, result.text
    found = [(fault["modules"], fault["cause"], fault["step"]) for fault in result.data["faults"]]
    assert found == [([module], cause, step)], result.text
    return result.data["faults"][0]


def served(model, folder, prompts=PROMPTS[:1], late=True, **settings):
    engine = Engine(model, **settings)
    with sglang_dump(engine, folder, late=late):
        engine.generate(prompts, 2)
    return folder


@pytest.mark.parametrize("dtype", TYPES)
def test_healthy_sglang_dump_passes(model, tmp_path, dtype):
    result = check(model, served(model, tmp_path, PROMPTS, dtype != torch.float16, dtype=dtype))
    assert_passes(result)
    assert result.data["coverage"]["unmatched"] == []
    assert result.data["outputs"][0]["error"] < 0.05


def test_independent_faults_are_all_found(model, tmp_path):
    result = check(model, served(model, tmp_path, faults={"scale": "all", "weights": 1}))
    assert [fault["modules"] for fault in result.data["faults"]] == [
        [f"model.layers.{layer}.self_attn" for layer in range(3)],
        ["model.layers.1.mlp.down_proj"],
    ], result.text


def test_another_checkpoint_is_inconclusive(model, tmp_path):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.data = weight.data.flip(0)
    result = check(other, served(model, tmp_path))
    assert result.exit_code == 3, result.text


def test_narrow_products_in_an_fp32_dump_are_no_fault(model, tmp_path):
    def linear(name, x):
        return torch.nn.functional.linear(x.half().float(), model.get_submodule(name).weight)

    dump = served(model, tmp_path, dtype=torch.float32, linear=linear)
    result = check(model, dump)
    assert_passes(result)
    assert "fp16 arithmetic (inferred)" in result.text
    assert check(model, dump, precision="fp32").exit_code == 1


@pytest.fixture
def golden(model, tmp_path):
    path = tmp_path / "golden.safetensors"
    return path, edge_llm_golden(copy.deepcopy(model).half(), PROMPTS, path, 6)


def cached(model, tmp_path, forced, rounds=ROUNDS, cache_type=None, **settings):
    engine = Engine(model, **{"dtype": torch.float16} | settings)
    path = tmp_path / "edgellm_dump.safetensors"
    return edge_llm_dump(engine, PROMPTS, path, rounds, forced, cache_type)


def test_healthy_caches_pass(model, tmp_path, golden, driftline):
    """Speculative rounds commit none or several tokens, and the first row ends early."""
    assert_passes(check(model, golden[0]))
    dump = cached(model, tmp_path, golden[1], [[1, 2], [0, 1], [2, 1], [None, 2]])
    assert_passes(check(model, dump, golden[0]))
    assert driftline("compare", golden[0], dump).returncode == 0


def test_eight_bit_cache_passes(model, tmp_path, golden):
    dump = cached(model, tmp_path, golden[1], cache_type=torch.float8_e4m3fn)
    assert_passes(check(model, dump, golden[0]))


@pytest.mark.parametrize(
    ("fault", "module", "cause", "step"),
    [
        ("scale", ".self_attn", "scale", 0),
        ("rope", ".self_attn", "rope", 0),
        ("position", ".self_attn", "position", 1),
        ("activation", ".mlp.act_fn", "activation", 0),
        ("weights", "", "unknown", 0),
    ],
)
def test_one_fault_in_caches_is_one_entry(model, tmp_path, golden, fault, module, cause, step):
    dump = cached(model, tmp_path, golden[1], faults={fault: 1})
    only_fault(check(model, dump, golden[0]), "model.layers.1" + module, cause, step)


def test_cache_row_that_changes_is_stale(model, tmp_path, golden):
    tensors = load_file(dump := cached(model, tmp_path, golden[1]))
    tensors["round_2.layer_1.kv"][1, 0, :, 3] = 0
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, dump)
    [fault] = check(model, dump, golden[0]).data["faults"]
    assert (fault["cause"], fault["step"], fault["node"]) == ("stale", 2, "row_1.layer_1.key")


def test_zeros_in_a_cache_are_dropped_pages_only_outside_the_window(tmp_path):
    model = llama(kind="Mistral", sliding_window=6)
    rows = {"input_ids": torch.tensor([prompt(22)]), "attention_mask": torch.ones(1, 22).long()}

    def dump(kept):
        """Three rounds, each with zeros before its last `kept` tokens, in pages of four."""
        tensors = {}
        for number in range(3):
            length = 20 + number
            with torch.no_grad():
                made = model(
                    rows["input_ids"][:, :length], past_key_values=transformers.DynamicCache()
                )
            tensors[f"round_{number}.logits"] = made.logits[:, -1].clone()
            tensors[f"round_{number}.context_lengths"] = torch.tensor([length], dtype=torch.int32)
            for index, layer in enumerate(made.past_key_values.layers):
                cache = torch.stack([layer.keys, layer.values], 1).half()
                cache[..., : (length - kept) // 4 * 4, :] = 0
                tensors[f"round_{number}.layer_{index}.kv"] = cache
        save_file(tensors, tmp_path / "edgellm_dump.safetensors")
        return tmp_path / "edgellm_dump.safetensors"

    given = {name: row[:, :20] for name, row in rows.items()}
    given["generated_ids"] = rows["input_ids"][:, 20:]
    assert_passes(check(model, dump(kept=5), given))
    assert check(model, dump(kept=1), given).exit_code == 1


def test_forced_tokens_and_unforced_runs(model, tmp_path, golden, driftline):
    driftline("inspect", golden[0], "--forced-tokens", tmp_path / "forced.txt")
    lines = (tmp_path / "forced.txt").read_text().splitlines()
    assert [list(map(int, line.split())) for line in lines] == golden[1]

    tensors = {name: tensor.clone() for name, tensor in load_file(golden[0]).items()}
    tensors["generated_ids"] += 1
    save_file(tensors, other := tmp_path / "other.safetensors")
    assert_passes(check(model, cached(model, tmp_path, None), other))
    with pytest.raises(api.Error, match="golden dump"):
        check(model, cached(model, tmp_path, None))


@pytest.mark.parametrize("name", FORMATS)
def test_healthy_quantized_engine_passes(model, tmp_path, name):
    linear = quantize(model, name, tmp_path / "weights", prompt(40, seed=5))
    dump = served(model, tmp_path / "dump", linear=linear)
    result = check(model, dump, weights=tmp_path / "weights", max_error=1)
    assert_passes(result)
    assert "replayed with the checkpoint's 21" in result.text
    if name == "fp8":
        assert check(model, dump).exit_code == 3
        assert_passes(check(model, dump, precision="fp8"))


@pytest.mark.parametrize(
    ("name", "which", "cause", "scale"),
    [
        ("fp8", True, "scale", "weight_scale "),
        ("nvfp4", True, "scale", "weight_scale_2"),
        ("nvfp4", "blocks", "quantization", "weight_scale "),
    ],
)
def test_lost_scale_is_found(model, tmp_path, name, which, cause, scale):
    module = "model.layers.1.mlp.down_proj"
    linear = quantize(model, name, tmp_path / "weights", prompt(40, seed=5), {module: which})
    result = check(
        model, served(model, tmp_path / "d", linear=linear), weights=tmp_path / "weights"
    )
    assert only_fault(result, module, cause)["proven"]
    assert scale in result.text


def test_weights_are_found_under_the_prefixes_that_transformers_saves(pipelines, tmp_path):
    folder = pipelines("qwen").reference
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert not set(load_file(folder / "model.safetensors")) <= set(model.state_dict())
    inputs = {"input_ids": torch.tensor([prompt(9)])}
    with api.record(model, tmp_path / "run.trace"), torch.no_grad():
        model(**inputs, use_cache=False)
    assert_passes(check(model, tmp_path / "run.trace", weights=folder))


def test_lost_scale_in_caches_is_blamed_on_its_branch(model, tmp_path, golden):
    lost = {"model.layers.1.mlp.down_proj": True}
    linear = quantize(model, "fp8", tmp_path / "weights", prompt(40, seed=5), lost)
    dump = cached(model, tmp_path, golden[1], linear=linear)
    result = check(model, dump, golden[0], weights=tmp_path / "weights")
    assert "too large" in only_fault(result, "model.layers.1.mlp", "scale")["summary"]


@pytest.mark.parametrize("scale", ["weight_scale", "input_scale"])
def test_checkpoint_does_not_set_its_own_floor(model, tmp_path, scale):
    module = "model.layers.1.self_attn.o_proj"
    edit = lambda tensors: tensors[f"{module}.{scale}"].div_(64)  # noqa: E731
    linear = quantize(model, "fp8", tmp_path / "weights", prompt(40, seed=5), edit=edit)
    result = check(
        model, served(model, tmp_path / "d", linear=linear), weights=tmp_path / "weights"
    )
    assert result.exit_code == 1
    assert [module] in [f["modules"] for f in result.data["faults"] if f["cause"] == "quantization"]


@pytest.mark.parametrize("kind", ["Qwen3", "Gemma2", "Mixtral"])
def test_recorded_generation_passes(tmp_path, kind):
    reference = llama(kind=kind, pad_token_id=0)
    engine = copy.deepcopy(reference).bfloat16()
    engine.set_attn_implementation("eager")
    ids = torch.tensor([PROMPTS[0], [0] * 8 + PROMPTS[1]])
    with api.record(engine, tmp_path / "run"):
        engine.generate(
            ids, attention_mask=(ids != 0).long(), max_new_tokens=3, output_hidden_states=True
        )
    assert "forward" not in vars(engine)
    result = check(reference, tmp_path / "run")
    assert_passes(result)
    assert result.data["coverage"]["steps"] == 2


PORT = """
import torch
from testkit import engines

class Port(torch.nn.Module):
    def __init__(self, **settings):
        super().__init__()
        engine = engines.Engine(engines.llama(), **settings)
        self.table, self.last = engine.model.embed_tokens, engine.model.norm
        self.head = engine.logits_processor
        for index, layer in enumerate(engine.model.layers):
            setattr(self, "abc"[index], layer)

    def forward(self, tokens):
        rows, length = tokens.shape
        positions = torch.arange(length).repeat(rows)
        batch = engines.Batch(tokens, positions, None, [(i, length) for i in range(rows)], True)
        x, residual = self.table(tokens.flatten()), None
        for layer in (self.a, self.b, self.c):
            x, residual = layer(x, residual, batch)
        return self.head(self.last(x, residual)[0], batch).unflatten(0, (rows, length))

def build():
    return Port(faults=FAULTS)
"""


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({}, []),
        ({"scale": 1}, [(["model.layers.1.self_attn"], "scale")]),
        (
            {"weights": 0, "activation": 2},
            [
                (["model.layers.0.mlp.down_proj"], "unknown"),
                (["model.layers.2.mlp.act_fn"], "activation"),
            ],
        ),
    ],
)
def test_pytorch_port_with_other_names(model, tmp_path, faults, expected):
    (tmp_path / "port.py").write_text(PORT.replace("FAULTS", repr(faults)))
    save_file({"input_ids": torch.tensor([prompt(17), prompt(17, 4)])}, tmp_path / "ids")
    result = check(model, f"{tmp_path}/port.py:build", tmp_path / "ids")
    assert result.exit_code == bool(faults), result.text
    assert [(f["modules"], f["cause"]) for f in result.data["faults"]] == expected, result.text


def test_encoder_with_padding(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 160}
    config = transformers.BertConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    reference = transformers.BertModel(config).eval()
    port, ids = (
        copy.deepcopy(reference).half(),
        torch.tensor([prompt(12), [*prompt(8), 0, 0, 0, 0]]),
    )
    port.encoder.layer[1].output.dense.bias.data += 0.3
    with api.record(port, tmp_path / "run"):
        port(input_ids=ids, attention_mask=(ids != 0).long())
    only_fault(check(reference, tmp_path / "run"), "encoder.layer.1.output.dense", "offset")
