"""Faults in the code of norms, activations, embeddings, routers and the output head."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from testkit.corpus.fault import kind, or_parents
from testkit.corpus.survey import Survey, parent
from testkit.corpus.workbench import Workbench

_TANH_GELUS = "NewGELUActivation|GELUTanh"


def _norms(survey: Survey) -> list[str]:
    return survey.of_class(r".*Norm(2d)?")


def _or_folded_convolution(survey: Survey, paths: list[str]) -> list[list[str]]:
    """Exporters fold a BatchNorm into the convolution before it."""
    folded = [p for p in survey.of_class("Conv2d") if survey.following(p) in paths]
    is_batch_norm = isinstance(survey.modules[paths[0]], nn.BatchNorm2d)
    return [paths, folded] if is_batch_norm else [paths]


def _activations(survey: Survey) -> list[str]:
    return survey.of_class(f"{_TANH_GELUS}|GELUActivation|SiLUActivation|ReLU")


def _scaled_embeddings(survey: Survey) -> list[str]:
    return [p for p, module in survey.modules.items() if getattr(module, "embed_scale", 1) != 1]


def _capped_heads(survey: Survey) -> list[str]:
    return [""] if getattr(survey.model.config, "final_logit_softcapping", None) else []


def routers(survey: Survey) -> list[str]:
    return survey.of_class(".*Router")


def _set_epsilon(norm: nn.Module, epsilon: float) -> None:
    setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", epsilon)


@kind("code", "epsilon", _norms, _or_folded_convolution)
def epsilon_large(bench: Workbench, path: str, _: object) -> None:
    """The norm's epsilon is 1e-3."""
    _set_epsilon(bench.module(path), 1e-3)


@kind("code", "epsilon", _norms, _or_folded_convolution, common=True)
def epsilon_near(bench: Workbench, path: str, _: object) -> None:
    """The norm's epsilon is 1e-4."""
    _set_epsilon(bench.module(path), 1e-4)


@kind("code", "activation", lambda survey: survey.of_class(f"{_TANH_GELUS}|GELUActivation"))
def gelu_variant(bench: Workbench, path: str, _: object) -> None:
    """GELU's tanh approximation and its exact form are exchanged."""
    module = bench.module(path)
    is_exact = type(module).__name__ == "GELUActivation"
    module.forward = partial(functional.gelu, approximate="tanh" if is_exact else "none")


@kind("code", "activation", _activations, common=True)
def activation_replaced(bench: Workbench, path: str, _: object) -> None:
    """GELU stands in for SiLU or ReLU, or ReLU for GELU."""
    module = bench.module(path)
    module.forward = functional.relu if "GELU" in type(module).__name__ else functional.gelu


@kind("code", "activation", _activations, common=True)
def activation_similar(bench: Workbench, path: str, _: object) -> None:
    """Leaky ReLU stands in for ReLU, or x * sigmoid(1.702 x) for GELU or SiLU."""
    module = bench.module(path)
    is_relu = isinstance(module, nn.ReLU)
    module.forward = functional.leaky_relu if is_relu else lambda x: x * torch.sigmoid(1.702 * x)


@kind("code", "scale", _scaled_embeddings)
def embedding_unscaled(bench: Workbench, path: str, _: object) -> None:
    """The embeddings are not multiplied by the root of the hidden size."""
    embedding = bench.module(path)
    embedding.forward = partial(nn.Embedding.forward, embedding)


@kind("code", "softcap", _capped_heads)
def logit_softcap_dropped(bench: Workbench, *_: object) -> None:
    """The logits are not capped."""
    bench.model.config.final_logit_softcapping = None


@kind("code", "routing", routers)
def one_expert_too_few(bench: Workbench, path: str, _: object) -> None:
    """The router picks one expert fewer than it should."""
    bench.module(path).top_k -= 1


@kind("code", "routing", routers)
def routing_unnormalised(bench: Workbench, path: str, _: object) -> None:
    """The weights of the chosen experts are not made to sum to one."""

    def unnormalise(_: nn.Module, __: object, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, _weights, chosen = output
        return logits, logits.float().softmax(dim=-1).gather(-1, chosen), chosen

    bench.module(path).register_forward_hook(unnormalise)


def _or_experts(survey: Survey, paths: list[str]) -> list[list[str]]:
    return [*or_parents(survey, paths), [f"{parent(path)}.experts" for path in paths]]


@kind("code", "routing", routers, _or_experts)
def expert_index_shifted(bench: Workbench, path: str, _: object) -> None:
    """Tokens go to the expert after the one that the router chose."""

    def shift(router: nn.Module, _: object, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, weights, chosen = output
        return logits, weights, (chosen + 1) % router.num_experts

    bench.module(path).register_forward_hook(shift)


@kind("code", "scale", lambda survey: survey.of_class(".*Experts"), or_parents)
def routed_output_scaled(bench: Workbench, path: str, _: object) -> None:
    """The experts' output is multiplied by 2.5."""
    bench.module(path).register_forward_hook(lambda _, __, output: output * 2.5)
