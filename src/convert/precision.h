// The precisions that a layer can be converted to.
#pragma once
#include <array>
#include <cstdint>
#include <string_view>

#include "driftline/dtype.h"

namespace driftline {

enum class Precision : std::uint8_t {
  fp32,
  fp16,
  bf16,
  block8,
  block8_int8,
  int8,
  int8_static,
  block4,
  block4_int8,
};

struct PrecisionTraits {
  Precision precision;
  std::string_view name;
  int block_bits = 0;  // of weights in blocks; 0 for the others
  bool integer_activations = false;
};

// In the order of Precision: roughly, the most accurate first.
inline constexpr auto kPrecisions =
    std::to_array<PrecisionTraits>({{Precision::fp32, "fp32"},
                                    {Precision::fp16, "fp16"},
                                    {Precision::bf16, "bf16"},
                                    {Precision::block8, "block8", 8},
                                    {Precision::block8_int8, "block8-int8", 8, true},
                                    {Precision::int8, "int8", 0, true},
                                    {Precision::int8_static, "int8-static", 0, true},
                                    {Precision::block4, "block4", 4},
                                    {Precision::block4_int8, "block4-int8", 4, true}});

inline const PrecisionTraits& traits_of(Precision precision) {
  return kPrecisions[static_cast<std::size_t>(precision)];
}

inline bool is_narrow_float(Precision precision) {
  return precision == Precision::fp16 || precision == Precision::bf16;
}

inline DType narrow_dtype(Precision narrow) {
  return narrow == Precision::fp16 ? DType::f16 : DType::bf16;
}

// The oldest ONNX operator set that can express it.
inline int first_opset(Precision precision) {
  if (precision == Precision::bf16) return 13;
  return precision == Precision::int8 || precision == Precision::int8_static ? 11 : 7;
}

// Throws Error, listing the names, if there is none of that name.
Precision precision_named(std::string_view name);

}  // namespace driftline
