#include <doctest/doctest.h>

#include <algorithm>

#include "reference/graph.h"

namespace driftline {
namespace {

// A pass on 4 rows of 4 tokens, so that no size tells an axis. Only the last token of row 1 is
// padding.
class Pass {
 public:
  Pass() {
    std::vector<float> mask(16, 1);
    mask[7] = 0;
    graph.masks = {{"attention_mask", make_tensor({4, 4}, mask)}};
    graph.values = {{Value::Kind::input, "x", DType::f32, {4, 4, 16}}};
  }

  ValueId add(const std::string& name, const Shape& shape,
              std::map<std::string, Argument, std::less<>> arguments) {
    const auto id = static_cast<ValueId>(graph.values.size());
    graph.values.push_back({.shape = shape});
    Operation operation{name, std::move(arguments), {}, {id}};
    for (const auto& [key, argument] : operation.arguments)
      operation.inputs.insert(operation.inputs.end(), argument.values.begin(),
                              argument.values.end());
    graph.operations.push_back(operation);
    trace_axes(graph, 4);
    return id;
  }

  // The first padded entry, and how many there are.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> padding(ValueId value) const {
    const std::vector<std::uint8_t> marks = graph.padded(value);
    return {std::ranges::find(marks, 1) - marks.begin(), std::ranges::count(marks, 1)};
  }

  ReferenceGraph graph;
};

Argument tensor(ValueId value) { return {{value}}; }
Argument numbers(std::vector<double> values) { return {{}, std::move(values)}; }
using Found = std::pair<std::int64_t, std::int64_t>;

TEST_CASE("tokens are followed through an attention whose axes all have one size") {
  Pass pass;
  const Shape four{4, 4, 4, 4};
  const ValueId split = pass.add("view", four, {{"self", tensor(0)}});
  CHECK(pass.padding(split) == Found(7 * 16, 16));
  const ValueId heads =
      pass.add("transpose", four,
               {{"self", tensor(split)}, {"dim0", numbers({1})}, {"dim1", numbers({-2})}});
  CHECK(pass.padding(heads) == Found(64 + 12, 16));
  const ValueId keys =
      pass.add("permute", four, {{"self", tensor(split)}, {"dims", numbers({0, 2, 3, 1})}});
  const ValueId scores =
      pass.add("matmul", four, {{"self", tensor(heads)}, {"other", tensor(keys)}});
  CHECK(pass.graph.values[scores].axes.tokens.axis == 2);
  CHECK(pass.graph.values[scores].axes.keys.axis == 3);
  CHECK(pass.padding(pass.add("reshape", {16, 4, 4}, {{"self", tensor(scores)}})) ==
        Found(64 + 12, 16));
  const ValueId summed = pass.add(
      "einsum", four, {{"equation", {{}, {}, "bqhd,bkhd->bhqk"}}, {"tensors", {{split, split}}}});
  CHECK(pass.padding(summed) == Found(64 + 12, 16));
}

TEST_CASE("a cut keeps its tokens' places, and what sums or reorders them has no padding") {
  Pass pass;
  const ValueId last = pass.add(
      "slice", {4, 1, 16}, {{"self", tensor(0)}, {"dim", numbers({1})}, {"start", numbers({-1})}});
  CHECK(pass.padding(last) == Found(16, 16));
  const ValueId split = pass.add("view", {4, 4, 4, 4}, {{"self", tensor(0)}});
  CHECK(pass.padding(pass.add("mean", {4, 4, 4}, {{"self", tensor(split)}, {"dim", numbers({1})}}))
            .second == 0);
  CHECK(pass.padding(pass.add("mean", {4, 4, 4},
                              {{"self", tensor(split)}, {"dim", numbers({2})}})) == Found(28, 4));
  const ValueId flipped =
      pass.add("flip", {4, 4, 16}, {{"self", tensor(0)}, {"dims", numbers({1})}});
  CHECK(pass.padding(flipped).second == 0);
  CHECK(pass.padding(pass.add("add", {4, 4, 16}, {{"self", tensor(flipped)}, {"other", tensor(0)}}))
            .second == 16);
}

TEST_CASE("an output keeps its axes in a pass of other sizes") {
  Pass pass;
  const Axes axes = pass.graph.values[pass.add("view", {16, 16}, {{"self", tensor(0)}})].axes;
  const std::vector<TokenMask> masks{{"attention_mask", make_tensor({2, 3}, {1, 1, 1, 0, 1, 1})}};
  CHECK(padded_entries({6, 1}, resized(axes, {6, 1}, masks), masks) ==
        std::vector<std::uint8_t>{0, 0, 0, 1, 0, 0});
}

}  // namespace
}  // namespace driftline
