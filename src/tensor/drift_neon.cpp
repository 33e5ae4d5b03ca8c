#ifdef __aarch64__
#include <arm_neon.h>

#include "tensor/drift_lanes.h"

namespace driftline {
namespace {

struct Neon {
  using Vector = float64x2_t;
  using Narrow = float32x4_t;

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
      return vcvt_f64_f32(vget_low_f32(widen<Type>(vreinterpret_u16_u32(vdup_n_u32(pair)))));
    }
  }

  template <DType Type>
  static Narrow load_narrow(const std::byte* from) {
    return widen<Type>(vreinterpret_u16_u8(vld1_u8(reinterpret_cast<const std::uint8_t*>(from))));
  }

  template <DType Type>
  static Narrow widen(uint16x4_t halves) {
    if constexpr (Type == DType::f16) return vcvt_f32_f16(vreinterpret_f16_u16(halves));
    return vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
  }

  static Narrow min(Narrow a, Narrow b) { return vminq_f32(a, b); }
  static Narrow max(Narrow a, Narrow b) { return vmaxq_f32(a, b); }
  static Narrow abs(Narrow a) { return vabsq_f32(a); }
  static Vector min(Vector a, Vector b) { return vminq_f64(a, b); }
  static Vector max(Vector a, Vector b) { return vmaxq_f64(a, b); }
  static Vector abs(Vector a) { return vabsq_f64(a); }
};

}  // namespace

KernelSums<double> sum_neon(const Block& block, bool guarded) {
  return LaneSums<Neon>::sum(block, guarded);
}

}  // namespace driftline
#endif
