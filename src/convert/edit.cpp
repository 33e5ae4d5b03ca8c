#include "convert/edit.h"

#include <algorithm>
#include <ranges>

namespace driftline {

using onnx::Node;

onnx::Attribute integer_attribute(const std::string& name, std::int64_t value) {
  return {.name = name, .kind = onnx::Attribute::kInt, .integer = value};
}

Editor::Editor(onnx::Model& model) : model_(model) { reserve(model.graph); }

void Editor::reserve(const onnx::Graph& graph) {
  for (const auto& [name, constant] : graph.constants) names_.insert(name);
  for (const onnx::Port& input : graph.inputs) names_.insert(input.name);
  for (const Node& node : graph.nodes) {
    names_.insert(node.name);
    names_.insert(node.outputs.begin(), node.outputs.end());
    for (const onnx::Attribute& attribute : node.attributes) {
      if (attribute.graph) reserve(*attribute.graph);
    }
  }
}

std::string Editor::fresh(const std::string& wanted) {
  std::string name = wanted;
  for (int count = 2; !names_.insert(name).second; ++count)
    name = wanted + "_" + std::to_string(count);
  return name;
}

std::string Editor::constant(const std::string& name, onnx::Constant value) {
  return model_.graph.constants.emplace(fresh(name), std::move(value)).first->first;
}

std::string Editor::constant(const std::string& name, DType dtype, Shape shape,
                             const std::vector<double>& values) {
  return constant(name, onnx::Constant::from(make_tensor(dtype, std::move(shape), values)));
}

std::string Editor::add(std::vector<Node>& nodes, const Node& owner, const std::string& op,
                        std::vector<std::string> inputs, std::vector<onnx::Attribute> attributes) {
  std::string name = fresh(owner.label() + "_" + op);
  nodes.push_back({.name = name,
                   .op = op,
                   .inputs = std::move(inputs),
                   .outputs = {name},
                   .attributes = std::move(attributes),
                   .scope = owner.scope});
  return name;
}

std::string Editor::cast(std::vector<Node>& nodes, const Node& owner, const std::string& value,
                         int type) {
  return add(nodes, owner, "Cast", {value}, {integer_attribute("to", type)});
}

std::string Editor::reduce(std::vector<Node>& nodes, const Node& owner, const std::string& op,
                           const std::string& value, std::optional<std::int64_t> axis) {
  constexpr int kIntegers = 7;
  constexpr int kAxesAsInput = 18;
  std::vector<std::string> inputs{value};
  std::vector attributes{integer_attribute("keepdims", 0)};
  if (axis && model_.opsets[""] >= kAxesAsInput) {
    inputs.push_back(constant(value + "_axes", DType::i64, {1}, {static_cast<double>(*axis)}));
  } else if (axis) {
    attributes.push_back({.name = "axes", .kind = kIntegers, .integers = {*axis}});
  }
  return add(nodes, owner, op, inputs, attributes);
}

void Editor::make_contrib(Node& node) {
  node.domain = "com.microsoft";
  model_.opsets.emplace(node.domain, 1);
}

void edit_subgraphs(Node& node, const std::function<void(onnx::Graph&)>& edit) {
  for (onnx::Attribute& attribute : node.attributes) {
    if (!attribute.graph) continue;
    const auto copy = std::make_shared<onnx::Graph>(*attribute.graph);
    edit(*copy);
    attribute.graph = copy;
  }
}

void remove_unused(onnx::Graph& graph) {
  std::unordered_set<std::string> needed;
  for (const onnx::Port& output : graph.outputs) needed.insert(output.name);
  std::vector<Node> kept;
  for (Node& node : std::views::reverse(graph.nodes)) {
    if (std::ranges::none_of(node.outputs, [&](const auto& name) { return needed.contains(name); }))
      continue;
    edit_subgraphs(node, remove_unused);
    for (std::string& name : node.reads()) needed.insert(std::move(name));
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
  std::erase_if(graph.constants, [&](const auto& item) { return !needed.contains(item.first); });
}

}  // namespace driftline
