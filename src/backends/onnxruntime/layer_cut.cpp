#include "backends/onnxruntime/layer_cut.h"

#include <ranges>
#include <set>
#include <utility>

namespace driftline {
namespace {

// The cache's tensors that are written once, and what they are rearranged from.
std::set<ValueId> written_once(const ReferenceGraph& graph) {
  std::set<ValueId> values;
  for (const ReferenceOutput& output : graph.outputs) {
    if (output.state && output.state->fixed) values.insert(output.value);
  }
  for (const Operation& operation : std::views::reverse(graph.operations)) {
    if (operation.is_data_movement() && values.contains(operation.outputs[0]))
      values.insert(operation.inputs.begin(), operation.inputs.end());
  }
  return values;
}

// Counts each matrix once, at the first product that reads it or a part of it.
class WeightCounter {
 public:
  explicit WeightCounter(const ReferenceGraph& graph)
      : graph_(graph), roots_(graph.values.size(), -1) {}

  std::int64_t new_elements(const Operation& operation) {
    std::int64_t elements = 0;
    for (const ValueId input : operation.inputs) {
      const ValueId root = graph_.values[input].kind == Value::Kind::weight ? input : roots_[input];
      if (root < 0 || graph_.values[root].shape.size() < 2) continue;
      if (operation.is_data_movement() || operation.is({"index"}))
        roots_[operation.outputs[0]] = root;
      if (operation.is_matmul() && counted_.insert(root).second)
        elements += element_count(graph_.values[root].shape);
    }
    return elements;
  }

 private:
  const ReferenceGraph& graph_;
  std::vector<ValueId> roots_;
  std::set<ValueId> counted_;
};

}  // namespace

onnx::LayerCut measure_layers(const ReferenceGraph& graph, const std::string& stack, bool steps) {
  const std::set<ValueId> absent = steps ? written_once(graph) : std::set<ValueId>();
  WeightCounter counter(graph);
  onnx::LayerCut cut;
  std::int64_t total = 0;
  std::string last;
  for (const Operation& operation : graph.operations) {
    const std::int64_t elements =
        absent.contains(operation.outputs[0]) ? 0 : counter.new_elements(operation);
    total += elements;
    if (!operation.module.starts_with(stack + ".") || operation.is_data_movement()) continue;
    const std::string layer =
        operation.module.substr(0, operation.module.find('.', stack.size() + 1));
    if (layer != std::exchange(last, layer)) cut.last_layer = 0;
    cut.last_layer += elements;
    cut.kept = total;
    cut.ends_in_sum = operation.is({"add"});
  }
  return cut;
}

}  // namespace driftline
