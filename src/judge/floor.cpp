#include "judge/floor.h"

#include <algorithm>
#include <cmath>

#include "support/text.h"

namespace driftline {
namespace {

constexpr std::size_t kFewestRows = 8;  // that a median is taken of

// Kernels approximate these to an absolute error near their largest value, not a relative one.
bool saturates(const Operation& operation) {
  return operation.is({"sigmoid", "tanh", "erf", "gelu", "silu", "mish", "softplus", "elu", "selu",
                       "hardsigmoid", "hardswish", "log", "log1p", "log_softmax", "log_sigmoid",
                       "lstm", "gru"});
}

// x * g(x) multiplies that error by x, which is about this large where g has not yet saturated.
double gate_gain(const Operation& operation) {
  return operation.is({"gelu", "silu", "mish"}) ? 4 : 1;
}

// The largest ratio of error to floor among rows, or columns. No part's floor is below the median,
// since one that is nearly zero by chance says nothing of how it rounds.
double worst_part(std::span<const Sums> error, std::span<const Sums> noise, const Floor& floor) {
  std::vector<double> floors(error.size());
  for (std::size_t i = 0; i < error.size(); ++i) {
    const double disturbed = i < noise.size() ? noise[i].error / (floor.gain * floor.gain) : 0;
    floors[i] = std::max(error[i].reference * floor.least * floor.least, disturbed);
  }
  std::vector<double> nonzero = floors;
  std::erase(nonzero, 0.0);
  double median = 0;
  if (!nonzero.empty()) {
    const auto middle = nonzero.begin() + (std::ssize(nonzero) / 2);
    std::ranges::nth_element(nonzero, middle);
    median = *middle;
  }
  double worst = 0;
  for (std::size_t i = 0; i < error.size(); ++i) {
    if (error[i].error > 0) worst = std::max(worst, error[i].error / std::max(floors[i], median));
  }
  return std::sqrt(worst);
}

double median_row(const Profile& error, const Floor& floor) {
  std::vector<double> ratios;
  for (std::size_t i = 0; i < std::min(error.rows.size(), floor.noise.rows.size()); ++i) {
    const double squares = std::max(error.rows[i].reference * floor.least * floor.least,
                                    floor.noise.rows[i].error / (floor.gain * floor.gain));
    if (error.rows[i].reference > 0) ratios.push_back(error.rows[i].error / squares);
  }
  std::ranges::sort(ratios);
  return ratios.size() < kFewestRows ? 0 : std::sqrt(ratios[ratios.size() / 2]);
}

bool is_counting(const Operation& operation) {
  return operation.is({"histc", "bincount", "sum", "cumsum"});
}

// Fused experts count their tokens in floats. Noise there would hand rows to the wrong expert.
bool holds_counts(const ReferenceGraph& graph, ValueId value) {
  const Operation* maker = graph.producer(value);
  if (maker == nullptr || !(is_counting(*maker) || maker->is_data_movement())) return false;
  return std::ranges::all_of(maker->inputs, [&](ValueId input) {
    return !is_float(graph.values[input].dtype) || holds_counts(graph, input);
  });
}

}  // namespace

Arithmetic arithmetic_named(const std::string& name) {
  const double half = rounding_step(DType::f16);
  const double brain = rounding_step(DType::bf16);
  const std::string lower = lower_case(name);
  if (lower == "fp32" || lower == "f32") return {};
  if (lower == "tf32") return {lower, kFloatStep, half};
  if (lower == "fp16" || lower == "f16") return {"fp16", half, half};
  if (lower == "bf16") return {lower, brain, brain};
  if (lower == "fp8") return {lower, brain, brain, kFp8Noise};
  if (lower == "nvfp4") return {lower, brain, brain, kFp4Noise};
  throw Error("unknown precision `" + name + "`").help("use fp32, tf32, fp16, bf16, fp8 or nvfp4");
}

// Rounding in a sum grows with the root of its length. Kernels add in blocks and lanes, which
// measures as about an eighth of that.
double summation_gain(const ReferenceGraph& graph, const Operation& operation) {
  double length = 1;
  const Shape& result = graph.values[operation.outputs[0]].shape;
  for (const ValueId input : operation.inputs) {
    const Shape& shape = graph.values[input].shape;
    if (shape.empty() || element_count(shape) == 0 || element_count(result) == 0) continue;
    if (operation.is_matmul() && shape.size() > 2 && graph.values[input].from_weights) {
      length = std::max(length, static_cast<double>(element_count(shape)) / shape[0]);
    } else if (operation.is_matmul() || operation.is({"softmax", "safe_softmax", "log_softmax",
                                                      "layer_norm", "rms_norm", "cumsum"})) {
      if (graph.is_activation(input)) length = std::max(length, static_cast<double>(shape.back()));
    } else if (operation.is({"group_norm", "instance_norm"})) {
      length = std::max(length, static_cast<double>(shape.back()));
    } else if (graph.is_activation(input) && !operation.is_data_movement()) {
      length = std::max(length, static_cast<double>(element_count(shape)) / element_count(result));
    }
  }
  return std::max(1.0, std::sqrt(length) / 8);
}

void add_noise(const ReferenceGraph& graph, const Noise& noise, Step& step) {
  const Operation& operation = graph.operations[step.operation];
  // Masks and positions are exact; only their angles round.
  const bool rounds = graph.is_activation(operation.outputs[0]) && !operation.is_data_movement();
  if (!rounds && !operation.is({"sin", "cos", "polar"})) return;
  if (is_counting(operation) && holds_counts(graph, operation.outputs[0])) return;
  const double summed = noise.fp32 * summation_gain(graph, operation);
  const double operands = std::max(noise.operands, summed);
  for (const ValueId input : operation.inputs) {
    if (graph.is_activation(input) || !rounds) step.input_noise.emplace_back(input, operands);
  }
  // Noise on a sum's terms averages out. Adding them one by one, as plain kernels do, does not.
  step.relative_noise =
      operation.is({"sum", "mean"}) ? std::max(noise.result, summed) : noise.result;
  step.absolute_noise = saturates(operation) ? noise.fp32 * gate_gain(operation) : 0;
}

double Floor::size() const { return std::max(least, noise.error() / gain); }

double Floor::excess(const Profile& error) const {
  if (error.disagreeing > 0) return HUGE_VAL;
  const double whole = worst_part({&error.whole, 1}, {&noise.whole, 1}, *this);
  const double part = std::max(worst_part(error.rows, noise.rows, *this),
                               worst_part(error.columns, noise.columns, *this));
  // One token with huge values can set the whole tensor's floor, so the median row counts as well.
  const double median = part_margin > 1 ? median_row(error, *this) : 0;
  return std::max({whole, median, part / part_margin}) / margin;
}

Floor Floor::resized(const Profile& like) const {
  Floor result = *this;
  const auto resize = [](Sums& sums, const Sums& other) {
    if (sums.reference > 0) sums.error *= other.reference / sums.reference;
    sums.reference = other.reference;
  };
  resize(result.noise.whole, like.whole);
  for (std::size_t i = 0; i < std::min(noise.rows.size(), like.rows.size()); ++i)
    resize(result.noise.rows[i], like.rows[i]);
  for (std::size_t i = 0; i < std::min(noise.columns.size(), like.columns.size()); ++i)
    resize(result.noise.columns[i], like.columns[i]);
  return result;
}

Agreement hold_against(const Profile& error, const Floor& floor) {
  return {error.error(), floor.size(), floor.excess(error), false,
          error.finite == 0 && error.nans > 0};
}

}  // namespace driftline
