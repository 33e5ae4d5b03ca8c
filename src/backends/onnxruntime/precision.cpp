#include "backends/onnxruntime/precision.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "driftline/drift.h"
#include "graph/lower.h"
#include "graph/operators.h"
#include "support/text.h"

namespace driftline {
namespace {

struct Rounding {
  double error = 0;    // relative L2
  double clipped = 0;  // share of the values
};

Rounding round_all(std::span<const float> values, const onnx::QuantizerRange& range) {
  Sums sums;
  double clipped = 0;
  for (const float value : values) {
    const double held =
        std::clamp(std::nearbyint(value / range.step) * range.step, range.low, range.high);
    sums.error += (held - value) * (held - value);
    sums.reference += static_cast<double>(value) * value;
    clipped += std::abs(held - value) > range.step ? 1 : 0;
  }
  return {sums.error == 0 ? 0 : std::sqrt(sums.error / sums.reference),
          clipped / static_cast<double>(values.size())};
}

// The node whose arithmetic made the value.
const onnx::Node* maker_of(const onnx::Flow& flow, const std::string& name) {
  const onnx::Node* maker = flow.producer(name);
  while (maker != nullptr && ((onnx::is_data_movement(*maker) && maker->op != "Concat") ||
                              onnx::is_one_of(*maker, {"MaxPool", "Gather", "Resize", "Pad"}))) {
    maker = flow.producer(maker->input(0));
  }
  return maker;
}

// Whether the value is an output of the model, once it is moved and made float again.
bool becomes_output(const onnx::Flow& flow, const std::string& name) {
  return flow.value(name).is_output ||
         std::ranges::any_of(flow.value(name).consumers, [&](int index) {
           const onnx::Node& node = flow.node(index);
           return (onnx::is_data_movement(node) || node.op == "DequantizeLinear") &&
                  becomes_output(flow, node.outputs[0]);
         });
}

// An output is read column by column, so large columns may not take all the levels of small ones,
// as a detector's boxes do of its scores.
std::optional<Finding> audit_joined(const Stepper& stepper, const onnx::Node& concat,
                                    const onnx::QuantizerRange& range) {
  for (const std::string& name : concat.inputs) {
    const Tensor* part = stepper.find(name);
    if (part == nullptr || part->size() == 0) continue;
    const std::vector<float> values = Floats(*part).copy();
    const double largest = std::max(std::ranges::max(values), -std::ranges::min(values));
    const double step = largest * range.step / (range.high - range.low);
    const double error = round_all(values, range).error;
    if (!(error > kHalfWrong && range.step > kActivationStepMargin * step)) continue;
    const double best = round_all(values, {step, -largest, largest}).error;
    return Finding{
        .site = {.node = concat.label(), .nodes = {concat.label()}},
        .cause = Cause::quantization,
        .proven = true,
        .summary = "small columns of an output share a quantization step with large ones",
        .explanation =
            fmt::format("the step is {:.3g}, and {} reaches only {:.3g}; leave the Concat in float",
                        range.step, name, largest),
        .proof = "with a step of their own, their error falls to " + scientific(best),
        .parameters = {{"step_ratio", {range.step / step}}},
        .error = error,
        .floor = best,
        .arithmetic = "integer"};
  }
  return std::nullopt;
}

}  // namespace

bool feeds_softmax(const onnx::Flow& flow, const std::string& name) {
  std::vector<std::pair<std::string, int>> waiting{{name, 0}};
  while (!waiting.empty()) {
    const auto [value, steps] = waiting.back();
    waiting.pop_back();
    for (const int index : flow.value(value).consumers) {
      const onnx::Node& node = flow.node(index);
      if (node.op == "Softmax") return true;
      const bool carries =
          onnx::is_data_movement(node) ||
          onnx::is_one_of(node, {"Add", "Where", "Max", "QuantizeLinear", "DequantizeLinear"});
      if (carries && steps < 8) waiting.emplace_back(node.outputs[0], steps + 1);
    }
  }
  return false;
}

void PrecisionAudit::observe(const Stepper& stepper, std::span<const int> nodes,
                             const TensorMap& results) {
  const onnx::Flow& flow = stepper.flow();
  for (const int index : nodes) {
    const onnx::Node& node = flow.node(index);
    const std::string& name = node.outputs[0];
    if (has_narrow_angles(flow, node)) audit_angles(stepper, node);
    if (flow.value(name).basis != Basis::activation) continue;
    if (onnx::is_one_of(node, {"QuantizeLinear", "DynamicQuantizeLinear"}))
      audit_quantizer(stepper, node);
    const auto narrow = graph_->narrow.find(name);
    const auto result = results.find(name);
    if (narrow == graph_->narrow.end() || narrow->second != onnx::element::kFloat16 ||
        result == results.end())
      continue;
    const Drift range = measure_drift(result->second, result->second);
    const double largest =
        std::max(range.reference_max, feeds_softmax(flow, name) ? 0 : -range.reference_min);
    if (largest > kLargestHalf) too_large.emplace_back(name, largest);
  }
}

double PrecisionAudit::excess(const std::string& tensor) const {
  const auto found = std::ranges::find(too_large, tensor, &std::pair<std::string, double>::first);
  return found == too_large.end() ? 0 : found->second;
}

// Converters often leave a cast down and up again between two nodes that they keep in fp32.
std::optional<DType> PrecisionAudit::angle_type(const onnx::Flow& flow,
                                                const onnx::Node& node) const {
  if (!onnx::is_one_of(node, {"Sin", "Cos"})) return std::nullopt;
  for (const onnx::Node* reader = &node;
       reader != nullptr && (reader == &node || onnx::is_data_movement(*reader));
       reader = flow.producer(reader->input(0))) {
    const auto narrow = graph_->narrow.find(reader->input(0));
    if (narrow != graph_->narrow.end()) return onnx::dtype_of(narrow->second);
  }
  return std::nullopt;
}

void PrecisionAudit::audit_quantizer(const Stepper& stepper, const onnx::Node& node) {
  const onnx::Flow& flow = stepper.flow();
  const Tensor* input = stepper.find(node.input(0));
  const onnx::Node* maker = maker_of(flow, node.input(0));
  // A tensor that was only moved keeps the step that it was first given.
  if (input == nullptr || (maker != nullptr && maker->op == "DequantizeLinear")) return;
  const auto given = onnx::quantizer_range(flow, node);
  if (!given && node.op == "QuantizeLinear") return;
  const bool rectifies = given && given->low == 0 && maker != nullptr &&
                         (onnx::matmul_count(*maker) == 1 || maker->op == "Add");
  const bool masked = feeds_softmax(flow, node.input(0));
  std::vector<float> values = Floats(*input).copy();
  std::erase_if(
      values, [&](float value) { return !std::isfinite(value) || (masked && value <= kMaskFill); });
  const float ceiling =
      rectifies && std::abs(given->high - 6) < 1e-3 ? 6 : std::numeric_limits<float>::max();
  for (float& value : values) value = rectifies ? std::clamp(value, 0.0F, ceiling) : value;
  if (values.empty()) return;
  const double levels = given ? std::round((given->high - given->low) / given->step) : 255;
  const double low = std::min<double>(std::ranges::min(values), 0);
  const double high = std::max<double>(std::ranges::max(values), 0);
  if (low == high) return;
  const onnx::QuantizerRange needed{(high - low) / levels, low, high};
  const Rounding best = round_all(values, needed);
  const Rounding actual = given ? round_all(values, *given) : best;
  costs.push_back(
      {node.input(0), fmt::format("{:.0f}-bit activations", std::log2(levels + 1)), actual.error});
  if (!given) return;
  if (maker != nullptr && maker->op == "Concat" && becomes_output(flow, node.outputs[0])) {
    if (const auto fault = audit_joined(stepper, *maker, *given))
      return findings.push_back({*fault, node.input(0), {}, true});
  }
  const double ratio = given->step / needed.step;
  // Bounded functions are often given their whole range, whatever the data.
  const bool bounded = maker != nullptr &&
                       onnx::is_one_of(*maker, {"Softmax", "Sigmoid", "Tanh", "HardSigmoid"}) &&
                       given->high <= 1.01;
  const bool coarse = ratio > kActivationStepMargin && !bounded;
  const bool clipped = (actual.clipped > kBulk && actual.error > kBulkError) ||
                       (ratio < kSmallRange && actual.error > kHalfWrong);
  if (!coarse && !clipped) return;
  findings.push_back(
      {{.site = {.node = node.label(), .nodes = {node.label()}},
        .cause = Cause::quantization,
        .proven = true,
        .summary =
            coarse ? fmt::format("an activation's quantization step is {:.3g} times what it needs",
                                 ratio)
                   : fmt::format("an activation's range clips {:.2g}% of its values",
                                 100 * actual.clipped),
        .explanation = fmt::format(
            "the quantizer covers [{:.3g}, {:.3g}], and the values span [{:.3g}, {:.3g}]",
            given->low, given->high, low, high),
        .proof = "with a step and range that fit the values, the error falls to " +
                 scientific(best.error),
        .parameters = {{"step_ratio", {ratio}}},
        .error = actual.error,
        .floor = best.error,
        .arithmetic = "integer"},
       node.input(0),
       {},
       true});
}

void PrecisionAudit::audit_angles(const Stepper& stepper, const onnx::Node& node) {
  const Tensor* angles = stepper.find(node.input(0));
  if (angles == nullptr || angles->size() == 0) return;
  const DType dtype = angle_type(stepper.flow(), node).value();
  double squares = 0;
  for (const float angle : Floats(*angles))
    squares += 2 - (2 * std::cos(round_to(dtype, angle) - angle));
  const double error = std::sqrt(squares / static_cast<double>(angles->size()));
  const std::string type(dtype_name(dtype));
  costs.push_back({node.outputs[0], type + " angles", error});
  if (!(error > kFloatMargin * rounding_step(dtype))) return;
  findings.push_back({{.site = {.node = node.label(), .nodes = {node.label()}},
                       .cause = Cause::quantization,
                       .proven = true,
                       .summary = "angles are rounded to " + type + " before their sine and cosine",
                       .explanation = "they grow with the position, and " + type +
                                      " cannot hold large ones closely enough",
                       .proof = "with the angles in fp32, only the result's own rounding remains",
                       .error = error,
                       .floor = rounding_step(dtype),
                       .arithmetic = type},
                      node.outputs[0]});
}

}  // namespace driftline
