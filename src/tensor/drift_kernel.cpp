#include "tensor/drift_kernel.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace driftline {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 64,
              "exact comparison of 64-bit integers needs a long double that holds them");

template <typename Integer>
long double load_integer(const std::byte* from) {
  Integer value = 0;
  std::memcpy(&value, from, sizeof value);
  return static_cast<long double>(value);
}

long double load_exactly(KernelRun run, std::int64_t index) {
  const std::byte* from = run.data + (index * dtype_bytes(run.dtype));
  if (run.dtype == DType::i64) return load_integer<std::int64_t>(from);
  if (run.dtype == DType::u64) return load_integer<std::uint64_t>(from);
  return load_element(run.dtype, from);
}

std::vector<DriftKernel> detect_kernels() {
  std::vector<DriftKernel> kernels;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
    kernels.push_back({"avx512", sum_avx512});
  }
  // Every processor with both also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    kernels.push_back({"avx2", sum_avx2});
  }
#elif defined(__aarch64__)
  kernels.push_back({"neon", sum_neon});
#endif
  kernels.push_back({"scalar", nullptr});
  return kernels;
}

}  // namespace

const std::vector<DriftKernel>& usable_drift_kernels() {
  static const std::vector<DriftKernel> kernels = detect_kernels();
  return kernels;
}

KernelSums<long double> sum_exactly(const Block& block) {
  KernelSums<long double> sums{};
  sums.reference_min = std::numeric_limits<long double>::infinity();
  sums.reference_max = -sums.reference_min;
  for (std::int64_t i = 0; i < block.count; ++i) {
    const long double reference = load_exactly(block.reference, i);
    const long double candidate = load_exactly(block.candidate, i);
    if (reference <= block.fill && candidate <= block.fill) continue;
    if (!std::isfinite(reference) || !std::isfinite(candidate)) {
      const bool agree = reference == candidate || (std::isnan(reference) && std::isnan(candidate));
      ++sums.nonfinite;
      sums.disagreeing += agree ? 0 : 1;
      continue;
    }
    const long double error = candidate - reference;
    sums.reference_squares += reference * reference;
    sums.candidate_squares += candidate * candidate;
    sums.error_squares += error * error;
    sums.dot += reference * candidate;
    sums.max_abs = std::max(sums.max_abs, std::abs(error));
    sums.reference_min = std::min(sums.reference_min, reference);
    sums.reference_max = std::max(sums.reference_max, reference);
    sums.unequal += error == 0 ? 0 : 1;
  }
  return sums;
}

}  // namespace driftline
