#include "tune/tally.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "driftline/error.h"

namespace driftline {
namespace {

constexpr double kUnknownSpread = 0.1;

// The ratio of two totals, with the standard error that the samples' own ratios imply.
Estimate ratio_of(const std::vector<OutputError>& samples, const auto& top, const auto& bottom) {
  double above = 0;
  double below = 0;
  for (const OutputError& sample : samples) {
    above += std::invoke(top, sample);
    below += std::invoke(bottom, sample);
  }
  if (above == 0) return {};
  if (!std::isfinite(above / below)) return {HUGE_VAL};
  double squares = 0;
  for (const OutputError& sample : samples)
    squares +=
        std::pow(std::invoke(top, sample) - (std::invoke(bottom, sample) * above / below), 2);
  const auto count = static_cast<double>(samples.size());
  return {above / below,
          count < 3 ? kUnknownSpread : std::sqrt(squares * count / (count - 1)) / above};
}

void keep_worst(std::optional<Estimate>& worst, const Estimate& figure) {
  if (!worst || figure.value > worst->value) worst = figure;
}

}  // namespace

void Tally::add(const Expected& expected, const Tensor& result, int threads) {
  const Shape& shape = expected.tensor.shape;
  const std::int64_t rows = shape.size() > 1 ? shape[0] : 1;
  const Tensor actual = reshaped(result, shape);
  const std::size_t width = expected.padded.size() / std::max(rows, 1L);
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto sample = [&](const Tensor& all) { return rows > 1 ? sliced(all, 0, row, 1) : all; };
    const OutputError& measured = samples_[expected.name].emplace_back(measure_output(
        expected.name, sample(expected.tensor), sample(actual),
        std::span(expected.padded).subspan(row * width, width), expected.logits, threads));
    if (measured.total.nans > 0) throw Error(*doubt_values(measured));
  }
}

Quality Tally::quality() const {
  const auto squared_error = [](const OutputError& sample) {
    return sample.total.disagreeing > 0 ? HUGE_VAL : sample.total.whole.error;
  };
  const auto squared_norm = [](const OutputError& sample) { return sample.total.whole.reference; };
  Quality quality;
  for (const auto& [name, samples] : samples_) {
    const Estimate squared = ratio_of(samples, squared_error, squared_norm);
    keep_worst(quality.error, {std::sqrt(squared.value), squared.spread / 2});
    if (!samples[0].logits) continue;
    keep_worst(quality.kl, ratio_of(samples, &OutputError::divergence, &OutputError::tokens));
    keep_worst(quality.misses, ratio_of(samples, &OutputError::misses, &OutputError::tokens));
  }
  return quality;
}

}  // namespace driftline
