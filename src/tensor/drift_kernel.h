// The inner loops of measure_drift, one for each instruction set, and their scalar twin.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

#include "driftline/drift.h"

namespace driftline {

// Consecutive elements at any alignment.
struct KernelRun {
  DType dtype;
  const std::byte* data;
};

struct Block {
  KernelRun reference;
  KernelRun candidate;
  std::int64_t count;
  double fill;  // pairs at or below it are masked; NaN masks none
};

// Has no initialisers, so that files built for wider instructions share no code with the rest.
template <typename Real>
struct KernelSums {
  Real reference_squares;
  Real candidate_squares;
  Real error_squares;
  Real dot;
  Real max_abs;
  Real reference_min;  // +infinity if no pair counted
  Real reference_max;  // -infinity if no pair counted
  std::int64_t nonfinite;
  std::int64_t disagreeing;
  std::int64_t unequal;
};

// Every vector width divides it.
inline constexpr std::int64_t kVectorMultiple = 16;

struct DriftKernel {
  const char* name;
  // Takes f64, f32, f16 and bf16, and a count that kVectorMultiple divides. Unless `guarded`, it
  // ignores `fill`, and a NaN or infinity shows only as a sum that is not finite.
  KernelSums<double> (*sum)(const Block& block, bool guarded);
};

// Those that this processor can run, fastest first. The last has no `sum`: it is the scalar twin.
const std::vector<DriftKernel>& usable_drift_kernels();

// Any types and count, with range and precision to spare for f64 and 64-bit integers. Slow.
KernelSums<long double> sum_exactly(const Block& block);

// measure_unmasked_drift with a chosen kernel.
Drift measure_drift_with(const DriftKernel& kernel, const Tensor& reference,
                         const Tensor& candidate, double fill, int threads);

// Each is defined only on its own architecture.
KernelSums<double> sum_avx512(const Block& block, bool guarded);
KernelSums<double> sum_avx2(const Block& block, bool guarded);
KernelSums<double> sum_neon(const Block& block, bool guarded);

}  // namespace driftline
