// What the lowerings use to put several nodes in the place of one.
#pragma once
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/model.h"
#include "support/lists.h"

namespace driftline::onnx {

// Appends the nodes that replace one node. They all keep its name in reports, through `origin`.
class Rewriter {
 public:
  Rewriter(Graph& graph, const Node& replaced) : graph_(graph), replaced_(replaced) {}

  std::string add(const std::string& op, std::vector<std::string> inputs,
                  std::vector<Attribute> attributes = {}) {
    graph_.nodes.push_back({.op = op,
                            .inputs = std::move(inputs),
                            .outputs = {fresh_name()},
                            .attributes = std::move(attributes),
                            .origin = replaced_.label(),
                            .scope = replaced_.scope});
    return graph_.nodes.back().outputs[0];
  }

  std::string constant(DType dtype, Shape shape, const std::vector<double>& values) {
    return constant(make_tensor(dtype, std::move(shape), values));
  }

  std::string constant(const Tensor& tensor) { return constant(Constant::from(tensor)); }

  std::string constant(Constant stored) {
    std::string name = fresh_name();
    graph_.constants[name] = std::move(stored);
    return name;
  }

  std::string integers(const Shape& values) {
    return constant(DType::i64, {std::ssize(values)}, {values.begin(), values.end()});
  }

  std::string as_float(const std::string& name) {
    return add("Cast", {name}, {integer("to", element::kFloat)});
  }

  // Inputs `first` to `first + 2` are codes, scale and zero point.
  std::string dequantized(std::size_t first, std::int64_t axis = 1) {
    return dequantized(replaced_.input(first), replaced_.input(first + 1),
                       replaced_.input(first + 2), axis);
  }

  std::string dequantized(const std::string& codes, const std::string& scale,
                          const std::string& zero, std::int64_t axis) {
    // This one has the axis at any opset.
    return add_contrib("DequantizeLinear", {codes, scale, zero}, {integer("axis", axis)});
  }

  // One of ONNX Runtime's own operators.
  std::string add_contrib(const std::string& op, std::vector<std::string> inputs,
                          std::vector<Attribute> attributes) {
    std::string result = add(op, std::move(inputs), std::move(attributes));
    graph_.nodes.back().domain = "com.microsoft";
    return result;
  }

  // The last node added takes over the replaced node's first output, or all of them.
  void finish() { graph_.nodes.back().outputs[0] = replaced_.outputs[0]; }
  void finish_all() { graph_.nodes.back().outputs = replaced_.outputs; }

  static Attribute integer(const std::string& name, std::int64_t value) {
    return {.name = name, .kind = Attribute::kInt, .integer = value};
  }

 private:
  std::string fresh_name() {
    const std::string& first = replaced_.outputs[0];  // a recurrent node may leave it out
    return (first.empty() ? replaced_.outputs.back() : first) + " (" + replaced_.op + " " +
           std::to_string(++count_) + ")";
  }

  Graph& graph_;
  const Node& replaced_;
  int count_ = 0;
};

inline std::vector<Attribute> attributes_without(const Node& node,
                                                 std::initializer_list<std::string_view> names) {
  std::vector<Attribute> kept = node.attributes;
  std::erase_if(kept, [&](const Attribute& held) { return contains(names, held.name); });
  return kept;
}

}  // namespace driftline::onnx
