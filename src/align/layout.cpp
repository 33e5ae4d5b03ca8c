#include "align/layout.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace driftline {
namespace {

constexpr std::size_t kMostAxes = 6;
constexpr std::size_t kMostLayouts = 8;

// Whether joining neighbouring axes of `fine` gives `coarse`.
bool refines(const Shape& fine, const Shape& coarse) {
  auto next = fine.begin();
  for (const std::int64_t size : coarse) {
    std::int64_t joined = 1;
    while (joined < size && next != fine.end()) joined *= *next++;
    if (joined != size) return false;
  }
  return true;
}

Shape reordered(const Shape& items, const std::vector<int>& order) {
  Shape result;
  for (const int axis : order) result.push_back(items[axis]);
  return result;
}

}  // namespace

std::int64_t Layout::position(std::int64_t reference_position) const {
  std::int64_t result = offset;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    result += reference_position % shape[axis] * strides[axis];
    reference_position /= shape[axis];
  }
  return result;
}

Tensor Layout::apply(const Tensor& candidate, const Shape& reference) const {
  const std::byte* start = candidate.data + (offset * dtype_bytes(candidate.dtype));
  return reshaped(contiguous({candidate.dtype, shape, strides, start, candidate.owner}), reference);
}

Tensor Layout::scatter(const Tensor& reference, const Tensor& candidate) const {
  const auto [result, data] = allocate_tensor(candidate.dtype, candidate.shape);
  copy_elements(candidate, data);
  for (std::int64_t i = 0; i < reference.size(); ++i) {
    store_element(candidate.dtype, reference.at(i),
                  data + (position(i) * dtype_bytes(candidate.dtype)));
  }
  return result;
}

std::vector<Layout> rearrangements(const Shape& candidate, const Shape& reference) {
  const std::int64_t size = element_count(candidate);
  if (size != element_count(reference)) return {};
  std::vector<Layout> layouts{{{size}, {1}}};
  const Shape actual = squeezed(candidate);
  const Shape expected = squeezed(reference);
  const bool ours_finer = expected.size() > actual.size();
  const Shape& fine = ours_finer ? expected : actual;
  if (size == 0 || fine.size() > kMostAxes) return layouts;
  std::vector<int> order(fine.size());
  std::iota(order.begin(), order.end(), 0);
  while (std::ranges::next_permutation(order).found && layouts.size() < kMostLayouts) {
    const Shape moved = reordered(fine, order);
    if (!refines(moved, ours_finer ? actual : expected)) continue;
    if (!ours_finer) {
      layouts.push_back({moved, reordered(row_major_strides(actual), order)});
      continue;
    }
    Layout& layout = layouts.emplace_back(Layout{expected, expected});
    const Shape strides = row_major_strides(moved);
    for (std::size_t i = 0; i < order.size(); ++i) layout.strides[order[i]] = strides[i];
  }
  return layouts;
}

std::vector<Layout> broadcasts(const Shape& candidate, const Shape& reference) {
  if (element_count(candidate) == element_count(reference) || element_count(candidate) <= 1 ||
      element_count(reference) <= 1)
    return {};
  const Shape strides = row_major_strides(candidate);
  Layout layout{reference, Shape(reference.size(), 0)};
  for (std::size_t back = 1; back <= std::min(candidate.size(), reference.size()); ++back) {
    const std::int64_t actual = candidate[candidate.size() - back];
    const std::int64_t expected = reference[reference.size() - back];
    if (actual != expected && actual != 1 && expected != 1) return {};
    if (actual == expected)
      layout.strides[reference.size() - back] = strides[candidate.size() - back];
  }
  return {layout};
}

std::vector<Layout> slices(const Shape& candidate, const Shape& reference) {
  if (candidate.empty() || reference.empty() || element_count(reference) == 0) return {};
  const std::int64_t whole = candidate.back();
  const std::int64_t part = reference.back();
  const std::int64_t rows = element_count(reference) / part;
  if (whole <= part || element_count(candidate) != rows * whole) return {};
  std::vector<Layout> layouts;
  // q, k and v, where k and v may be the smaller; or gate and up.
  for (const std::int64_t offset :
       std::set<std::int64_t>{0, part, whole - (2 * part), whole - part}) {
    if (offset >= 0 && offset + part <= whole)
      layouts.push_back({{rows, part}, {whole, 1}, offset});
  }
  return layouts;
}

std::vector<std::int64_t> sample_positions(std::int64_t size, int count) {
  std::vector<std::int64_t> positions;
  std::uint64_t state = 0;
  for (std::int64_t i = 0; i < std::min<std::int64_t>(size, count); ++i) {
    state = (state * 6364136223846793005U) + 1442695040888963407U;
    positions.push_back(size <= count ? i : static_cast<std::int64_t>((state >> 16U) % size));
  }
  return positions;
}

}  // namespace driftline
