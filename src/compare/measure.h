// Measures one pair, seeing through what two faithful runs may do differently: axes of size one,
// layout, the fill of a mask, and whatever they leave at padded positions.
#pragma once
#include <cstdint>
#include <vector>

#include "compare/pairing.h"
#include "driftline/drift.h"

namespace driftline {

enum class Fit : std::uint8_t {
  same_shape,  // axes of size one aside
  rearranged,  // the same number of elements, in the likeliest order
  none,        // nothing was measured
};

struct Measurement {
  RecordPair pair;
  Fit fit = Fit::none;
  Drift drift;
  bool masked = false;     // entries that both sides mask were left out
  bool too_large = false;  // infinities disagree, and the reference exceeds the range of fp16
  bool integers = false;   // a side is not floating point, so the pair must agree exactly
  // Relative L2, or a share of the largest error over the largest value if that is more, so that a
  // few bad elements are not averaged away. Infinite if NaNs or infinities disagree.
  double error = 0;
  // The coarser side's type, or the one its values were widened from.
  DType precision = DType::f64;
};

// In the order of `pairs`. `threads` never changes the result.
std::vector<Measurement> measure_pairs(const std::vector<RecordPair>& pairs, int threads);

}  // namespace driftline
