#ifdef __x86_64__
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#endif
#include <immintrin.h>

#include "tensor/drift_lanes.h"

namespace driftline {
namespace {

struct Avx512 {
  using Vector = __m512d;
  using Narrow = __m512;

  template <DType Type>
  static Vector load(const std::byte* from) {
    if constexpr (Type == DType::f64) {
      return _mm512_loadu_pd(from);
    } else if constexpr (Type == DType::f32) {
      return _mm512_cvtps_pd(_mm256_loadu_ps(reinterpret_cast<const float*>(from)));
    } else {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
      if constexpr (Type == DType::f16) return _mm512_cvtps_pd(_mm256_cvtph_ps(halves));
      const __m256i widened = _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
      return _mm512_cvtps_pd(_mm256_castsi256_ps(widened));
    }
  }

  template <DType Type>
  static Narrow load_narrow(const std::byte* from) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from));
    if constexpr (Type == DType::f16) return _mm512_cvtph_ps(halves);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
  }

  static Narrow min(Narrow a, Narrow b) { return _mm512_min_ps(a, b); }
  static Narrow max(Narrow a, Narrow b) { return _mm512_max_ps(a, b); }
  static Narrow abs(Narrow a) { return _mm512_abs_ps(a); }
  static Vector min(Vector a, Vector b) { return _mm512_min_pd(a, b); }
  static Vector max(Vector a, Vector b) { return _mm512_max_pd(a, b); }
  static Vector abs(Vector a) { return _mm512_abs_pd(a); }
};

}  // namespace

KernelSums<double> sum_avx512(const Block& block, bool guarded) {
  return LaneSums<Avx512>::sum(block, guarded);
}

}  // namespace driftline
#endif
