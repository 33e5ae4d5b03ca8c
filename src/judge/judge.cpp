#include "judge/judge.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "driftline/drift.h"

namespace driftline {
namespace {

// Noise as small as fp32's step would itself be rounded away, so it is applied this large and
// its effect scaled down.
constexpr double kSmallestNoise = 0x1p-17;

// No floor is this high, so a larger error needs no noisy replay to be a fault.
constexpr double kGross = 0.25;

// x * g(x) multiplies that error by x, which is about this large where g has not yet saturated.
double gate_gain(const Operation& operation) {
  return operation.is({"gelu", "silu", "mish"}) ? 4 : 1;
}

// Whether a rounded constant of the candidate's can enter at this operation. Any formula may hold
// a narrow scalar, but only a weight can be quantized, and a residual sum has no constant at all.
bool takes_constants(const ReferenceGraph& graph, const Operation& operation, double uncertainty) {
  const auto is_signal = [&](ValueId input) { return graph.is_activation(input); };
  if (std::ranges::any_of(operation.inputs,
                          [&](ValueId input) { return graph.values[input].from_weights; }))
    return true;
  if (uncertainty > rounding_step(DType::bf16))
    return std::ranges::any_of(operation.inputs, [&](ValueId input) {
      return !is_signal(input) && is_float(graph.values[input].dtype);
    });
  return operation.inputs.size() < 2 || !std::ranges::all_of(operation.inputs, is_signal);
}

// One scale for both kinds of rounding, on which the margin is always kFloatMargin.
double step_for(double uncertainty) {
  return std::max(kFloatStep, uncertainty * kCoarseMargin / kFloatMargin);
}

Judgement judge_exactly(const Tensor& own, const Tensor& candidate,
                        std::span<const std::uint8_t> padded) {
  const Drift drift = measure_drift(own, reshaped(candidate, own.shape));
  if (drift.exact()) return {};
  bool only_padding = !padded.empty();
  for (std::int64_t i = 0; only_padding && i < own.size(); ++i)
    only_padding = padded[i] != 0 || own.at(i) == candidate.at(i);
  if (only_padding) return {.only_padding = true};
  return {drift.relative_l2(), 0, std::numeric_limits<double>::infinity()};
}

}  // namespace

// Rounding in a sum grows with the root of its length. Kernels add in blocks and lanes, which
// measures as about an eighth of that.
double summation_gain(const ReferenceGraph& graph, const Operation& operation) {
  double length = 1;
  const Shape& result = graph.values[operation.outputs[0]].shape;
  for (const ValueId input : operation.inputs) {
    const Shape& shape = graph.values[input].shape;
    if (shape.empty() || element_count(shape) == 0 || element_count(result) == 0) continue;
    if (operation.is_product() && shape.size() > 2 && graph.values[input].from_weights) {
      length = std::max(length, static_cast<double>(element_count(shape)) / shape[0]);
    } else if (operation.is_product() || operation.is({"softmax", "safe_softmax", "log_softmax",
                                                       "layer_norm", "rms_norm", "cumsum"})) {
      if (graph.is_activation(input)) length = std::max(length, static_cast<double>(shape.back()));
    } else if (operation.is({"group_norm", "instance_norm"})) {
      length = std::max(length, static_cast<double>(shape.back()));
    } else if (graph.is_activation(input) && !operation.is_movement()) {
      length = std::max(length, static_cast<double>(element_count(shape)) / element_count(result));
    }
  }
  return std::max(1.0, std::sqrt(length) / 8);
}

bool saturates(const Operation& operation) {
  return operation.is({"sigmoid", "tanh", "erf", "gelu", "silu", "mish", "softplus", "elu", "selu",
                       "hardsigmoid", "hardswish", "log", "log1p", "log_softmax", "log_sigmoid",
                       "lstm", "gru"});
}

Judgement Judge::judge(ValueId value, const Tensor& own, const Tensor& candidate,
                       double uncertainty, const Change& change) {
  if (own.size() != candidate.size()) return {1, 0, std::numeric_limits<double>::infinity()};
  if (!is_float(own.dtype)) return judge_exactly(own, candidate, padded(own.shape));
  const ReferenceGraph& graph = replay_.graph();
  const Operation* made_by = graph.producer(value);
  const double gain = made_by != nullptr ? summation_gain(graph, *made_by) : 1;
  const double step = step_for(uncertainty);
  const bool direct = made_by == nullptr || replay_.is_pinned(value) ||
                      change.values.contains(value) ||
                      takes_constants(graph, *made_by, uncertainty);
  const double least = std::max(direct ? step : 0, kFloatStep * gain);
  const double shown = std::max(direct ? uncertainty : 0, kFloatStep * gain);

  Ignored ignored{.masked = graph.values[value].feeds_softmax};
  const Profile everywhere = profile_error(own, candidate, ignored);
  Judgement result{everywhere.error(), shown, worst_ratio(everywhere, least) / kFloatMargin};
  if (result.agrees()) return result;

  const std::vector<std::uint8_t> padding = padded(own.shape);
  ignored.padded = padding;
  const Profile real = padding.empty() ? everywhere : profile_error(own, candidate, ignored);
  result = {real.error(), shown, worst_ratio(real, least) / kFloatMargin};
  if (!result.agrees() && real.error() < kGross) {
    const Profile noise = noise_floor(value, own, change, uncertainty, ignored);
    const double scale = step / std::max(step, kSmallestNoise);
    if (noise.disagreeing == 0) {
      result.floor = std::max(shown, noise.error() * scale * std::max(uncertainty / step, 1.0));
      result.excess = worst_ratio(real, least, &noise, scale) / kFloatMargin;
    }
  }
  result.only_padding = result.agrees() && !(everywhere.error() <= 4 * real.error());
  return result;
}

double Judge::distance(ValueId value, const Tensor& own, const Tensor& candidate) const {
  if (own.size() != candidate.size()) return std::numeric_limits<double>::infinity();
  const std::vector<std::uint8_t> padding = padded(own.shape);
  return profile_error(own, candidate, {replay_.graph().values[value].feeds_softmax, padding})
      .error();
}

Profile Judge::noise_floor(ValueId value, const Tensor& own, const Change& change,
                           double uncertainty, const Ignored& ignored) {
  const double step = step_for(uncertainty);
  const ReferenceGraph& graph = replay_.graph();
  const double noise = std::max(step, kSmallestNoise);
  const double float_noise = noise * kFloatStep / step;
  const auto disturb = [&](Step& replayed) {
    const Operation& operation = graph.operations[replayed.operation];
    // Masks and positions are exact; only their angles round.
    const bool rounds = graph.is_activation(operation.outputs[0]) && !operation.is_movement();
    if (!rounds && !operation.is({"sin", "cos", "polar"})) return;
    const double own_noise = takes_constants(graph, operation, uncertainty) ? noise : float_noise;
    const double operand_noise =
        std::max(own_noise, float_noise * summation_gain(graph, operation));
    for (const ValueId input : operation.inputs) {
      if (graph.is_activation(input) || !rounds)
        replayed.input_noise.emplace_back(input, operand_noise);
    }
    replayed.relative_noise = own_noise;
    replayed.absolute_noise = saturates(operation) ? float_noise * gate_gain(operation) : 0;
  };
  try {
    return profile_error(own, reshaped(replay_.disturbed(value, change, disturb, value), own.shape),
                         ignored);
  } catch (const Error&) {
    return {.disagreeing = 1};  // the noise changed a shape that depends on the data
  }
}

}  // namespace driftline
