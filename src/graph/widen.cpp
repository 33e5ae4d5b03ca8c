// widen_floats of lower.h.
#include <algorithm>
#include <utility>

#include "graph/lower.h"
#include "graph/operators.h"

namespace driftline::onnx {
namespace {

using NarrowTypes = std::map<std::string, int>;

Node cast(const std::string& from, const std::string& to, int type) {
  Node node{.op = "Cast", .inputs = {from}, .outputs = {to}};
  node.set_integer("to", type);
  return node;
}

// The narrow type of the node's outputs, or 0; its type attributes are widened on the way.
int widen_node(Node& node, const NarrowTypes& narrow) {
  int type = 0;
  const std::size_t first = node.op == "CastLike" ? 1 : 0;
  for (std::size_t i = first; i < node.inputs.size(); ++i) {
    if (const auto found = narrow.find(node.inputs[i]); found != narrow.end()) type = found->second;
  }
  const bool gives_no_float =
      is_one_of(node, {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN",
                       "IsInf", "ArgMax", "ArgMin", "NonZero", "QuantizeLinear"});
  if (gives_no_float || reads_only_shape(node)) type = 0;
  for (Attribute& attribute : node.attributes) {
    if (attribute.name == "to" || attribute.name == "dtype") type = 0;
    const bool names_type = attribute.name == "to" || attribute.name == "dtype" ||
                            attribute.name == "output_dtype" || attribute.name == "stash_type" ||
                            attribute.name == "softmax_precision";
    if (names_type && is_narrow_float(static_cast<int>(attribute.integer))) {
      type = static_cast<int>(std::exchange(attribute.integer, element::kFloat));
    }
    if (attribute.constant && is_narrow_float(attribute.constant->type)) {
      type = attribute.constant->type;
      attribute.constant =
          Constant::from(converted(attribute.constant->tensor().value(), DType::f32));
    }
  }
  return type;
}

void widen_graph(Graph& graph, bool round_outputs, NarrowTypes& narrow) {
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (auto& [name, constant] : std::exchange(graph.constants, {})) {
    const bool widened = is_narrow_float(constant.type);
    if (widened) {
      narrow[name] = constant.type;
      graph.nodes.push_back(cast(stored_name(name), name, element::kFloat));
    }
    graph.constants[widened ? stored_name(name) : name] = std::move(constant);
  }
  for (auto* ports : {&graph.inputs, &graph.outputs}) {
    for (Port& port : *ports) {
      if (is_narrow_float(port.type)) narrow[port.name] = std::exchange(port.type, element::kFloat);
    }
  }
  for (Node& node : nodes) {
    for (Attribute& attribute : node.attributes) {
      if (!attribute.graph) continue;
      Graph body = *attribute.graph;
      widen_graph(body, round_outputs, narrow);
      attribute.graph = std::make_shared<Graph>(std::move(body));
    }
    const int type = widen_node(node, narrow);
    const std::string first = node.outputs[0];
    for (std::size_t i = 0; type != 0 && i < (node.op == "TopK" ? 1 : node.outputs.size()); ++i) {
      if (!node.outputs[i].empty()) narrow[node.outputs[i]] = type;
    }
    const bool rounds = round_outputs && type != 0 &&
                        (node.op == "Cast" || !is_data_movement(node)) &&
                        node.op.find("Sequence") == std::string::npos;
    if (rounds) node.outputs[0] = first + " (exact)";
    graph.nodes.push_back(std::move(node));
    if (rounds) {
      graph.nodes.push_back(cast(first + " (exact)", stored_name(first), type));
      graph.nodes.push_back(cast(stored_name(first), first, element::kFloat));
    }
  }
}

bool is_quantized(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return quantizes_activations(node) ||
           is_one_of(node, {"DequantizeLinear", "MatMulNBits", "MatMulBnb4", "GatherBlockQuantized",
                            "QMoE"}) ||
           std::ranges::any_of(node.attributes, [](const Attribute& attribute) {
             return attribute.graph && is_quantized(*attribute.graph);
           });
  });
}

}  // namespace

std::map<std::string, int> widen_floats(Model& model, bool round_outputs) {
  NarrowTypes narrow;
  widen_graph(model.graph, round_outputs, narrow);
  return narrow;
}

bool is_low_precision(const Model& model) {
  return uses_narrow_floats(model) || is_quantized(model.graph);
}

bool uses_narrow_floats(const Model& model) {
  Model copy = model;
  return !widen_floats(copy).empty();
}

}  // namespace driftline::onnx
