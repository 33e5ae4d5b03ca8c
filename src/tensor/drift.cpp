// The tensors are cut into pieces by their shape and strides alone. Threads take pieces, and the
// pieces' sums are added in a fixed order. Each block of a piece takes the fastest path that is
// right for it: plain lanes, lanes that guard against NaN and infinity, or the scalar twin.
#include "driftline/drift.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "driftline/error.h"
#include "support/files.h"
#include "support/parallel.h"
#include "tensor/drift_kernel.h"

namespace driftline {
namespace {

constexpr std::int64_t kPieceElements = std::int64_t{1} << 19;
constexpr std::int64_t kBlockElements = 4096;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr KernelSums<long double> kNoSums{0, 0, 0, 0, 0, kInfinity, -kInfinity, 0, 0, 0};

using Widened = std::array<double, kBlockElements>;

struct Piece {
  Tensor reference;
  Tensor candidate;
};

template <typename Real>
void add(KernelSums<long double>& total, const KernelSums<Real>& part) {
  total.reference_squares += part.reference_squares;
  total.candidate_squares += part.candidate_squares;
  total.error_squares += part.error_squares;
  total.dot += part.dot;
  total.max_abs = std::max<long double>(total.max_abs, part.max_abs);
  total.reference_min = std::min<long double>(total.reference_min, part.reference_min);
  total.reference_max = std::max<long double>(total.reference_max, part.reference_max);
  total.nonfinite += part.nonfinite;
  total.disagreeing += part.disagreeing;
  total.unequal += part.unequal;
}

// False if a value is too large for a double to hold exactly.
template <typename Integer>
bool widen_integers(const std::byte* from, std::int64_t count, Widened& to) {
  bool exact = true;
  for (std::int64_t i = 0; i < count; ++i) {
    Integer value = 0;
    std::memcpy(&value, from + (i * sizeof value), sizeof value);
    to[i] = static_cast<double>(value);
    if constexpr (sizeof value == 8) exact &= std::abs(to[i]) < 0x1p53;
  }
  return exact;
}

template <DType Type>
bool widen_bytes(const std::byte* from, std::int64_t count, Widened& to) {
  static const std::array<double, 256> values = [] {
    std::array<double, 256> table{};
    for (std::size_t bits = 0; bits < table.size(); ++bits) {
      const auto byte = static_cast<std::byte>(bits);
      table[bits] = load_element(Type, &byte);
    }
    return table;
  }();
  for (std::int64_t i = 0; i < count; ++i) to[i] = values[static_cast<std::size_t>(from[i])];
  return true;
}

// The run in a type that the lanes load, or nothing if that would round it.
std::optional<KernelRun> loadable(KernelRun run, std::int64_t count, Widened& buffer) {
  const auto through = [&](auto widen) -> std::optional<KernelRun> {
    if (!widen(run.data, count, buffer)) return std::nullopt;
    return KernelRun{DType::f64, reinterpret_cast<const std::byte*>(buffer.data())};
  };
  switch (run.dtype) {
    case DType::f8e4m3:
      return through(widen_bytes<DType::f8e4m3>);
    case DType::f8e5m2:
      return through(widen_bytes<DType::f8e5m2>);
    case DType::boolean:
      return through(widen_bytes<DType::boolean>);
    case DType::i8:
      return through(widen_bytes<DType::i8>);
    case DType::u8:
      return through(widen_bytes<DType::u8>);
    case DType::i16:
      return through(widen_integers<std::int16_t>);
    case DType::u16:
      return through(widen_integers<std::uint16_t>);
    case DType::i32:
      return through(widen_integers<std::int32_t>);
    case DType::u32:
      return through(widen_integers<std::uint32_t>);
    case DType::i64:
      return through(widen_integers<std::int64_t>);
    case DType::u64:
      return through(widen_integers<std::uint64_t>);
    default:
      return run;
  }
}

bool all_finite(const KernelSums<double>& sums) {
  return std::isfinite(sums.reference_squares + sums.candidate_squares + sums.error_squares);
}

// Whether squares of f64 elements may have been too small for a double.
bool underflowed(const Block& block, const KernelSums<double>& sums) {
  constexpr double kSmallestSafe = 1e-280;
  if (block.reference.dtype != DType::f64 && block.candidate.dtype != DType::f64) return false;
  const bool zeros = sums.unequal == 0 && sums.reference_min >= 0 && sums.reference_max <= 0;
  return !zeros && (std::min(sums.reference_squares, sums.candidate_squares) < kSmallestSafe ||
                    (sums.unequal > 0 && sums.error_squares < kSmallestSafe));
}

// Nothing if only the scalar twin can be trusted with the block. `guarded` stays set once a block
// needs it, since masks and overflows come in runs.
std::optional<KernelSums<double>> sum_in_lanes(const DriftKernel& kernel, const Block& block,
                                               bool& guarded) {
  Widened reference_buffer;
  Widened candidate_buffer;
  const std::optional<KernelRun> reference =
      loadable(block.reference, block.count, reference_buffer);
  const std::optional<KernelRun> candidate =
      loadable(block.candidate, block.count, candidate_buffer);
  if (!reference || !candidate) return std::nullopt;
  const Block loaded{*reference, *candidate, block.count, block.fill};
  KernelSums<double> sums = kernel.sum(loaded, guarded);
  if (!guarded && !all_finite(sums)) {
    guarded = true;
    sums = kernel.sum(loaded, guarded);
  }
  if (!all_finite(sums) || underflowed(block, sums)) return std::nullopt;
  return sums;
}

KernelSums<long double> sum_piece(const DriftKernel& kernel, const Piece& piece, double fill) {
  const Tensor reference = contiguous(piece.reference);
  const Tensor candidate = contiguous(piece.candidate);
  const std::int64_t size = reference.size();
  const auto block_at = [&](std::int64_t start, std::int64_t count) {
    return Block{{reference.dtype, reference.data + (start * dtype_bytes(reference.dtype))},
                 {candidate.dtype, candidate.data + (start * dtype_bytes(candidate.dtype))},
                 count,
                 fill};
  };
  const std::int64_t in_lanes = kernel.sum == nullptr ? 0 : size - (size % kVectorMultiple);
  KernelSums<long double> total = sum_exactly(block_at(in_lanes, size - in_lanes));
  bool guarded = !std::isnan(fill);
  for (std::int64_t start = 0; start < in_lanes; start += kBlockElements) {
    const Block block = block_at(start, std::min(kBlockElements, in_lanes - start));
    if (const std::optional<KernelSums<double>> sums = sum_in_lanes(kernel, block, guarded)) {
      add(total, *sums);
    } else {
      add(total, sum_exactly(block));
    }
  }
  done_reading(memory_of(piece.reference));
  done_reading(memory_of(piece.candidate));
  return total;
}

// Halves the axis that spans the most memory until the pieces are small, so that a transposed pair
// is read in square tiles.
void cut(const Piece& piece, std::vector<Piece>& pieces) {
  if (piece.reference.size() <= kPieceElements) {
    pieces.push_back(piece);
    return;
  }
  const Shape& shape = piece.reference.shape;
  const Shape reference_strides = strides_of(piece.reference);
  const Shape candidate_strides = strides_of(piece.candidate);
  const auto span = [&](std::size_t axis) {
    return (shape[axis] - 1) * (std::max(reference_strides[axis], candidate_strides[axis]) + 1);
  };
  std::size_t axis = 0;
  for (std::size_t other = 1; other < shape.size(); ++other) {
    if (span(other) > span(axis)) axis = other;
  }
  std::int64_t half = shape[axis] / 2;
  if (half > kBlockElements) half -= half % kBlockElements;
  const auto part = [&](std::int64_t start, std::int64_t length) {
    return Piece{sliced(piece.reference, axis, start, length),
                 sliced(piece.candidate, axis, start, length)};
  };
  cut(part(0, half), pieces);
  cut(part(half, shape[axis] - half), pieces);
}

std::vector<Piece> pieces_of(const Tensor& reference, const Tensor& candidate) {
  const std::int64_t size = reference.size();
  std::vector<Piece> pieces;
  if (size > kPieceElements && reference.is_contiguous() && candidate.is_contiguous()) {
    cut({reshaped(reference, {size}), reshaped(candidate, {size})}, pieces);
  } else if (size > 0) {
    cut({reference, candidate}, pieces);
  }
  return pieces;
}

double ratio(long double numerator, long double denominator, double of_zeros) {
  if (denominator == 0) return numerator == 0 ? of_zeros : kInfinity;
  return static_cast<double>(numerator / denominator);
}

}  // namespace

double Drift::relative_l2() const { return ratio(error_norm, reference_norm, 0); }

double Drift::norm_ratio() const { return ratio(candidate_norm, reference_norm, 1); }

double Drift::cosine() const {
  if (unequal == 0) return 1;
  if (reference_norm == 0 || candidate_norm == 0) return 0;
  return std::clamp(static_cast<double>(dot / reference_norm / candidate_norm), -1.0, 1.0);
}

double Drift::sine() const { return std::sqrt(1 - (cosine() * cosine())); }

Drift measure_drift_with(const DriftKernel& kernel, const Tensor& reference,
                         const Tensor& candidate, double fill, int threads) {
  if (reference.shape != candidate.shape) {
    throw Error("cannot compare " + describe(reference) + " with " + describe(candidate));
  }
  const std::vector<Piece> pieces = pieces_of(reference, candidate);
  std::vector<KernelSums<long double>> parts(pieces.size());
  parallel_for(pieces.size(), threads,
               [&](std::size_t i) { parts[i] = sum_piece(kernel, pieces[i], fill); });
  KernelSums<long double> total = kNoSums;
  for (const KernelSums<long double>& part : parts) add(total, part);
  const bool any = total.reference_min <= total.reference_max;
  return {.count = reference.size(),
          .nonfinite = total.nonfinite,
          .disagreeing = total.disagreeing,
          .unequal = total.unequal,
          .max_abs = static_cast<double>(total.max_abs),
          .reference_min = any ? static_cast<double>(total.reference_min) : 0,
          .reference_max = any ? static_cast<double>(total.reference_max) : 0,
          .reference_norm = std::sqrt(total.reference_squares),
          .candidate_norm = std::sqrt(total.candidate_squares),
          .error_norm = std::sqrt(total.error_squares),
          .dot = total.dot};
}

Drift measure_unmasked_drift(const Tensor& reference, const Tensor& candidate, double fill,
                             int threads) {
  return measure_drift_with(usable_drift_kernels().front(), reference, candidate, fill, threads);
}

Drift measure_drift(const Tensor& reference, const Tensor& candidate, int threads) {
  return measure_unmasked_drift(reference, candidate, std::numeric_limits<double>::quiet_NaN(),
                                threads);
}

}  // namespace driftline
