#include "backends/onnxruntime/excerpt.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "graph/operators.h"
#include "support/lists.h"
#include "support/progress.h"

namespace driftline {
namespace {

constexpr std::size_t kMostDroppedSingly = 24;

// Leaves an axis open if its size differs between the calls.
void fit_port(onnx::Port& port, const std::vector<TensorMap>& calls) {
  for (const TensorMap& call : calls) {
    const Shape& shape = call.at(port.name).shape;
    if (port.shape && port.shape->size() != shape.size()) port.shape.reset();
    for (std::size_t axis = 0; port.shape && axis < shape.size(); ++axis) {
      if ((*port.shape)[axis].size != shape[axis]) (*port.shape)[axis] = {};
    }
  }
}

}  // namespace

const onnx::Node& Excerpt::main_node() const {
  const std::vector<onnx::Node>& nodes = model.graph.nodes;
  const auto found = std::find_if_not(nodes.rbegin(), nodes.rend(), onnx::is_data_movement);
  return found != nodes.rend() ? *found : nodes.back();
}

std::vector<std::string> Excerpt::labels() const {
  std::vector<std::string> found(model.graph.nodes.size());
  std::ranges::transform(model.graph.nodes, found.begin(), &onnx::Node::label);
  return found;
}

std::vector<std::string> Excerpt::output_names() const {
  std::vector<std::string> found(model.graph.outputs.size());
  std::ranges::transform(model.graph.outputs, found.begin(), &onnx::Port::name);
  return found;
}

TensorMap Cutter::values_of(const std::vector<std::string>& names, TensorMap feeds) {
  if (names.empty()) return feeds;
  const std::vector<int> makers = flow_.ancestors(names, [](const std::string&) { return false; });
  feeds.merge(cpu_.run_once(onnx::cut(flow_, makers, names, feeds), feeds, Ort::Weights::fed));
  return feeds;
}

std::optional<Excerpt> Cutter::cut(const std::vector<int>& nodes,
                                   const std::vector<TensorMap>& calls) {
  const auto is_outside = [&](int index) { return !std::ranges::binary_search(nodes, index); };
  std::set<std::string> needed;
  std::vector<std::string> outputs;
  for (const int index : nodes) {
    for (const std::string& name : flow_.reads(index)) {
      const int producer = flow_.value(name).producer;
      if (producer >= 0 && is_outside(producer)) needed.insert(name);
    }
    for (const std::string& name : flow_.node(index).outputs) {
      if (!name.empty() && (flow_.value(name).is_output ||
                            std::ranges::any_of(flow_.value(name).consumers, is_outside)))
        outputs.push_back(name);
    }
  }
  Excerpt excerpt;
  try {
    for (const TensorMap& feeds : calls)
      excerpt.calls.push_back(values_of({needed.begin(), needed.end()}, feeds));
    excerpt.model = onnx::cut(flow_, nodes, outputs, excerpt.calls.back());
  } catch (const Error&) {
    return std::nullopt;
  } catch (const std::out_of_range&) {
    return std::nullopt;  // a value that is no tensor
  }
  const std::vector<onnx::Port>& declared = flow_.model().graph.inputs;
  std::vector<onnx::Port>& inputs = excerpt.model.graph.inputs;
  for (onnx::Port& port : inputs) {
    const auto own = std::ranges::find(declared, port.name, &onnx::Port::name);
    if (own != declared.end()) {
      port = *own;
    } else {
      fit_port(port, excerpt.calls);
    }
  }
  for (TensorMap& call : excerpt.calls) {
    std::erase_if(
        call, [&](const auto& value) { return !contains(inputs, value.first, &onnx::Port::name); });
  }
  return excerpt;
}

std::vector<int> Cutter::shrink(const std::vector<TensorMap>& calls,
                                const std::function<bool(const Excerpt&)>& fails) {
  std::vector<int> nodes = flow_.live();
  const auto keep_if_failing = [&](std::vector<int> fewer) {
    show_progress("shrinking the failure");
    const auto excerpt = fewer.size() < nodes.size() ? cut(fewer, calls) : std::nullopt;
    if (!excerpt || !fails(*excerpt)) return false;
    nodes = std::move(fewer);
    return true;
  };
  for (const bool from_start : {true, false}) {
    for (std::ptrdiff_t too_few = 0; std::ssize(nodes) - too_few > 1;) {
      const std::ptrdiff_t count = std::midpoint(too_few, std::ssize(nodes));
      const auto first = from_start ? nodes.begin() : nodes.end() - count;
      if (!keep_if_failing({first, first + count})) too_few = count;
    }
    if (nodes.empty()) return nodes;
    std::vector<std::string> last = flow_.node(nodes.back()).outputs;
    std::erase(last, "");
    keep_if_failing(flow_.ancestors(last, [&](const std::string& name) {
      return !std::ranges::binary_search(nodes, flow_.value(name).producer);
    }));
  }
  if (nodes.size() > kMostDroppedSingly) return nodes;
  for (const int index : std::vector(nodes)) {
    std::vector<int> others = nodes;
    std::erase(others, index);
    if (!others.empty()) keep_if_failing(others);
  }
  return nodes;
}

}  // namespace driftline
