#include "judge/judge.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "driftline/drift.h"

namespace driftline {
namespace {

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

// Noise that is applied large and scaled down would flip integers that rounding leaves alone, such
// as a router's choices and counts, and one flip would set the floor. So they are held as they are.
Change with_choices_held(Replay& replay, ValueId value, Change change) {
  const ReferenceGraph& graph = replay.graph();
  std::vector<ValueId> choices;
  for (const int index : replay.span(value, change)) {
    const Operation& operation = graph.operations[index];
    const auto is_real = [&](ValueId input) { return is_float(graph.values[input].dtype); };
    if (std::ranges::none_of(operation.inputs, is_real)) continue;
    std::ranges::copy_if(operation.outputs, std::back_inserter(choices), [&](ValueId made) {
      return graph.is_activation(made) && !is_float(graph.values[made].dtype);
    });
  }
  if (choices.empty()) return change;
  const std::vector<Tensor> made = replay.evaluate(choices, change);
  for (std::size_t i = 0; i < choices.size(); ++i) change.values[choices[i]] = made[i];
  return change;
}

Agreement judge_exactly(const Tensor& expected, const Tensor& candidate,
                        std::span<const std::uint8_t> padded) {
  const Drift drift = measure_drift(expected, reshaped(candidate, expected.shape));
  if (drift.exact()) return {};
  bool only_padding = !padded.empty();
  for (std::int64_t i = 0; only_padding && i < expected.size(); ++i)
    only_padding = padded[i] != 0 || expected.at(i) == candidate.at(i);
  if (only_padding) return {.only_padding = true};
  return {drift.relative_l2(), 0, HUGE_VAL};
}

// Whether both are positions of the same scores, each taken once. Equal scores have no set order.
bool ranks_alike(Replay& replay, ValueId value, const Tensor& expected, const Tensor& candidate,
                 const Change& change) {
  const Operation* ranking = replay.graph().producer(value);
  if (ranking == nullptr || !ranking->is({"topk", "sort", "argsort"}) || expected.shape.empty())
    return false;
  const std::optional<Tensor> scores = replay.attempt(ranking->inputs.at(0), change);
  if (!scores) return false;
  const auto rank = std::ssize(expected.shape);
  const auto axis = (static_cast<std::int64_t>(ranking->number("dim").value_or(-1)) + rank) % rank;
  const std::int64_t inner = row_major_strides(expected.shape)[axis];
  const std::int64_t length = scores->shape[axis];
  std::set<std::int64_t> taken;
  for (std::int64_t i = 0; i < expected.size(); ++i) {
    const auto place = [&](const Tensor& ranked) {
      const std::int64_t line = i / inner / expected.shape[axis];
      return (((line * length) + static_cast<std::int64_t>(ranked.at(i))) * inner) + (i % inner);
    };
    if (!(candidate.at(i) >= 0 && candidate.at(i) < static_cast<double>(length)) ||
        scores->at(place(candidate)) != scores->at(place(expected)) ||
        !taken.insert(place(candidate)).second)
      return false;
  }
  return true;
}

}  // namespace

Agreement Judge::judge(ValueId value, const Tensor& expected, const Tensor& candidate,
                       double uncertainty, const Change& change) {
  if (expected.size() != candidate.size()) return {1, 0, HUGE_VAL};
  if (!is_float(expected.dtype)) {
    const Agreement exact = judge_exactly(expected, candidate, padded(value, expected.shape));
    return !exact.agrees() && ranks_alike(replay_, value, expected, candidate, change) ? Agreement()
                                                                                       : exact;
  }
  const ReferenceGraph& graph = replay_.graph();
  const Operation* made_by = graph.producer(value);
  const double float_floor =
      kFloatStep * (made_by != nullptr ? summation_gain(graph, *made_by) : 1);
  const double step = step_for(uncertainty);
  const bool direct = made_by == nullptr || replay_.is_pinned(value) ||
                      change.values.contains(value) ||
                      takes_constants(graph, *made_by, uncertainty);
  Floor floor{std::max(direct ? step : 0, float_floor)};
  Ignored ignored{.masked = graph.values[value].feeds_softmax};

  // Cheapest first: with the padding, then without it, then against the noise.
  const Profile everywhere = profile_error(expected, candidate, ignored);
  Agreement result = hold_against(everywhere, floor);
  if (!result.agrees()) {
    const std::vector<std::uint8_t> padding = padded(value, expected.shape);
    ignored.padded = padding;
    const Profile real = padding.empty() ? everywhere : profile_error(expected, candidate, ignored);
    result = hold_against(real, floor);
    if (!result.agrees() && real.error() < kAboveAnyFloor) {
      floor.noise = noise_floor(value, expected, change, uncertainty, ignored);
      floor.gain = noise_gain(step);
      const Agreement noisy = floor.noise.disagreeing == 0 ? hold_against(real, floor) : result;
      // An operation that tests for a label or a mask's value jumps at any noise, however small.
      // Rounding leaves such values alone, so that is no floor.
      const bool jumps =
          noisy.agrees() && floor.gain > 1 && real.error() > kLessExact &&
          kRivalFails *
                  noise_floor(value, expected, change, uncertainty, ignored, kLesserNoise).error() >
              floor.noise.error();
      if (!jumps) result = noisy;
    }
    result.only_padding = result.agrees() && !(everywhere.error() <= kCoarseMargin * real.error());
  }
  // Reports give the constants' real rounding, which step_for() has scaled down.
  result.floor = std::max(float_floor, result.floor * std::max(uncertainty / step, 1.0));
  return result;
}

double Judge::distance(ValueId value, const Tensor& expected, const Tensor& candidate) const {
  if (expected.size() != candidate.size()) return HUGE_VAL;
  const std::vector<std::uint8_t> padding = padded(value, expected.shape);
  return profile_error(expected, candidate, {replay_.graph().values[value].feeds_softmax, padding})
      .error();
}

std::vector<std::uint8_t> Judge::padded(ValueId value, const Shape& shape) const {
  const ReferenceGraph& graph = replay_.graph();
  // A shape that depends on the data may differ from the recorded one.
  return shape == graph.values[value].shape ? graph.padded(value) : std::vector<std::uint8_t>();
}

Profile Judge::noise_floor(ValueId value, const Tensor& expected, const Change& change,
                           double uncertainty, const Ignored& ignored, double share) {
  const ReferenceGraph& graph = replay_.graph();
  const double step = step_for(uncertainty);
  const double gain = noise_gain(step);
  const auto disturb = [&](Step& replayed) {
    const bool coarse = takes_constants(graph, graph.operations[replayed.operation], uncertainty);
    const double noise = share * gain * (coarse ? step : kFloatStep);
    add_noise(graph, {noise, noise, share * gain * kFloatStep}, replayed);
  };
  try {
    const Change held = gain > 1 ? with_choices_held(replay_, value, change) : change;
    Profile largest;
    for (int sample = 0; sample < (expected.size() < kFewValues ? kSamplesOfFew : 1); ++sample) {
      const Tensor moved = replay_.disturbed(value, held, disturb, value + sample);
      Profile profile = profile_error(expected, reshaped(moved, expected.shape), ignored);
      if (sample == 0 || profile.error() > largest.error()) largest = std::move(profile);
    }
    return largest;
  } catch (const Error&) {
    return {.disagreeing = 1};  // the noise changed a shape that depends on the data
  }
}

}  // namespace driftline
