#include "engine/stepper.h"

#include <algorithm>

#include "support/memory.h"

namespace driftline {
namespace {

constexpr std::int64_t kSpanBytes = 48'000'000;
constexpr int kMostLevelsPerSpan = 6;

std::string own_name(const std::string& name) { return name + " (own)"; }

}  // namespace

Stepper::Stepper(SpanRunner runner, const onnx::Flow& flow, TensorMap feeds)
    : runner_(std::move(runner)),
      flow_(flow),

      held_(std::move(feeds)),
      done_(flow.model().graph.nodes.size()) {
  std::erase_if(held_, [&](const auto& feed) { return !flow.has(feed.first); });
  for (const onnx::Port& output : flow.model().graph.outputs) {
    const onnx::Constant* constant = flow.model().graph.constant(output.name);
    if (const auto tensor = constant != nullptr ? constant->tensor() : std::nullopt)
      held_[output.name] = *tensor;
  }
}

const Tensor* Stepper::find(const std::string& name) const {
  const auto found = held_.find(name);
  return found == held_.end() ? nullptr : &found->second;
}

std::vector<int> Stepper::missing(std::span<const std::string> names) const {
  const auto known = [&](const std::string& name) { return held_.contains(name); };
  std::vector<std::string> wanted(names.begin(), names.end());
  std::erase_if(wanted, known);
  return flow_.ancestors(wanted, known);
}

TensorMap Stepper::try_out(std::span<const int> nodes, const TensorMap& values,
                           const TensorMap& imposed) const {
  if (nodes.empty() || !runner_) return {};
  std::vector<std::string> outputs;
  for (const int index : nodes) {
    for (const std::string& name : flow_.node(index).outputs) {
      if (name.empty()) continue;
      const onnx::ValueFlow& value = flow_.value(name);
      // Values made of constants alone can be as large as weights, so each span makes its own.
      const bool varies = value.basis != Basis::fixed && !value.consumers.empty();
      if (varies || value.is_output || index == nodes.back()) outputs.push_back(name);
    }
  }
  onnx::Model span = onnx::cut(flow_, nodes, outputs, values);
  TensorMap feeds;
  for (const onnx::Port& input : span.graph.inputs) feeds[input.name] = values.at(input.name);
  for (onnx::Node& node : span.graph.nodes) {
    for (std::string& name : node.outputs) {
      if (!imposed.contains(name)) continue;
      span.graph.inputs.push_back(onnx::Port::of(name, feeds[name] = imposed.at(name)));
      name = own_name(name);
    }
  }
  for (onnx::Port& output : span.graph.outputs) {
    if (imposed.contains(output.name)) output.name = own_name(output.name);
  }
  TensorMap results;
  try {
    results = runner_(std::move(span), feeds);
  } catch (const Error& error) {
    SpanFailure failure(error, {nodes.begin(), nodes.end()});
    if (const auto* lost = dynamic_cast<const WorkerLost*>(&error)) failure.lost = *lost;
    throw std::move(failure);
  }
  for (const auto& [name, tensor] : imposed) {
    if (auto own = results.extract(own_name(name))) results[name] = own.mapped();
  }
  return results;
}

TensorMap Stepper::advance(std::span<const int> nodes, const TensorMap& imposed) {
  if (nodes.empty() || !runner_) return {};
  TensorMap results = try_out(nodes, held_, imposed);
  take(nodes, results, imposed);
  return results;
}

void Stepper::compute(std::span<const std::string> names) {
  if (ahead_.valid()) take(anticipated_, ahead_.get(), {});
  advance(missing(names));
}

void Stepper::anticipate(std::span<const std::string> names) {
  if (!runner_ || memory_limit() > 0 || last_bytes_ > 2 * kSpanBytes) return;
  anticipated_ = missing(names);
  if (anticipated_.empty()) return;
  ahead_ = std::async(std::launch::async,
                      [this, values = held_] { return try_out(anticipated_, values); });
}

void Stepper::take(std::span<const int> nodes, const TensorMap& results, const TensorMap& imposed) {
  std::int64_t bytes = 1;
  int low = flow_.depth();
  int high = 0;
  for (const int index : nodes) {
    done_[index] = true;
    for (const std::string& name : flow_.reads(index)) {
      const onnx::Constant* constant = flow_.model().graph.constant(name);
      if (constant != nullptr) bytes += static_cast<std::int64_t>(constant->data.size());
    }
    for (const std::string& name : flow_.node(index).outputs) {
      const auto result = results.find(name);
      if (result == results.end()) {
        opaque_.insert(name);
        continue;
      }
      held_[name] = imposed.contains(name) ? imposed.at(name) : result->second;
      bytes += result->second.bytes();
      if (flow_.value(name).basis != Basis::activation) continue;
      low = std::min(low, flow_.value(name).level);
      high = std::max(high, flow_.value(name).level);
    }
  }
  if (low <= high) {
    const std::int64_t fitting = kSpanBytes * (high - low + 1) / bytes;
    levels_per_span_ = static_cast<int>(
        std::clamp<std::int64_t>(fitting, 1, std::min(2 * levels_per_span_, kMostLevelsPerSpan)));
  }
  last_bytes_ = bytes;
}

bool Stepper::awaited(const std::string& name) const {
  return std::ranges::any_of(flow_.value(name).consumers, [&](int index) {
    return !done_[index] ||
           std::ranges::any_of(flow_.node(index).outputs, [&](const std::string& made) {
             return !made.empty() && opaque_.contains(made) && awaited(made);
           });
  });
}

void Stepper::release(const std::function<bool(const std::string&)>& unwanted) {
  std::erase_if(held_, [&](const auto& item) {
    const onnx::ValueFlow& value = flow_.value(item.first);
    return value.producer >= 0 && !value.is_output && unwanted(item.first) && !awaited(item.first);
  });
}

Tensor evaluate_value(SpanRunner runner, onnx::Model model, const TensorMap& feeds,
                      const std::string& name) {
  model.graph.outputs = {{name}};
  const onnx::Flow flow(model);
  Stepper stepper(std::move(runner), flow, feeds);
  for (const auto& stage : flow.stages()) {
    stepper.compute(stage);
    stepper.release([](const std::string&) { return true; });
  }
  const Tensor* value = stepper.find(name);
  if (value == nullptr) throw Error("`" + name + "` is not a tensor");
  return *value;
}

Reproduction cut_out(const Stepper& stepper, const std::string& output,
                     const std::function<bool(const std::string&)>& is_start,
                     const Tensor& expected) {
  const std::vector<int> nodes = stepper.flow().ancestors(
      {&output, 1},
      [&](const std::string& name) { return stepper.find(name) != nullptr && is_start(name); });
  Reproduction cut{onnx::cut(stepper.flow(), nodes, {}, stepper.held()), {}, expected};
  cut.model.graph.outputs = {onnx::Port::of(output, expected)};
  for (const onnx::Port& input : cut.model.graph.inputs)
    cut.inputs[input.name] = stepper.held().at(input.name);
  return cut;
}

}  // namespace driftline
