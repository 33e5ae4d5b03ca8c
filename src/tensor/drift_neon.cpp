#ifdef __aarch64__
#include <arm_neon.h>

#include "tensor/drift_lanes.h"

namespace driftline {
namespace {

struct Neon {
  using Vector = float64x2_t;

  template <DType Type>
  static Vector load(const std::byte* from) {
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(from);
    if constexpr (Type == DType::f64) {
      return vreinterpretq_f64_u8(vld1q_u8(bytes));
    } else if constexpr (Type == DType::f32) {
      return vcvt_f64_f32(vreinterpret_f32_u8(vld1_u8(bytes)));
    } else {
      std::uint32_t pair = 0;
      __builtin_memcpy(&pair, bytes, sizeof pair);
      const uint16x4_t halves = vreinterpret_u16_u32(vdup_n_u32(pair));
      const float32x4_t floats = Type == DType::f16
                                     ? vcvt_f32_f16(vreinterpret_f16_u16(halves))
                                     : vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
      return vcvt_f64_f32(vget_low_f32(floats));
    }
  }

  static Vector min(Vector a, Vector b) { return vminq_f64(a, b); }
  static Vector max(Vector a, Vector b) { return vmaxq_f64(a, b); }
  static Vector abs(Vector a) { return vabsq_f64(a); }
};

}  // namespace

Sums<double> sum_neon(const Block& block, bool guarded) {
  return LaneSums<Neon>::sum(block, guarded);
}

}  // namespace driftline
#endif
