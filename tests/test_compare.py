"""`compare` on runs of a small Llama, and on the corner cases of single tensors."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from dumps import write_trace

FAULTY = "model.layers.2.mlp.down_proj"
VALUES = np.random.default_rng(0).standard_normal((8, 64)).astype(np.float32)


def run_llama(dtype=torch.float32, fault=None, prompt_seed=0):
    """Every module's output, in execution order. `fault` changes that of FAULTY."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=200,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=11,
        num_attention_heads=4,
        initializer_range=0.05,
    )
    model = LlamaForCausalLM(config).eval().to(dtype)
    outputs = {}
    if fault:
        model.get_submodule(FAULTY).register_forward_hook(lambda _, __, output: fault(output))
    for name, module in model.named_modules():

        def keep(_, __, output, name=name):
            first = output[0] if isinstance(output, tuple) else output
            if isinstance(first, torch.Tensor):
                outputs[name] = first.clone()

        module.register_forward_hook(keep)
    torch.manual_seed(prompt_seed)
    with torch.no_grad():
        model(torch.randint(200, (2, 12)))
    return outputs


def widened(tensors):
    return {name: tensor.float().numpy() for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def reference():
    return run_llama()


@pytest.fixture
def compare(driftline, tmp_path):
    """Compares two dicts of arrays as npz files, or two lists of records as traces."""

    def save(name, run):
        if isinstance(run, list):
            return write_trace(tmp_path / name, run)
        np.savez(tmp_path / name, **run)
        return tmp_path / f"{name}.npz"

    return lambda a, b, *options: driftline("compare", save("a", a), save("b", b), *options)


def only_fault(result):
    assert result.returncode == 1, result.stdout
    (fault,) = result.json["faults"]
    return fault


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("last_only", [False, True])
def test_healthy_runs_pass_even_when_widened(compare, reference, dtype, last_only):
    candidate = widened(run_llama(dtype))
    if last_only:
        candidate = {"lm_head": candidate["lm_head"]}
    result = compare(widened(reference), candidate)
    assert result.returncode == 0, result.stdout
    assert result.json["coverage"]["compared"] == len(candidate)
    assert "weaker evidence" in result.stdout


@pytest.mark.parametrize(
    ("dtype", "fault", "cause"),
    [
        (torch.float32, lambda x: x * 1.001, "scale"),
        (torch.float32, lambda x: x + 1e-3, "unknown"),
        (torch.float32, lambda x: x.flip(-1), "layout"),
        (torch.float16, lambda x: x * 1.1, "scale"),
        (torch.float16, lambda x: x * 1e4 * 1e4, "overflow"),
        (torch.bfloat16, lambda x: x * 1.25, "scale"),
        (torch.bfloat16, torch.zeros_like, "zeros"),
    ],
)
def test_a_fault_is_located_in_name_sorted_files(
    driftline, tmp_path, reference, dtype, fault, cause
):
    save_file(reference, tmp_path / "a")
    save_file(run_llama(dtype, fault), tmp_path / "b")
    result = driftline("compare", tmp_path / "a", tmp_path / "b")
    found = only_fault(result)
    assert (found["modules"], found["cause"], found["proven"]) == ([FAULTY], cause, False)
    assert "guessed from the names" in result.stdout


def test_a_small_jump_is_a_doubt(compare, reference):
    noisy = run_llama(fault=lambda x: x + 4e-5 * x.std() * torch.randn_like(x))
    names = list(reference)[: list(reference).index(FAULTY) + 1]
    result = compare(widened(reference), widened({name: noisy[name] for name in names}))
    assert result.returncode == 3
    assert FAULTY in result.json["headline"]


def test_another_prompt_is_incomparable(compare, reference):
    runs = [widened(run) for run in (reference, run_llama(prompt_seed=1))]
    result = compare(*runs)
    assert (result.returncode, result.json["faults"]) == (3, [])


def test_other_inputs_are_named(compare):
    result = compare({"y": VALUES, "input_ids": [1, 2]}, {"y": -VALUES, "input_ids": [1, 3]})
    assert result.returncode == 3
    assert "different inputs: input_ids" in result.stdout


@pytest.mark.parametrize("fault", [None, lambda x: x * 1.01, lambda x: x.flip(-1) * 9])
def test_opaque_names_pair_by_value(compare, reference, fault):
    tensors = widened(run_llama(torch.float64, fault))
    candidate = {f"__mye{i * 7919 % 1000}": tensor for i, tensor in enumerate(tensors.values())}
    result = compare(widened(reference), candidate)
    if fault:
        assert only_fault(result)["modules"] == [FAULTY]
    else:
        assert result.returncode == 0
        assert result.json["coverage"]["compared"] == len(reference)


@pytest.mark.parametrize("fault", [None, lambda x: x * 1.01, lambda x: x.flip(-1)])
def test_module_outputs_pair_with_node_outputs(compare, reference, fault):
    modules = [{"name": n, "module": n, "tensor": t} for n, t in widened(reference).items()]
    nodes = []
    for name, tensor in widened(run_llama(torch.float64, fault)).items():
        for step in (tensor[..., :3], np.sin(50 * tensor), tensor):
            nodes.append({"name": f"val_{len(nodes)}", "module": name, "tensor": step})
    result = compare(modules, nodes)
    assert "val_0 (only in the candidate)" in result.json["coverage"]["unmatched"]
    if fault:
        assert only_fault(result)["modules"] == [FAULTY]
    else:
        assert result.returncode == 0


def test_a_folded_module_is_not_blamed(compare):
    names = ["conv", "norm", "head"]
    modules = zip(names, [VALUES, VALUES * 3 + 1, VALUES**2], strict=True)
    result = compare(
        [{"name": name, "module": name, "tensor": tensor} for name, tensor in modules],
        [
            {"name": "fused", "module": "conv", "tensor": VALUES * 3 + 1},
            {"name": "y", "module": "head", "tensor": VALUES**2 * 2},
        ],
    )
    assert only_fault(result)["modules"] == ["head"]


def test_a_side_output_does_not_vouch_for_its_module(compare):
    def run(prefix, factor):
        outputs = [("attn.o", VALUES * factor), ("attn", VALUES * factor), ("attn", VALUES[0])]
        return [
            {"name": f"{prefix}{i}", "module": module, "tensor": tensor}
            for i, (module, tensor) in enumerate(outputs)
        ]

    assert only_fault(compare(run("a", 1), run("b", 1.1)))["modules"] == ["attn.o"]


def test_blame_goes_where_values_stop_matching(compare):
    x, y, z, noise = np.split(VALUES, 4)
    result = compare(
        {"x": x, "y": y, "z": z}, {"t0": x, "t1": noise, "t2": x[0], "t3": z + noise / 10}
    )
    assert only_fault(result)["modules"] == ["y"]


def test_streams_steps_and_ranks_stay_apart(compare):
    def run(factor):
        places = [(s, t, r) for s in ("target", "draft") for t in (0, 1, 2) for r in (0, 1)]
        return [
            {
                "name": "x",
                "stream": stream,
                "step": step,
                "rank": rank,
                "tensor": VALUES * (factor if stream == "draft" and step and rank else 1),
            }
            for stream, step, rank in places
        ]

    fault = only_fault(compare(run(1), run(2)))
    assert (fault["stream"], fault["step"]) == ("draft", 1)
    assert fault["parameters"] == {"rank": 1, "factor": pytest.approx(2)}


def test_streams_on_one_side_only(compare):
    result = compare([{"name": "x", "tensor": VALUES, "stream": "draft"}], {"x": VALUES})
    assert result.returncode == 3
    assert "only the reference is split into streams" in result.stdout


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


CAUSAL = np.tri(8, 64, dtype=bool)
IDS = np.arange(100) + 2**60


@pytest.mark.parametrize(
    ("a", "b", "code"),
    [
        pytest.param(IDS, IDS, 0, id="equal integers"),
        pytest.param(IDS, changed(IDS, 5, IDS[5] + 1), 1, id="integers off by one"),
        pytest.param(CAUSAL, changed(CAUSAL, (0, 9), True), 1, id="booleans"),
        pytest.param(np.arange(9), np.arange(9, dtype=np.int32), 0, id="narrower integers"),
        pytest.param(VALUES, VALUES[None], 0, id="batch axis"),
        pytest.param(VALUES, VALUES.T, 0, id="transposed"),
        pytest.param(VALUES, VALUES.T * 2, 3, id="transposed and different"),
        pytest.param(VALUES, VALUES[:4], 3, id="other size"),
        pytest.param(VALUES[:0], VALUES[:0], 3, id="empty"),
        pytest.param(VALUES * 1e-7, (VALUES * 1e-7).astype(np.float16), 0, id="subnormal"),
        pytest.param(VALUES * 1e30, VALUES * 2e30, 1, id="huge"),
        pytest.param(VALUES * 1e-30, VALUES * 2e-30, 1, id="tiny"),
        pytest.param(VALUES * 0, VALUES * 1e-30, 3, id="zeros against tiny"),
        pytest.param(VALUES * 0, VALUES, 1, id="zeros against values"),
        pytest.param(VALUES, changed(VALUES, (3, 3), np.nan), 1, id="one NaN"),
        pytest.param(VALUES * np.nan, VALUES * np.nan, 3, id="only NaN"),
        pytest.param(
            np.where(CAUSAL, VALUES, -np.inf), np.where(CAUSAL, VALUES, -1e4), 0, id="other fill"
        ),
        pytest.param(
            np.where(CAUSAL, VALUES, -3e38), np.where(CAUSAL, -VALUES, -3e38), 1, id="under a fill"
        ),
        pytest.param(
            np.where(CAUSAL, 0, -3e38), np.where(CAUSAL[::-1], 0, -3e38), 1, id="other mask"
        ),
    ],
)
def test_one_pair(compare, a, b, code):
    result = compare({"x": a}, {"x": b})
    assert result.returncode == code, result.stdout


def test_one_bad_element_is_not_averaged_away(compare):
    values = np.tile(VALUES, (2048, 1)).astype(np.float16)
    assert compare({"x": values}, {"x": changed(values, (77, 7), 5)}).returncode == 1


def test_padded_positions_do_not_count(compare):
    mask, hidden = np.array([[1, 1, 1, 1], [0, 0, 1, 1]]), VALUES.reshape(2, 4, 64)
    for token, code in [(1, 0), (2, 1)]:
        candidate = {"attention_mask": mask, "y": changed(hidden, (1, token), 0)}
        assert compare({"attention_mask": mask, "y": hidden}, candidate).returncode == code


@pytest.mark.parametrize(("finish", "code"), [(np.tanh, 3), (np.negative, 1)])
def test_an_overflow_is_a_fault_unless_it_is_absorbed(compare, finish, code):
    def run(x):
        with np.errstate(over="ignore"):
            return {"x": x, "cube": x**3, "half": x**3 / 2, "y": finish(x**3 / 2)}

    x = changed(VALUES, (0, 0), 45)
    assert compare(run(x), run(x.astype(np.float16))).returncode == code


def test_a_flipped_near_tie_is_a_doubt(compare):
    ids = VALUES.argmax(-1)
    candidate = {"logits": VALUES.astype(np.float16), "ids": changed(ids, 0, ids[0] + 1)}
    assert compare({"logits": VALUES, "ids": ids}, candidate).returncode == 3


def test_hidden_narrow_arithmetic_must_be_declared(compare):
    weight = VALUES.T @ VALUES
    runs = {"y": VALUES @ weight}, {"y": VALUES.astype(np.float16).astype(np.float32) @ weight}
    unsure = compare(*runs)
    assert unsure.returncode == 3
    assert "--precision fp16" in unsure.stdout
    assert compare(*runs, "--precision", "fp16").returncode == 0


def test_runs_that_end_unpaired_do_not_pass(compare):
    result = compare({"x": VALUES, "y": VALUES[0]}, {"x": VALUES, "z": VALUES[:2]})
    assert result.returncode == 3
    assert result.json["coverage"]["unmatched"] == [
        "y (only in the reference)",
        "z (only in the candidate)",
    ]


def test_statistics_match_numpy_on_any_thread_count(compare):
    a = np.random.default_rng(1).standard_normal(5_000_001).astype(np.float32)
    b = a.astype(np.float16)
    one, three = (compare({"x": a}, {"x": b}, "--threads", n).json for n in (1, 3))
    assert one == three
    (row,) = one["tensors"]
    error = b.astype(np.float64) - a
    assert row["max_abs"] == np.abs(error).max()
    expected = np.linalg.norm(error) / np.linalg.norm(a.astype(np.float64))
    assert row["relative_l2"] == pytest.approx(expected, rel=1e-10)
