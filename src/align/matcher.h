// Finds the candidate tensor that holds a reference value, by value alone.
#pragma once
#include <optional>
#include <span>
#include <vector>

#include "align/window.h"
#include "judge/judge.h"

namespace driftline {

// One reading of a candidate tensor as a reference value, ranked on a few samples.
struct Guess {
  std::string name;
  Layout layout;
  double error = 0;
  bool unsorted = false;  // its rows are as they were before the reference reordered its own
};

struct Match {
  Pair pair;
  Agreement agreement;
};

class Matcher {
 public:
  Matcher(const ReferenceGraph& graph, Judge& judge, Window& window)
      : graph_(graph), judge_(judge), window_(window) {}

  // Readings of the named tensors, closest first; ties keep the order of `names`. Readings with
  // the same samples count once. With `parts`, wider tensors are tried as fused projections.
  [[nodiscard]] std::vector<Guess> guesses(ValueId value, const Tensor& expected,
                                           std::span<const std::string> names, bool parts) const;

  [[nodiscard]] Pair pair(ValueId value, const Tensor& expected, const Guess& guess) const;

  // The tensor that agrees with `expected`, or failing that the nearest one that comes close.
  // `level` is where the value is expected, and `given` a stand-in that `expected` was computed
  // from.
  std::optional<Match> find(ValueId value, const Tensor& expected, int level,
                            const Pair* given = nullptr);

  // The reference now holds groups of `group` rows in that order, as for attention within windows.
  // The candidate may leave them where they were, and mask instead. Only the first order counts.
  void note_order(const Tensor& order, std::int64_t group);

 private:
  [[nodiscard]] std::int64_t block_of(const Shape& shape) const;
  [[nodiscard]] std::int64_t before_sorting(std::int64_t position, std::int64_t block) const;

  const ReferenceGraph& graph_;
  Judge& judge_;
  Window& window_;
  Shape order_;
  std::int64_t group_ = 1;
};

}  // namespace driftline
