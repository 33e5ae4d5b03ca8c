#ifdef __x86_64__
#include <immintrin.h>

#include "tensor/drift_lanes.h"

namespace driftline {
namespace {

struct Avx2 {
  using Vector = __m256d;
  using Narrow = __m256;

  template <DType Type>
  static Vector load(const std::byte* from) {
    if constexpr (Type == DType::f64) {
      return _mm256_loadu_pd(reinterpret_cast<const double*>(from));
    } else if constexpr (Type == DType::f32) {
      return _mm256_cvtps_pd(_mm_loadu_ps(reinterpret_cast<const float*>(from)));
    } else if constexpr (Type == DType::f16) {
      return _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadu_si64(from)));
    } else {
      const __m128i widened = _mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from));
      return _mm256_cvtps_pd(_mm_castsi128_ps(widened));
    }
  }

  template <DType Type>
  static Narrow load_narrow(const std::byte* from) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
    if constexpr (Type == DType::f16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }

  static Narrow min(Narrow a, Narrow b) { return _mm256_min_ps(a, b); }
  static Narrow max(Narrow a, Narrow b) { return _mm256_max_ps(a, b); }
  static Narrow abs(Narrow a) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0F), a); }
  static Vector min(Vector a, Vector b) { return _mm256_min_pd(a, b); }
  static Vector max(Vector a, Vector b) { return _mm256_max_pd(a, b); }
  static Vector abs(Vector a) { return _mm256_andnot_pd(_mm256_set1_pd(-0.0), a); }
};

}  // namespace

KernelSums<double> sum_avx2(const Block& block, bool guarded) {
  return LaneSums<Avx2>::sum(block, guarded);
}

}  // namespace driftline
#endif
