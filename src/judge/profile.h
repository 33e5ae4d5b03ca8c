// An error, summed over the whole tensor and over each row and each column, so that one bad
// token or channel is not averaged away.
#pragma once
#include <cstdint>
#include <span>
#include <vector>

#include "driftline/tensor.h"

namespace driftline {

// Attention masks are filled with anything from -1e4 down; below this, an entry is masked.
inline constexpr float kMaskFill = -5e3F;

// The entries to leave out.
struct Ignored {
  bool masked = false;                   // those at or below kMaskFill on both sides
  std::span<const std::uint8_t> padded;  // those marked here; empty for none
};

// Sums of squares.
struct Sums {
  double error = 0;
  double reference = 0;
};

struct Profile {
  Sums whole;
  std::vector<Sums> rows;        // along the last axis; short rows are joined
  std::vector<Sums> columns;     // empty if there are too few rows
  std::int64_t disagreeing = 0;  // entries where the two do not have the same NaN or infinity

  // Relative L2; infinite if any entry disagrees.
  [[nodiscard]] double error() const;
};

// The tensors have the same number of elements; rows follow the reference's shape.
Profile profile_error(const Tensor& reference, const Tensor& candidate,
                      const Ignored& ignored = {});

// The largest ratio of error to floor in any part. A part's floor is the largest of: `step` times
// its norm, its error in `noise` times `noise_scale`, and the median floor of parts like it.
double worst_ratio(const Profile& error, double step, const Profile* noise = nullptr,
                   double noise_scale = 1);

// For a tensor of that shape, which entries belong to padded tokens; empty if none do.
// `masks` are [rows, tokens], with zeros for padding.
std::vector<std::uint8_t> padded_entries(const Shape& shape, std::span<const Tensor> masks);

}  // namespace driftline
