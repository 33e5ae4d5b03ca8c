"""Removes every name and all metadata from a graph, except the names of inputs and outputs."""

import onnx

from testkit.corpus.graph import bodies


def strip(model: onnx.ModelProto) -> None:
    names = {value.name: value.name for value in (*model.graph.input, *model.graph.output)}
    names[""] = ""

    def rename(name: str) -> str:
        return names.setdefault(name, f"t{len(names)}")

    for field in ("doc_string", "metadata_props", "producer_name", "producer_version"):
        model.ClearField(field)
    for graph in bodies(model.graph):
        graph.name = "graph"
        graph.ClearField("value_info")
        for node in graph.node:
            node.ClearField("name")
            node.input[:] = map(rename, node.input)
            node.output[:] = map(rename, node.output)
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    attribute.t.ClearField("name")
        values = (*graph.input, *graph.output, *graph.initializer)
        for value in values:
            value.name = rename(value.name)
        for item in (graph, *graph.node, *values):
            item.ClearField("doc_string")
            item.ClearField("metadata_props")
