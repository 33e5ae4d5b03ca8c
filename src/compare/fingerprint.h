// A few elements of a tensor, enough to tell cheaply which other tensor it resembles.
#pragma once
#include <array>

#include "driftline/tensor.h"

namespace driftline {

// Values at or below this may be a mask's fill: -1e4 is the mildest in use.
inline constexpr double kMildestFill = -9000;

// Tensors of one size are sampled at the same row-major positions. Small ones repeat, and mask
// fills and values that are not finite read as 0.
using Fingerprint = std::array<double, 64>;

Fingerprint fingerprint_of(const Tensor& tensor);

// |a - b| over the larger of their norms: 0 if equal, about 1.4 if unrelated, and at most 2.
double separation(const Fingerprint& a, const Fingerprint& b);

// Whether the sample says nothing about which tensor it came from.
bool is_constant(const Fingerprint& fingerprint);

// The 16-bit type that a wider tensor's values all fit, as they do when an engine widens what it
// dumps; otherwise the tensor's own type. Whole numbers and other short values prove nothing.
DType apparent_dtype(const Tensor& tensor);

}  // namespace driftline
