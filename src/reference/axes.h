// Which axes of a value run over the rows of the batch, its tokens, and the keys of an attention.
//
// Sizes cannot tell: 12 tokens and 12 heads look alike. So the inputs' axes are followed through
// every recorded operation. With rows R and tokens T:
//
//   input_ids [R, T] -> embedding [R, T, 768] -> view [R, T, 12, 64] -> transpose [R, 12, T, 64]
//
// Where an operation cannot be followed the role is lost, until a later operand brings it back, as
// a residual does. No entry of such a value counts as padding, so a lost role hides nothing.
#pragma once

#include <vector>

#include "driftline/tensor.h"

namespace driftline {

struct ReferenceGraph;

// [rows, tokens]; zero marks padding.
using TokenMask = NamedTensor;

// Index i of the role is at every position p of `axis` with p / inner % length == i. So the rows of
// a tensor that is [rows x heads, ...] have `inner` equal to the heads.
struct AxisRole {
  int axis = -1;  // -1 if the value has none
  std::int64_t length = 0;
  std::int64_t inner = 1;
  int mask = -1;           // which of the pass's masks it indexes
  std::int64_t first = 0;  // and from which token on

  explicit operator bool() const { return axis >= 0; }
};

struct Axes {
  AxisRole rows;
  AxisRole tokens;
  AxisRole keys;
};

// Sets the `axes` of every value. The pass adds the last `added` tokens of the graph's masks.
void trace_axes(ReferenceGraph& graph, std::int64_t added);

// The axes of the same output in a pass of other sizes, whose last tokens it holds.
Axes resized(Axes axes, const Shape& shape, std::span<const TokenMask> masks);

// Marks the entries that belong to padded tokens; empty if none do.
std::vector<std::uint8_t> padded_entries(const Shape& shape, const Axes& axes,
                                         std::span<const TokenMask> masks);

}  // namespace driftline
