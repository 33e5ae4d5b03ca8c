// An error, summed over the whole tensor and over each row and each column, so that one bad
// token or channel is not averaged away.
#pragma once
#include <cstdint>
#include <span>
#include <vector>

#include "driftline/tensor.h"
#include "judge/margins.h"

namespace driftline {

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
  std::int64_t finite = 0;       // entries that are in the sums
  std::int64_t nans = 0;         // entries that are NaN on both sides

  // Relative L2; infinite if any entry disagrees.
  [[nodiscard]] double error() const;
};

// The tensors have the same number of elements; rows follow the reference's shape.
Profile profile_error(const Tensor& reference, const Tensor& candidate,
                      const Ignored& ignored = {});

}  // namespace driftline
