#include "judge/charts.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "support/lists.h"

namespace driftline {
namespace {

constexpr std::int64_t kMostRows = 48;
constexpr std::int64_t kMostColumns = 96;

// Negative for an entry that does not count.
float difference(float expected, float got, bool masked) {
  if (masked && expected <= kMaskFill && got <= kMaskFill) return -1;
  if (expected == got || (std::isnan(expected) && std::isnan(got))) return 0;
  const float size = std::abs(got - expected);
  return std::isnan(size) ? std::numeric_limits<float>::infinity() : size;
}

}  // namespace

std::optional<ErrorMap> map_error(const Tensor& reference, const Tensor& candidate,
                                  const Ignored& ignored, int token_axis) {
  const Shape& shape = reference.shape;
  if (!is_float(reference.dtype) || reference.size() < 2 || reference.size() != candidate.size())
    return std::nullopt;
  // Entries are laid out as [outer, heads, length, inner], and drawn as [outer x length, the rest].
  const bool by_token = token_axis >= 0 && token_axis <= 2;
  const std::int64_t heads = token_axis == 2 ? shape[1] : 1;
  const std::int64_t length = by_token ? shape[token_axis] : 1;
  const std::int64_t inner = by_token ? row_major_strides(shape)[token_axis] : shape.back();
  ErrorMap map{.shape = shape, .by_token = by_token, .columns = heads * inner};
  map.rows = reference.size() / map.columns;
  map.width = std::min(map.columns, kMostColumns);
  const std::int64_t height = std::min(map.rows, kMostRows);
  map.cells.assign(height * map.width, -1);

  const Floats ref(reference);
  const Floats got(candidate);
  double squares = 0;
  std::int64_t count = 0;
  for (std::int64_t line = 0; line < ref.size() / inner; ++line) {
    const std::int64_t row = (line / (heads * length) * length) + (line % length);
    float* cells = &map.cells[row * height / map.rows * map.width];
    for (std::int64_t i = 0; i < inner; ++i) {
      const std::int64_t at = (line * inner) + i;
      const float size = difference(ref[at], got[at], ignored.masked);
      if (size < 0 || (!ignored.padded.empty() && ignored.padded[at] != 0)) continue;
      float& cell = cells[((line / length % heads * inner) + i) * map.width / map.columns];
      cell = std::max(cell, size);
      if (!std::isfinite(ref[at]) || (ignored.masked && ref[at] <= kMaskFill)) continue;
      squares += static_cast<double>(ref[at]) * ref[at];
      ++count;
    }
  }
  const double scale = squares > 0 ? std::sqrt(squares / static_cast<double>(count)) : 1;
  for (float& cell : map.cells) cell = cell > 0 ? static_cast<float>(cell / scale) : cell;
  return map;
}

Charts& charts_of(Report& report) {
  // Copies of a report share their charts until one of them changes.
  if (report.charts.use_count() != 1)
    report.charts = std::make_shared<Charts>(report.charts ? *report.charts : Charts());
  return *report.charts;
}

void Charts::add(const Charts& more) {
  append(courses, more.courses);
  append(steps, more.steps);
  append(maps, more.maps);
}

void Charts::name(const std::string& stream) {
  const auto name_all = [&](auto& items) {
    for (auto& item : items) item.stream = item.stream.empty() ? stream : item.stream;
  };
  name_all(courses);
  name_all(steps);
  name_all(maps);
}

}  // namespace driftline
