// Intervals for timings, which have long tails: medians and order statistics, with no model.
#pragma once
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace driftline {

struct Interval {
  double median = 0;
  double low = 0;
  double high = 0;
};

// Holds the true median with 95% confidence or more. Under six samples, it is their whole range.
Interval median_interval(std::vector<double> samples);

enum class Outcome : std::uint8_t { lower, tie, higher };

// "lower", "tie" or "higher".
std::string_view outcome_name(Outcome outcome);

struct Comparison {
  Interval ratio;
  Outcome outcome = Outcome::tie;
};

// Samples that were taken in turn are compared in pairs, so that a slow spell hits both sides.
// Two processes of one model differ a little for as long as they live, which no number of samples
// shows: it is a tie unless the whole interval is further from 1 than `band`.
Comparison compare_samples(std::span<const double> base, std::span<const double> other,
                           double band);

}  // namespace driftline
