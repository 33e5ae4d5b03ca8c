#include "driftline/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace driftline {
namespace {

struct Traits {
  std::string_view name;
  int bytes;
  int fraction_bits;  // 0 for integers
};

// In the order of DType.
constexpr auto kTraits = std::to_array<Traits>({{"f64", 8, 52},
                                                {"f32", 4, 23},
                                                {"f16", 2, 10},
                                                {"bf16", 2, 7},
                                                {"f8e4m3", 1, 3},
                                                {"f8e5m2", 1, 2},
                                                {"i64", 8, 0},
                                                {"i32", 4, 0},
                                                {"i16", 2, 0},
                                                {"i8", 1, 0},
                                                {"u64", 8, 0},
                                                {"u32", 4, 0},
                                                {"u16", 2, 0},
                                                {"u8", 1, 0},
                                                {"bool", 1, 0}});

const Traits& traits(DType dtype) { return kTraits[static_cast<std::size_t>(dtype)]; }

template <typename T>
T read_as(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void write_as(T value, std::byte* to) {
  std::memcpy(to, &value, sizeof value);
}

template <typename T>
void write_saturated(double value, std::byte* to) {
  using Limits = std::numeric_limits<T>;
  if (value >= static_cast<double>(Limits::max())) {
    write_as<T>(Limits::max(), to);
  } else {
    const double low = static_cast<double>(Limits::min());
    write_as<T>(static_cast<T>(std::isnan(value) ? 0 : std::max(value, low)), to);
  }
}

// A float of at most 16 bits: sign, exponent, fraction.
class SmallFloat {
 public:
  explicit SmallFloat(DType dtype)
      : fraction_bits_(traits(dtype).fraction_bits),
        sign_(1U << ((8 * traits(dtype).bytes) - 1)),
        bias_(static_cast<int>(sign_ >> (fraction_bits_ + 1)) - 1),
        // e4m3 has no infinity: only the all-ones pattern is special.
        first_special_(dtype == DType::f8e4m3 ? sign_ - 1 : sign_ - (1U << fraction_bits_)) {}

  [[nodiscard]] double decode(std::uint32_t bits) const {
    const std::uint32_t magnitude = bits & (sign_ - 1);
    double value = std::numeric_limits<double>::quiet_NaN();
    if (magnitude < first_special_) {
      const int exponent = static_cast<int>(magnitude >> fraction_bits_);
      const std::uint32_t implied = exponent > 0 ? 1U << fraction_bits_ : 0;
      const std::uint32_t fraction = magnitude & ((1U << fraction_bits_) - 1);
      value = (implied | fraction) * power_of_two(std::max(exponent, 1) - bias_ - fraction_bits_);
    } else if (magnitude == first_special_ && magnitude != sign_ - 1) {
      value = std::numeric_limits<double>::infinity();
    }
    return (bits & sign_) != 0 ? -value : value;
  }

  [[nodiscard]] std::uint32_t encode(double value) const {
    if (std::isnan(value)) return sign_ - 1;
    const std::uint32_t sign = std::signbit(value) ? sign_ : 0;
    if (value == 0) return sign;
    const int exponent = std::max(std::ilogb(value), 1 - bias_);
    if (exponent > bias_ + 1) return sign | first_special_;
    const auto steps = static_cast<std::uint32_t>(
        std::nearbyint(std::abs(value) * power_of_two(fraction_bits_ - exponent)));
    const auto base = static_cast<std::uint32_t>(exponent + bias_ - 1) << fraction_bits_;
    return sign | std::min(base + steps, first_special_);
  }

 private:
  static double power_of_two(int exponent) {
    return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52U);
  }

  int fraction_bits_;
  std::uint32_t sign_;
  int bias_;
  std::uint32_t first_special_;
};

}  // namespace

std::string_view dtype_name(DType dtype) { return traits(dtype).name; }

std::optional<DType> dtype_from_name(std::string_view name) {
  for (std::size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::int64_t dtype_bytes(DType dtype) { return traits(dtype).bytes; }

bool is_float(DType dtype) { return traits(dtype).fraction_bits > 0; }

double rounding_step(DType dtype) {
  return is_float(dtype) ? std::ldexp(1.0, -traits(dtype).fraction_bits - 1) : 0.0;
}

double load_element(DType dtype, const std::byte* from) {
  switch (dtype) {
    case DType::f64:
      return read_as<double>(from);
    case DType::f32:
      return read_as<float>(from);
    case DType::f16:
    case DType::bf16:
      return SmallFloat(dtype).decode(read_as<std::uint16_t>(from));
    case DType::f8e4m3:
    case DType::f8e5m2:
      return SmallFloat(dtype).decode(read_as<std::uint8_t>(from));
    case DType::i64:
      return static_cast<double>(read_as<std::int64_t>(from));
    case DType::i32:
      return read_as<std::int32_t>(from);
    case DType::i16:
      return read_as<std::int16_t>(from);
    case DType::i8:
      return read_as<std::int8_t>(from);
    case DType::u64:
      return static_cast<double>(read_as<std::uint64_t>(from));
    case DType::u32:
      return read_as<std::uint32_t>(from);
    case DType::u16:
      return read_as<std::uint16_t>(from);
    case DType::u8:
      return read_as<std::uint8_t>(from);
    case DType::boolean:
      return read_as<std::uint8_t>(from) != 0 ? 1 : 0;
  }
  return 0;
}

void store_element(DType dtype, double value, std::byte* to) {
  switch (dtype) {
    case DType::f64:
      return write_as(value, to);
    case DType::f32:
      return write_as(static_cast<float>(value), to);
    case DType::f16:
    case DType::bf16:
      return write_as(static_cast<std::uint16_t>(SmallFloat(dtype).encode(value)), to);
    case DType::f8e4m3:
    case DType::f8e5m2:
      return write_as(static_cast<std::uint8_t>(SmallFloat(dtype).encode(value)), to);
    case DType::i64:
      return write_saturated<std::int64_t>(value, to);
    case DType::i32:
      return write_saturated<std::int32_t>(value, to);
    case DType::i16:
      return write_saturated<std::int16_t>(value, to);
    case DType::i8:
      return write_saturated<std::int8_t>(value, to);
    case DType::u64:
      return write_saturated<std::uint64_t>(value, to);
    case DType::u32:
      return write_saturated<std::uint32_t>(value, to);
    case DType::u16:
      return write_saturated<std::uint16_t>(value, to);
    case DType::u8:
      return write_saturated<std::uint8_t>(value, to);
    case DType::boolean:
      return write_as<std::uint8_t>(value != 0 ? 1 : 0, to);
  }
}

double fp4_value(int code) {
  constexpr std::array<double, 8> kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code & 8) != 0 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

double round_to(DType dtype, double value) {
  std::array<std::byte, 8> bytes{};
  store_element(dtype, value, bytes.data());
  return load_element(dtype, bytes.data());
}

}  // namespace driftline
