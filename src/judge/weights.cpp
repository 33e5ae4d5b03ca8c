#include "judge/weights.h"

#include <algorithm>
#include <cmath>

#include "judge/margins.h"
#include "judge/profile.h"

namespace driftline {
namespace {

using Kind = WeightRelation::Kind;

constexpr double kUniformRms = 0.288675;  // of rounding, in steps
// Integer biases take their step from the input and weight scales, not from their own range.
constexpr int kBiasBits = 32;

float scale_at(const std::vector<float>& scales, std::int64_t index) {
  return scales.empty() ? 1 : scales[index];
}

class Comparison {
 public:
  Comparison(const WeightViews& views, const onnx::StoredWeight& stored)
      : stored_(stored),
        ref_(views.reference),
        got_(views.values),
        rows_(views.reference.shape[0]),
        columns_(views.reference.shape[1]),
        groups_(views.groups ? reinterpret_cast<const std::int32_t*>(views.groups->data)
                             : nullptr) {}

  // Calls visit(column, position, scaled reference, stored value).
  template <typename Visit>
  void each_in(std::int64_t row, const WeightRelation& scales, const Visit& visit) const {
    const double row_scale = scale_at(scales.row_scales, row);
    const float* by_column = scales.column_scales.empty() ? nullptr : scales.column_scales.data();
    for (std::int64_t column = 0, position = row * columns_; column < columns_;
         ++column, ++position) {
      const double ref = ref_[position] * row_scale;
      visit(column, position, by_column != nullptr ? ref * by_column[column] : ref,
            static_cast<double>(got_[position]));
    }
  }

  template <typename Visit>
  void each(const WeightRelation& scales, const Visit& visit) const {
    for (std::int64_t row = 0; row < rows_; ++row) each_in(row, scales, visit);
  }

  // Multiplies the scales along one axis, or all by one factor, to fit by least squares.
  void fit(WeightRelation& relation, bool by_row, bool uniform) const {
    const std::int64_t count = by_row ? rows_ : columns_;
    std::vector<double> dots(count);
    std::vector<double> norms(count);
    for (std::int64_t row = 0; row < rows_ && (by_row || uniform); ++row) {
      double dot = 0;
      double norm = 0;
      each_in(row, relation, [&](auto, auto, double ref, double got) {
        dot += ref * got;
        norm += ref * ref;
      });
      dots[uniform ? 0 : row] += dot;
      norms[uniform ? 0 : row] += norm;
    }
    for (std::int64_t row = 0; row < rows_ && !by_row && !uniform; ++row) {
      each_in(row, relation, [&](auto column, auto, double ref, double got) {
        dots[column] += ref * got;
        norms[column] += ref * ref;
      });
    }
    std::vector<float>& scales = by_row ? relation.row_scales : relation.column_scales;
    scales.resize(count, 1);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t line = uniform ? 0 : i;
      if (dots[line] != 0) scales[i] *= static_cast<float>(dots[line] / norms[line]);
    }
  }

  // Sets everything but the scales and their uncertainty.
  void measure(WeightRelation& relation) const {
    const std::vector<double> steps = needed_steps(relation);
    const double relative =
        groups_ != nullptr ? kFloatStep : std::max(rounding_step(stored_.floats.dtype), kFloatStep);
    const double subnormal = groups_ == nullptr && stored_.floats.dtype == DType::f16
                                 ? 1e-7
                                 : 0;  // converters clamp there
    std::vector<Sums> rows(rows_);     // error, and the needed error
    double norm = 0;
    for (std::int64_t row = 0; row < rows_; ++row) {
      Sums sums;
      double squares = 0;
      each_in(row, relation, [&](auto, auto position, double ref, double got) {
        if (std::isinf(ref) && ref == got) return;
        const double noise = groups_ != nullptr ? steps[groups_[position]] * kUniformRms
                                                : std::max(std::abs(ref) * relative, subnormal);
        sums.error += (got - ref) * (got - ref);
        sums.reference += noise * noise;
        squares += ref * ref;
      });
      rows[row] = sums;
      norm += squares;
    }
    Sums whole;
    relation.bad_rows.clear();
    const double row_margin = kQuantizerMargin * (columns_ < 64 ? 2.5 : 1.5);
    for (std::int64_t row = 0; row < rows_; ++row) {
      whole.error += rows[row].error;
      whole.reference += rows[row].reference;
      if (!(rows[row].error <= rows[row].reference * row_margin * row_margin))
        relation.bad_rows.push_back(row);
    }
    relation.squares = norm;
    relation.error = whole.error == 0 ? 0 : std::sqrt(whole.error / norm);
    relation.needed = norm == 0 ? 0 : std::sqrt(whole.reference / norm);
    const bool within =
        relation.error <= kQuantizerMargin * relation.needed && relation.bad_rows.empty();
    relation.kind = within ? Kind::rounded : Kind::different;
    if (within && relation.error <= 4 * kFloatStep) relation.kind = Kind::same;
  }

  // Tells a wrong step or range from wrong values: they still round to what is stored.
  void name_quantizer_fault(WeightRelation& relation) const {
    const Floats used = stored_.steps();
    const std::vector<double> needed = needed_steps(relation);
    std::vector<std::pair<double, double>> ranges(used.size());
    each(relation, [&](auto, auto position, double, double got) {
      auto& [low, high] = ranges[groups_[position]];
      low = std::min(low, got);
      high = std::max(high, got);
    });
    Sums steps;
    Sums peaks;
    double unclipped = 0;
    double clipped = 0;
    each(relation, [&](auto, auto position, double ref, double got) {
      const std::int32_t group = groups_[position];
      const auto [low, high] = ranges[group];
      unclipped += std::pow(got - ref, 2);
      clipped += std::pow(got - std::clamp(ref, low, high), 2);
      steps.error += static_cast<double>(used[group]) * used[group];
      steps.reference += needed[group] * needed[group];
      peaks.error += std::pow(std::max(high, -low), 2);
      peaks.reference += std::pow(needed[group] * levels(stored_.quantization.value()) / 2, 2);
    });
    // No value is rounded by more than half a step.
    if (unclipped <= steps.error / 4 && steps.error > 4 * steps.reference) {
      relation.kind = Kind::too_coarse;
      relation.step_ratio = std::sqrt(steps.error / steps.reference);
    } else if (clipped <= std::max(steps.error, steps.reference) && clipped < unclipped / 4) {
      relation.kind = Kind::clipped;
      relation.step_ratio = std::sqrt(peaks.error / peaks.reference);
    }
  }

  [[nodiscard]] std::int64_t shortest_line() const { return std::min(rows_, columns_); }

 private:
  // For each group, the step of a symmetric quantizer that just covers it.
  [[nodiscard]] std::vector<double> needed_steps(const WeightRelation& scales) const {
    if (groups_ == nullptr) return {};
    std::vector<double> steps(stored_.group_count());
    std::int32_t open = 0;  // the group that `peak` is of; most are runs
    double peak = 0;
    each(scales, [&](auto, auto position, double ref, double) {
      if (groups_[position] != open) {
        steps[open] = peak;
        open = groups_[position];
        peak = steps[open];
      }
      peak = std::max(peak, std::abs(ref));
    });
    steps[open] = peak;
    const onnx::Quantization& quantization = stored_.quantization.value();
    const double largest = std::ranges::max(steps);
    // A slice of a fused weight shares its step with the other slices, whose range may be wider.
    if (ref_.size() < element_count(stored_.shape)) {
      const Floats all(stored_.values());
      const Tensor all_groups = stored_.groups();
      const auto* group = reinterpret_cast<const std::int32_t*>(all_groups.data);
      for (const float value : all)
        steps[*group] = std::max<double>(steps[*group], std::abs(value)), ++group;
    }
    for (std::size_t group = 0; group < steps.size(); ++group) {
      steps[group] =
          quantization.bits == kBiasBits
              ? std::min(std::abs(quantization.scales.at(static_cast<std::int64_t>(group))),
                         kCoarsestBias * largest)
              : 2 * steps[group] / levels(quantization);
    }
    return steps;
  }

  static double levels(const onnx::Quantization& quantization) {
    return !quantization.decoded && is_float(quantization.codes.dtype) && quantization.bits > 4
               ? 4 / rounding_step(quantization.codes.dtype)
               : std::ldexp(1, quantization.bits) - 1;
  }

  const onnx::StoredWeight& stored_;
  Floats ref_;
  Floats got_;
  std::int64_t rows_;
  std::int64_t columns_;
  const std::int32_t* groups_;
};

// The relative error that a quantized weight's step gives, and what its own range would need.
struct OwnRounding {
  double used = 0;
  double needed = 0;
};

OwnRounding own_rounding(const onnx::StoredWeight& stored) {
  const Tensor values = reshaped(stored.values(), {1, element_count(stored.shape)});
  const WeightViews views{values, values, stored.groups()};
  WeightRelation itself;
  Comparison(views, stored).measure(itself);
  const Floats steps = stored.steps();
  const auto* group = reinterpret_cast<const std::int32_t*>(views.groups->data);
  Sums sums;
  for (const float value : Floats(values)) {
    sums.error += std::pow(steps[*group++] * kUniformRms, 2);
    sums.reference += static_cast<double>(value) * value;
  }
  return {sums.reference > 0 ? std::sqrt(sums.error / sums.reference) : 0, itself.needed};
}

// Masks and factors such as 0.5 lose nothing in a narrow type.
bool is_exact(float value) {
  int exponent = 0;
  const float fraction = std::frexp(value, &exponent) * 8;
  return value <= kMaskFill || fraction == std::floor(fraction);
}

}  // namespace

Tensor WeightRelation::unscaled(const WeightViews& views) const {
  if (!rescaled()) return views.values;
  std::vector<float> values = Floats(views.values).copy();
  const std::int64_t columns = views.values.shape[1];
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] /= scale_at(row_scales, i / columns) * scale_at(column_scales, i % columns);
  }
  return make_tensor(views.values.shape, std::move(values));
}

WeightRelation relate(const WeightViews& views, const onnx::StoredWeight& stored) {
  if (identical(views.reference, views.values)) return {Kind::same};
  const Comparison comparison(views, stored);
  WeightRelation best;
  comparison.measure(best);
  if (best.kind == Kind::same || comparison.shortest_line() < 2 || !std::isfinite(best.error))
    return best;
  if (best.faithful() && !stored.quantization) return best;
  if (stored.quantization && !best.faithful()) comparison.name_quantizer_fault(best);
  if (best.misquantized()) {
    // At four bits, a folded norm's small factors look like clipping until they are fitted.
    WeightRelation by_row;
    comparison.fit(by_row, true, false);
    comparison.measure(by_row);
    if (!by_row.faithful() || by_row.error > by_row.needed * 1.25) return best;
  }

  // Rounding to nearest shrinks weights by about the square of its error, and a quantizer that
  // clips by a small share of it. More is a real factor.
  const auto size = static_cast<double>(views.values.size());
  WeightRelation uniform;
  comparison.fit(uniform, true, true);
  const double shift = std::abs(uniform.row_scales[0] - 1);
  const double shrink = best.error * std::max(2 * best.error, kClippingShare);
  if (best.faithful() && best.error < best.needed * 1.25 &&
      shift < shrink + (5 * best.error / std::sqrt(size)))
    return best;
  const auto consider = [&](WeightRelation fitted, double line, double gain) {
    comparison.measure(fitted);
    fitted.uncertainty =
        std::max(3 * fitted.error / std::sqrt(line), 2 * fitted.error * fitted.error);
    if (fitted.faithful() && (!best.faithful() || fitted.error < gain * best.error))
      best = std::move(fitted);
  };
  const auto length = [&](int axis) { return static_cast<double>(views.values.shape[axis]); };
  if (shift > 2 * best.error * best.error) consider(uniform, size, 1);
  for (const bool by_row : {true, false}) {
    if (best.kind == Kind::same) break;
    WeightRelation fitted;
    comparison.fit(fitted, by_row, false);
    consider(fitted, length(by_row ? 1 : 0), 0.75);
  }
  if (best.kind != Kind::same && comparison.shortest_line() >= 8 &&
      !(best.error < best.needed * 1.25)) {
    WeightRelation both;
    for (int round = 0; round < (stored.quantization ? 6 : 16); ++round)
      comparison.fit(both, round % 2 == 0, false);
    consider(both, static_cast<double>(comparison.shortest_line()), 0.75);
  }
  // Whatever else was done to it, a weight that uses so few of its codes has the wrong step.
  if (const OwnRounding expected =
          stored.quantization && !best.faithful() ? own_rounding(stored) : OwnRounding();
      expected.used > 2 * kQuantizerMargin * expected.needed) {
    best.kind = Kind::too_coarse;
    best.step_ratio = expected.used / expected.needed;
  }
  return best;
}

double own_uncertainty(const onnx::StoredWeight& stored, double narrow_step) {
  if (!stored.quantization) {
    const bool wide = dtype_bytes(stored.floats.dtype) >= 4;
    if (wide && (narrow_step == 0 || stored.floats.size() == 1)) return 0;
    if (std::ranges::all_of(Floats(stored.floats), is_exact)) return 0;
    return wide ? narrow_step : rounding_step(stored.floats.dtype);
  }
  if (element_count(stored.shape) == 1) return 0;  // its scale holds it
  const OwnRounding expected = own_rounding(stored);
  // Noise is uniform, and this is its half-width.
  return std::clamp(expected.used, expected.needed, kQuantizerMargin * expected.needed) *
         std::sqrt(3.0);
}

}  // namespace driftline
