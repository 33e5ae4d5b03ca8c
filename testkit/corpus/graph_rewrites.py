"""Changes to an fp32 graph that leave its function alone: fusions and control flow."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper
from onnxruntime.transformers.optimizer import optimize_by_fusion

from testkit.corpus.graph import Graph, NotApplicableError
from testkit.corpus.survey import Survey, parent


def _fuse_qkv(graph: Graph, _: Survey) -> None:
    readers = defaultdict(list)
    for node in graph.nodes:
        if node.op_type == "MatMul" and graph.has_array(node.input[1]):
            readers[node.input[0]].append(node)
    triples = [nodes for nodes in readers.values() if len(nodes) == 3]
    if not triples:
        raise NotApplicableError("no three projections of one tensor")
    for nodes in triples:
        weights = [graph.array(node.input[1]) for node in nodes]
        outputs = [node.output[0] for node in nodes]
        joined = graph.constant(np.concatenate(weights, axis=1))
        graph.remove(nodes[1:])
        nodes[0].input[1] = joined
        sizes = graph.integers(*(weight.shape[1] for weight in weights))
        graph.append(nodes[0], "Split", sizes, axis=-1).output[:] = outputs


def _optimize(graph: Graph, survey: Survey) -> None:
    """Whatever fusions ONNX Runtime's transformers optimizer finds."""
    if not survey.attention:
        raise NotApplicableError("not a transformer")
    optimizer = optimize_by_fusion(graph.model, "bert")
    optimizer.topological_sort(is_deterministic=True)
    graph.model = optimizer.model


def last_mlp(survey: Survey) -> str:
    """The module that holds the last MLP and nothing else."""
    paths = [parent(narrowing) for _, narrowing in survey.mlps()]
    if not paths or not paths[-1].endswith(".mlp"):
        raise NotApplicableError("no MLP module")
    return paths[-1]


def _mlp_span(graph: Graph, survey: Survey) -> tuple[list[NodeProto], str, str]:
    """The last MLP's nodes, its input and its output."""
    prefix = f"{last_mlp(survey)}."
    nodes = [node for node in graph.nodes if f"{graph.module_of(node)}.".startswith(prefix)]
    if any(node.op_type == "Reshape" for node in nodes):
        raise NotApplicableError("the MLP depends on the batch size")
    source = next(node.input[0] for node in nodes if node.op_type == "MatMul")
    return nodes, source, nodes[-1].output[0]


def _copy(graph: Graph, nodes: list[NodeProto], names: dict[str, str]) -> list[NodeProto]:
    """Copies of the nodes with new output names, which are added to `names`."""
    copies = []
    for node in nodes:
        names |= {name: graph.new_name() for name in node.output}
        copy = NodeProto()
        copy.CopyFrom(node)
        copy.name = f"{node.name}_{names[node.output[0]]}"
        copy.input[:] = [names.get(name, name) for name in node.input]
        copy.output[:] = [names[name] for name in node.output]
        copies.append(copy)
    return copies


def _value(name: str, element: int = TensorProto.FLOAT, scalar: bool = False) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element, [] if scalar else None)


def _wrap_in_if(graph: Graph, survey: Survey) -> None:
    """One branch for a single token and one for several, as merged decoders have."""
    nodes, source, result = _mlp_span(graph, survey)
    branches = {}
    for branch in ("then_branch", "else_branch"):
        names: dict[str, str] = {}
        copies = _copy(graph, nodes, names)
        branches[branch] = helper.make_graph(copies, branch, [], [_value(names[result])])
    last = nodes[-1]
    length = graph.insert(last, "Shape", [source], start=1, end=2).output[0]
    several = graph.insert(last, "Greater", [length, graph.integers(1)]).output[0]
    graph.remove(nodes[:-1])
    last.CopyFrom(helper.make_node("If", [several], [result], "If_0", **branches))


def _wrap_in_loop(graph: Graph, survey: Survey) -> None:
    """One iteration for each row of the batch."""
    nodes, source, result = _mlp_span(graph, survey)
    index, go, go_on, row = (graph.new_name() for _ in range(4))
    names = {source: row}
    steps = [
        helper.make_node("Identity", [go], [go_on]),
        helper.make_node("Gather", [source, index], [row], axis=0),
        *_copy(graph, nodes, names),
    ]
    body = helper.make_graph(
        steps,
        "body",
        [_value(index, TensorProto.INT64, True), _value(go, TensorProto.BOOL, True)],
        [_value(go_on, TensorProto.BOOL, True), _value(names[result])],
    )
    last = nodes[-1]
    batch = graph.insert(last, "Shape", [source], end=1).output[0]
    count = graph.insert(last, "Squeeze", [batch]).output[0]
    always = graph.constant(np.array(True))
    graph.remove(nodes[:-1])
    last.CopyFrom(helper.make_node("Loop", [count, always], [result], "Loop_0", body=body))


GRAPH_REWRITES: dict[str, Callable[[Graph, Survey], None]] = {
    "fused-qkv": _fuse_qkv,
    "optimizer": _optimize,
    "if-body": _wrap_in_if,
    "loop-body": _wrap_in_loop,
}
