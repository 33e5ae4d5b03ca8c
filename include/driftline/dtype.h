// Element types, and conversion of single elements.
#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace driftline {

enum class DType : std::uint8_t {
  f64,
  f32,
  f16,
  bf16,
  f8e4m3,  // the "fn" variant: no infinities
  f8e5m2,
  i64,
  i32,
  i16,
  i8,
  u64,
  u32,
  u16,
  u8,
  boolean,
};

// "f32", "bf16", "i64", "bool", ...
std::string_view dtype_name(DType dtype);
std::optional<DType> dtype_from_name(std::string_view name);

std::int64_t dtype_bytes(DType dtype);
bool is_float(DType dtype);

// The largest relative error of one rounding (2^-24 for f32); 0 for integers.
double rounding_step(DType dtype);

// Reads or writes one element at any alignment. Floats round to nearest even; integers saturate.
double load_element(DType dtype, const std::byte* from);
void store_element(DType dtype, double value, std::byte* to);

// The number that a 4-bit float (E2M1) stands for; it has no DType, since two share a byte.
double fp4_value(int code);

// `value` as `dtype` would hold it.
double round_to(DType dtype, double value);

}  // namespace driftline
