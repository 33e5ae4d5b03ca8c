// The ways in which one tensor's elements may lie inside another's.
#pragma once
#include <vector>

#include "driftline/tensor.h"

namespace driftline {

// Walking `shape` in row-major order, with `strides` from `offset`, visits the candidate's
// elements in the reference's order.
struct Layout {
  Shape shape;
  Shape strides;
  std::int64_t offset = 0;

  [[nodiscard]] std::int64_t position(std::int64_t reference_position) const;

  // A row-major `candidate` in the reference's order and shape; a copy only where it must be.
  [[nodiscard]] Tensor apply(const Tensor& candidate, const Shape& reference) const;

  // The inverse: `candidate` with the elements that this layout visits taken from `reference`.
  [[nodiscard]] Tensor scatter(const Tensor& reference, const Tensor& candidate) const;

  auto operator<=>(const Layout&) const = default;
};

// For equal sizes: the same order first, then each transposition that the shapes allow.
// [B, T, H*D] holds [B, H, T, D], for one.
std::vector<Layout> rearrangements(const Shape& candidate, const Shape& reference);

// For a mask or table that one side has expanded and the other has not.
std::vector<Layout> broadcasts(const Shape& candidate, const Shape& reference);

// For a fused projection, whose last axis holds the reference's and more.
std::vector<Layout> slices(const Shape& candidate, const Shape& reference);

// Positions spread over a tensor of that size, the same each time.
std::vector<std::int64_t> sample_positions(std::int64_t size, int count);

}  // namespace driftline
