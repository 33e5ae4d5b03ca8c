// The ways in which the tensors of several ranks may make one tensor. No dump says which it is,
// so each is offered, and the caller keeps the one whose values fit.
#pragma once
#include <functional>
#include <span>
#include <vector>

#include "driftline/tensor.h"

namespace driftline {

// An element of one rank's tensor, by its row-major position.
using RankElement = std::function<double(int rank, std::int64_t position)>;

// Each run of `block` elements on a rank gives the pieces, in turn, of one run of the result.
// Two ranks of a fused gate and up, 3 wide each:  block 6; pieces {0,0,3} {1,0,3} {0,3,3} {1,3,3}.
struct Joining {
  enum class Kind : std::uint8_t {
    copies,  // each rank should hold all of it; the pieces name rank 0
    sum,     // each rank holds a partial sum; likewise
    split,
  };
  struct Piece {
    int rank = 0;
    std::int64_t offset = 0;
    std::int64_t length = 0;
  };
  struct Place {
    int rank = 0;
    std::int64_t position = 0;
  };

  Kind kind = Kind::copies;
  int ranks = 1;
  Shape shape;
  std::int64_t block = 1;
  std::vector<Piece> pieces;
  Shape parts;  // the joined widths of fused projections; empty if it is not fused

  [[nodiscard]] Place locate(std::int64_t position) const;
  [[nodiscard]] double at(std::int64_t position, const RankElement& element) const;

  // Takes the ranks' elements as floats, and gives the result's. Of copies, it takes `copy`'s.
  [[nodiscard]] std::vector<float> apply(std::span<const std::vector<float>> tensors,
                                         int copy = 0) const;

  // Part of the last axis, which must be the one that the pieces run along.
  [[nodiscard]] Joining columns(std::int64_t start, std::int64_t length) const;
};

// For ranks that each hold a tensor of `shape`, likeliest first. Only axes from `first_axis` on may
// be split, and only elements at `positions` are looked at.
std::vector<Joining> joinings(const Shape& shape, int ranks, std::size_t first_axis,
                              std::span<const std::int64_t> positions, const RankElement& element);

// The mean of |a - b| over the mean size of both: 0 if equal, and about 1.4 if unrelated. Outliers
// weigh less than in an L2 error. Pairs that are not finite, or are both masked, are left out.
double sample_distance(std::span<const float> a, std::span<const float> b);

}  // namespace driftline
