#include "diagnose/evidence.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "support/text.h"

namespace driftline {
namespace {

// An index is spared if it has less than this share of the worst one's squared error.
constexpr double kSpared = 1e-3;

std::string axis_name(const Inquiry& inquiry, int axis) {
  const auto& [rows, tokens, keys] = inquiry.axes();
  const auto rank = static_cast<int>(inquiry.shape.size());
  if (axis == tokens.axis && axis != rows.axis) return "token";
  if (axis == keys.axis) return "key";
  if (axis == 0) return "row";
  if (axis + 1 == rank) return "channel";
  return tokens && rank == 4 ? "head" : fmt::format("axis {} at", axis);
}

std::string ranges_of(const std::vector<std::int64_t>& indices) {
  std::vector<std::string> parts;
  for (std::size_t first = 0, last = 0; first < indices.size(); first = ++last) {
    while (last + 1 < indices.size() && indices[last + 1] == indices[last] + 1) ++last;
    parts.push_back(first == last ? std::to_string(indices[first])
                                  : fmt::format("{} to {}", indices[first], indices[last]));
  }
  return listed(parts);
}

}  // namespace

std::string describe_evidence(const Inquiry& inquiry) {
  const Shape strides = row_major_strides(inquiry.shape);
  std::vector<std::string> places;
  for (std::size_t axis = 0; axis < inquiry.shape.size(); ++axis) {
    std::vector<double> errors(inquiry.shape[axis]);
    std::vector<bool> seen(inquiry.shape[axis]);
    for (std::int64_t i = 0; i < inquiry.expected.size(); ++i) {
      if (!inquiry.counts(i)) continue;
      errors[i / strides[axis] % inquiry.shape[axis]] +=
          std::pow(static_cast<double>(inquiry.actual[i]) - inquiry.expected[i], 2);
      seen[i / strides[axis] % inquiry.shape[axis]] = true;
    }
    const double worst = errors.empty() ? 0 : std::ranges::max(errors);
    std::vector<std::int64_t> wrong;
    for (std::int64_t index = 0; index < std::ssize(errors); ++index) {
      if (errors[index] > kSpared * worst) wrong.push_back(index);
    }
    if (!wrong.empty() && std::ssize(wrong) < std::count(seen.begin(), seen.end(), true))
      places.push_back(axis_name(inquiry, static_cast<int>(axis)) + " " + ranges_of(wrong));
  }
  if (places.empty()) return "all over " + describe(inquiry.shape);
  return fmt::format("in {}: {}", describe(inquiry.shape), fmt::join(places, "; "));
}

}  // namespace driftline
