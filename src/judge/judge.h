// Decides whether a candidate's tensor differs from the replayed reference's by more than rounding
// explains. The floor is that of the span since the last matched tensors; see floor.h.
#pragma once

#include "judge/floor.h"
#include "reference/replay.h"

namespace driftline {

class Judge {
 public:
  explicit Judge(Replay& replay) : replay_(replay) {}
  virtual ~Judge() = default;

  // `expected` is the reference's `value` under `change`. `uncertainty` is the relative rounding of
  // candidate constants in the span that the reference could not be given; 0 if there are none.
  virtual Agreement judge(ValueId value, const Tensor& expected, const Tensor& candidate,
                          double uncertainty, const Change& change = {});

  // The relative error at real tokens, with no verdict: for ranking what-ifs.
  [[nodiscard]] double distance(ValueId value, const Tensor& expected,
                                const Tensor& candidate) const;

  // The entries of the value, now of that shape, that do not count; empty if all do.
  [[nodiscard]] virtual std::vector<std::uint8_t> padded(ValueId value, const Shape& shape) const;

 private:
  Profile noise_floor(ValueId value, const Tensor& expected, const Change& change,
                      double uncertainty, const Ignored& ignored, double share = 1);

  Replay& replay_;
};

}  // namespace driftline
