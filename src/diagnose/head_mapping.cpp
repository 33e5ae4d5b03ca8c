// head-mapping: a head reads another head's keys or values.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "diagnose/inquiry.h"

namespace driftline {
namespace {

// A tensor of [rows, heads, ...] with head `h` taken from head `sources[h]`.
Tensor with_heads(const Tensor& tensor, const std::vector<double>& sources) {
  const Floats from(tensor);
  const auto heads = std::ssize(sources);
  const std::int64_t size = from.size() / tensor.shape[0] / heads;
  std::vector<float> result(from.size());
  for (std::int64_t block = 0; block < tensor.shape[0] * heads; ++block) {
    const std::int64_t source =
        block - (block % heads) + static_cast<std::int64_t>(sources[block % heads]);
    std::copy_n(from.begin() + (source * size), size, result.begin() + (block * size));
  }
  return make_tensor(tensor.shape, std::move(result));
}

// Shared key and value heads are repeated in turn (0, 0, 1, 1); the usual slip tiles them.
bool try_tiling(Inquiry& inquiry, const Propose& propose) {
  Hypothesis all{.summary = "key and value heads are tiled, not repeated",
                 .repair = "that order",
                 .ops = {"Tile", "Expand", "Concat", "Reshape"}};
  std::vector<Change> each;
  for (const int index : inquiry.operations()) {
    const Operation& join = inquiry.operation(index);
    const Shape& before = inquiry.graph.values[join.inputs[0]].shape;
    const Shape& after = inquiry.graph.values[join.outputs[0]].shape;
    const bool joined = join.is({"reshape", "view"}) && before.size() == 5 && after.size() == 4 &&
                        before[1] * before[2] == after[1];
    const bool repeated =
        join.is({"repeat_interleave"}) && before.size() == 4 && before[1] < after[1];
    if (!joined && !repeated) continue;
    std::vector<double> sources;
    std::vector<double> shared;
    for (std::int64_t head = 0; head < after[1]; ++head) {
      const std::int64_t copies = after[1] / before[1];
      shared.push_back(static_cast<double>(head % before[1]));
      sources.push_back(shared.back() * static_cast<double>(copies));
    }
    each.push_back(
        Change().with(join.outputs[0], with_heads(inquiry.value(join.outputs[0]), sources)));
    all.change = all.change.with(each.back());
    all.explanation =
        fmt::format("query heads read the shared heads in the order {}", fmt::join(shared, ", "));
    all.parameters = {{"heads", shared}};
    all.operation = index;
  }
  if (each.size() > 1) each.insert(each.begin(), all.change);
  return std::ranges::any_of(each, [&](const Change& change) {
    all.change = change;
    return propose(all);
  });
}

void try_any_mapping(Inquiry& inquiry, const Propose& propose) {
  const Shape& shape = inquiry.shape;
  if (shape.size() != 4 || shape[1] < 2 || shape[1] > 256 || inquiry.expected.size() == 0) return;
  const std::int64_t size = shape[2] * shape[3];
  std::vector<double> sources;
  for (std::int64_t head = 0; head < shape[1]; ++head) {
    std::pair<double, std::int64_t> best{std::numeric_limits<double>::infinity(), head};
    for (std::int64_t source = 0; source < shape[1]; ++source) {
      double error = 0;
      for (const std::int64_t i : sample_positions(size / 2, 64)) {
        error += std::abs(inquiry.actual[(head * size) + (2 * i)] -
                          inquiry.expected[(source * size) + (2 * i)]);
      }
      best = std::min(best, {error, source});
    }
    sources.push_back(static_cast<double>(best.second));
  }
  propose({.change = Change().with(inquiry.target, with_heads(inquiry.found.expected, sources)),
           .summary = "heads are in the wrong order",
           .explanation = fmt::format("the candidate's heads are the reference's {}",
                                      fmt::join(sources, ", ")),
           .repair = "that order",
           .parameters = {{"heads", sources}},
           .ops = {"Gather", "Tile", "Expand", "Concat"},
           .fitted = true});
}

}  // namespace

void suspect_head_mapping(Inquiry& inquiry, const Propose& propose) {
  const auto attends = [&](int index) {
    return inquiry.operation(index).is({"matmul", "bmm", "einsum"});
  };
  if (try_tiling(inquiry, propose)) return;
  // Axis 1 is heads only around attention; in a picture it is channels.
  const Operation* maker = inquiry.graph.producer(inquiry.target);
  if (std::ranges::any_of(inquiry.graph.live, attends) && maker != nullptr &&
      !maker->name.starts_with("conv"))
    try_any_mapping(inquiry, propose);
}

}  // namespace driftline
