#include "timing/statistics.h"

#include <algorithm>
#include <cmath>

namespace driftline {

Interval median_interval(std::vector<double> samples) {
  if (samples.empty()) return {};
  std::ranges::sort(samples);
  const std::size_t count = samples.size();
  const auto n = static_cast<double>(count);
  // Leaves out as many at each end as fair coins would put on one side under 2.5% of the time.
  std::size_t dropped = 0;
  double log_chance = -n * std::log(2.0);  // of exactly `dropped` heads
  for (double tail = std::exp(log_chance); 2 * (dropped + 1) < count; ++dropped) {
    log_chance += std::log((n - static_cast<double>(dropped)) / static_cast<double>(dropped + 1));
    tail += std::exp(log_chance);
    if (tail > 0.025) break;
  }
  return {(samples[(count - 1) / 2] + samples[count / 2]) / 2, samples[dropped],
          samples[count - 1 - dropped]};
}

std::string_view outcome_name(Outcome outcome) {
  if (outcome == Outcome::tie) return "tie";
  return outcome == Outcome::lower ? "lower" : "higher";
}

Comparison compare_samples(std::span<const double> base, std::span<const double> other,
                           double band) {
  std::vector<double> ratios;
  for (std::size_t i = 0; i < std::min(base.size(), other.size()); ++i)
    ratios.push_back(base[i] > 0 ? other[i] / base[i] : 1);
  if (ratios.empty()) return {{1, 1, 1}};
  Comparison comparison{median_interval(ratios)};
  if (comparison.ratio.low > 1 + band) comparison.outcome = Outcome::higher;
  if (comparison.ratio.high < 1 / (1 + band)) comparison.outcome = Outcome::lower;
  return comparison;
}

}  // namespace driftline
