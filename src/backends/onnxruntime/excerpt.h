// Cuts a graph down to the few nodes that still show a failure.
//
// The nodes are in an order in which they can run. Bisection finds the shortest start of that list
// that fails, then the shortest end of what is left, with the CPU supplying the values that the
// dropped nodes made. Only a part that was seen to fail is kept, so a failure that is not monotonic
// costs nodes, never truth.
#pragma once
#include <functional>
#include <optional>
#include <vector>

#include "backends/onnxruntime/ort.h"
#include "graph/flow.h"

namespace driftline {

// Some nodes of a graph, and their inputs in each call of one session.
struct Excerpt {
  onnx::Model model;
  std::vector<TensorMap> calls;

  // The last node that does more than move elements.
  [[nodiscard]] const onnx::Node& main_node() const;
  [[nodiscard]] std::vector<std::string> labels() const;
  [[nodiscard]] std::vector<std::string> output_names() const;
};

class Cutter {
 public:
  // Borrows `cpu` and `model`.
  Cutter(Ort& cpu, const onnx::Model& model) : cpu_(cpu), flow_(model) {}

  // `calls` feed the whole model. Empty if the CPU cannot make what the nodes read.
  std::optional<Excerpt> cut(const std::vector<int>& nodes, const std::vector<TensorMap>& calls);

  // Of a model that fails as a whole.
  std::vector<int> shrink(const std::vector<TensorMap>& calls,
                          const std::function<bool(const Excerpt&)>& fails);

 private:
  TensorMap values_of(const std::vector<std::string>& names, TensorMap feeds);

  Ort& cpu_;
  onnx::Flow flow_;
};

}  // namespace driftline
