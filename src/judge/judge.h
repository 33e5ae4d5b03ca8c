// Decides whether the difference at one aligned point is more than rounding explains.
//
// The floor is measured, not set. The span that made the value is replayed with every operand
// and result moved by a random rounding step, and the floor is how far that moves the value. So
// cancellation, saturation and long sums raise it exactly where they occur.
#pragma once
#include <vector>

#include "judge/profile.h"
#include "reference/replay.h"

namespace driftline {

inline constexpr double kFloatStep = 0x1p-24;

// How many floors an error must pass, in the whole tensor or any row or column, to be a fault.
// An engine's fp32 kernels add error that the noise does not model, such as another summation
// order or polynomial; a coarser step swamps that, so it needs less room.
inline constexpr double kFloatMargin = 16;
inline constexpr double kCoarseMargin = 4;

// How many rounding steps the sums inside an operation add up to.
double summation_gain(const ReferenceGraph& graph, const Operation& operation);

// Whether kernels approximate it to an absolute error near its largest value, not a relative one.
bool saturates(const Operation& operation);

struct Judgement {
  double error = 0;           // relative L2
  double floor = 0;           // the same measure, for rounding alone
  double excess = 0;          // worst error over floor times margin: up to 1 is rounding
  bool only_padding = false;  // the real tokens agree, and the padded ones do not

  [[nodiscard]] bool agrees() const { return excess <= 1; }
};

class Judge {
 public:
  Judge(Replay& replay, std::vector<Tensor> token_masks)
      : replay_(replay), token_masks_(std::move(token_masks)) {}
  virtual ~Judge() = default;

  // `own` is the reference's `value` under `change`. `uncertainty` is the relative rounding of
  // candidate constants in the span that the reference could not be given; 0 if there are none.
  virtual Judgement judge(ValueId value, const Tensor& own, const Tensor& candidate,
                          double uncertainty, const Change& change = {});

  // The relative error at real tokens, with no verdict: for ranking what-ifs.
  [[nodiscard]] double distance(ValueId value, const Tensor& own, const Tensor& candidate) const;

  [[nodiscard]] virtual std::vector<std::uint8_t> padded(const Shape& shape) const {
    return padded_entries(shape, token_masks_);
  }
  [[nodiscard]] const std::vector<Tensor>& token_masks() const { return token_masks_; }

 private:
  Profile noise_floor(ValueId value, const Tensor& own, const Change& change, double uncertainty,
                      const Ignored& ignored);

  Replay& replay_;
  std::vector<Tensor> token_masks_;
};

}  // namespace driftline
