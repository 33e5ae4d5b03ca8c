#include "align/constants.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

namespace driftline {
namespace {

// Converters to fp16 raise smaller constants to about this, so that no epsilon becomes zero.
constexpr double kSmallestKept = 2e-7;

}  // namespace

KnownConstants::KnownConstants(Reference& reference) {
  // What exporters write when they spell out GELU and the hard activations.
  std::set<double> found{2, 2 / std::numbers::pi, 0.044715, 6};
  const ReferenceGraph& graph = reference.graph();
  for (const int index : graph.live) {
    const Operation& operation = graph.operations[index];
    for (const char* name : {"other", "eps", "alpha", "min", "max", "negative_slope", "exponent"}) {
      if (const auto number = operation.number(name)) found.insert(*number);
    }
    for (const ValueId input : operation.inputs) {
      const Value& value = graph.values[input];
      if (value.producer < 0 && is_float(value.dtype) && element_count(value.shape) == 1)
        found.insert(reference.read(input).at(0));
    }
  }
  for (const double value : found) {
    values_.push_back(value);
    if (value > 1e-4)
      values_.insert(values_.end(), {1 / value, std::sqrt(value), 1 / std::sqrt(value)});
  }
}

bool KnownConstants::is_known(double value) const {
  return std::ranges::any_of(
      values_, [&](double known) { return std::abs(known - value) <= 1e-6 * std::abs(known); });
}

std::optional<double> KnownConstants::original(double value, DType dtype) const {
  std::optional<double> match;
  for (const double known : values_) {
    const bool clamped = dtype == DType::f16 && known > 0 && known < kSmallestKept && value >= 0 &&
                         value < kSmallestKept;
    if (round_to(dtype, known) != value && !clamped) continue;
    if (match && std::abs(*match - known) > 1e-6 * std::abs(known)) return std::nullopt;
    match = known;
  }
  return match;
}

}  // namespace driftline
