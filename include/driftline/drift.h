// Measures how far a candidate tensor is from its reference.
// Pairing tensors and judging the result happen elsewhere.
#pragma once
#include <cstdint>

#include "driftline/tensor.h"

namespace driftline {

// Everything after the counts covers only the pairs in which both elements are finite.
struct Drift {
  std::int64_t count = 0;        // pairs of elements
  std::int64_t nonfinite = 0;    // pairs holding a NaN or infinity
  std::int64_t disagreeing = 0;  // those of them that are not two NaNs, or one infinity twice
  std::int64_t unequal = 0;      // finite pairs that differ at all; exact for 64-bit integers

  double max_abs = 0;        // the largest |candidate - reference|
  double reference_min = 0;  // both 0 if no pair is finite
  double reference_max = 0;

  // L2 norms, held wider than double so that those of f64 tensors cannot overflow. They are
  // good to 12 digits, or to 5 if both tensors are 16-bit floats.
  long double reference_norm = 0;
  long double candidate_norm = 0;
  long double error_norm = 0;
  long double dot = 0;  // of reference and candidate

  // |error| / |reference|: 0 if nothing differs, else infinite for a reference of zeros.
  [[nodiscard]] double relative_l2() const;
  // 1 if both sides are zeros, 0 if only one is.
  [[nodiscard]] double cosine() const;
  // Of the same angle: the relative error that remains once the best factor is applied.
  [[nodiscard]] double sine() const;
  // |candidate| / |reference|: 1 if both sides are zeros, infinite if only the reference is.
  [[nodiscard]] double norm_ratio() const;
  // Whether every pair agrees, the non-finite ones too.
  [[nodiscard]] bool exact() const { return unequal == 0 && disagreeing == 0; }

  bool operator==(const Drift&) const = default;
};

// One pass over both tensors, which may differ in type and strides. Throws Error if their shapes
// differ. `threads` (0: one per usable core) never changes a bit of the result. Pages of mapped
// files leave resident memory as the pass moves on.
Drift measure_drift(const Tensor& reference, const Tensor& candidate, int threads = 1);

// The same, but a pair whose elements are both at or below `fill`, minus infinity included, is
// masked: it adds to `count` alone.
Drift measure_unmasked_drift(const Tensor& reference, const Tensor& candidate, double fill,
                             int threads = 1);

}  // namespace driftline
