"""Wrong attributes and inputs on the fused operators that `contrib` writes."""

from testkit.corpus.attention_faults import or_mask_builder
from testkit.corpus.fault import kind
from testkit.corpus.graph import Graph, attribute, set_attribute
from testkit.corpus.position_faults import or_rotary, rotating_attention
from testkit.corpus.survey import Survey, parent

_ATTENTION = ("GroupQueryAttention", "Attention", "MultiHeadAttention")


def _attention(survey: Survey) -> list[str]:
    return list(survey.attention)


def _windowed(survey: Survey) -> list[str]:
    return [path for path, attention in survey.attention.items() if attention.reach]


def _bidirectional(survey: Survey) -> list[str]:
    return [path for path, attention in survey.attention.items() if not attention.causal]


def _block_norms(survey: Survey) -> list[str]:
    return [path for path in survey.of_class(".*Norm") if not path.startswith("embeddings")]


def _experts(survey: Survey) -> list[str]:
    return survey.of_class(".*Experts")


def _routers(_: Survey, paths: list[str]) -> list[list[str]]:
    """The operator spans the router and the experts, so the block around them is right too."""
    blocks = [parent(path) for path in paths]
    return [[f"{block}.gate" for block in blocks], blocks]


@kind("contrib", "scale", _attention)
def fused_scale_wrong(graph: Graph, path: str, _: object) -> None:
    """The fused attention scales its scores by 1/8, whatever the head size."""
    set_attribute(graph.nodes_of(path, *_ATTENTION)[0], "scale", 0.125)


@kind("contrib", "mask", _windowed, or_mask_builder)
def fused_window_long(graph: Graph, path: str, _: object) -> None:
    """The fused attention's window is one token too long."""
    node = graph.nodes_of(path, *_ATTENTION)[0]
    set_attribute(node, "local_window_size", attribute(node, "local_window_size") + 1)


@kind("contrib", "mask", _bidirectional, or_mask_builder)
def fused_mask_missing(graph: Graph, path: str, _: object) -> None:
    """The fused attention is given no padding mask."""
    graph.nodes_of(path, *_ATTENTION)[0].input.pop()


@kind("contrib", "softcap", rotating_attention)
def fused_softcap_added(graph: Graph, path: str, _: object) -> None:
    """The fused attention caps its scores at 20, though the reference has no cap."""
    set_attribute(graph.nodes_of(path, *_ATTENTION)[0], "softcap", 20.0)


@kind("contrib", "rope", rotating_attention, or_rotary)
def fused_rope_interleaved(graph: Graph, path: str, _: object) -> None:
    """The fused rotation pairs neighbouring channels, where the reference pairs the halves."""
    for node in graph.nodes_of(path):
        if node.op_type == "RotaryEmbedding":
            set_attribute(node, "interleaved", 1)
        elif attribute(node, "do_rotary"):
            set_attribute(node, "rotary_interleaved", 1)


@kind("contrib", "epsilon", _block_norms)
def fused_epsilon_large(graph: Graph, path: str, _: object) -> None:
    """The fused norm's epsilon is 1e-3."""
    set_attribute(graph.nodes_of(path)[0], "epsilon", 1e-3)


@kind("contrib", "activation", lambda survey: survey.of_class("GELUActivation"))
def fused_gelu_approximate(graph: Graph, path: str, _: object) -> None:
    """FastGelu, the tanh approximation, stands in for BiasGelu."""
    node = graph.nodes_of(path, "BiasGelu")[0]
    node.op_type = "FastGelu"
    node.name = node.name.replace("BiasGelu", "FastGelu")


@kind("contrib", "routing", _experts, _routers)
def fused_routing_unnormalised(graph: Graph, path: str, _: object) -> None:
    """The MoE operator does not make the chosen experts' weights sum to one."""
    set_attribute(graph.nodes_of(path, "MoE")[0], "normalize_routing_weights", 0)


@kind("contrib", "routing", _experts, _routers)
def fused_expert_too_many(graph: Graph, path: str, _: object) -> None:
    """The MoE operator picks one expert more than it should."""
    node = graph.nodes_of(path, "MoE")[0]
    set_attribute(node, "k", attribute(node, "k") + 1)
