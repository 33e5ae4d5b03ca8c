#include "align/matcher.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <set>

namespace driftline {
namespace {

constexpr int kSamples = 64;
constexpr std::size_t kMostJudged = 3;
constexpr double kFar = 1e9;

// After a gross fault nothing is close, and the order of the names is the better guide.
double place_of(const Layout& layout, double distance) {
  return distance < kRankedByValue ? distance : static_cast<double>(layout.shape.size());
}

double sample_error(std::span<const double> ref, std::span<const double> got, bool masked) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < ref.size(); ++i) {
    if (masked && ref[i] <= kMaskFill && got[i] <= kMaskFill) continue;
    if (std::isfinite(ref[i] - got[i])) {
      error += (ref[i] - got[i]) * (ref[i] - got[i]);
      norm += ref[i] * ref[i];
    } else if (ref[i] != got[i] && !(std::isnan(ref[i]) && std::isnan(got[i]))) {
      return kFar;
    }
  }
  return error == 0 ? 0 : std::min(std::sqrt(error / norm), kFar);
}

}  // namespace

void Matcher::note_order(const Tensor& order, std::int64_t group) {
  const Floats places(order);
  Shape sorted(places.begin(), places.end());
  const bool moves = !std::ranges::is_sorted(sorted);
  std::ranges::sort(sorted);
  if (!order_.empty() || !moves || !std::ranges::equal(sorted, std::views::iota(0L, order.size())))
    return;
  order_.assign(places.begin(), places.end());
  group_ = group;
}

// The elements that move together in a tensor of that shape; 0 if it has no axis of those rows.
std::int64_t Matcher::block_of(const Shape& shape) const {
  if (order_.empty()) return 0;
  for (const std::int64_t group : Shape{group_, 1}) {
    const auto axis = std::ranges::find(shape, std::ssize(order_) * group);
    if (axis != shape.end()) return group * element_count({axis + 1, shape.end()});
  }
  return 0;
}

std::int64_t Matcher::before_sorting(std::int64_t position, std::int64_t block) const {
  const std::int64_t place = position / block % std::ssize(order_);
  return position + ((order_[place] - place) * block);
}

std::vector<Guess> Matcher::guesses(ValueId value, const Tensor& expected,
                                    std::span<const std::string> names, bool parts) const {
  std::vector<std::int64_t> positions = sample_positions(expected.size(), kSamples);
  if (const auto padded = judge_.padded(value, expected.shape); !padded.empty()) {
    std::erase_if(positions, [&](std::int64_t position) { return padded[position] != 0; });
  }
  std::vector<double> ref(positions.size());
  std::ranges::transform(positions, ref.begin(),
                         [&](std::int64_t position) { return expected.at(position); });
  const std::int64_t block = is_float(expected.dtype) ? block_of(expected.shape) : 0;
  // A ranking of all experts holds one token's choice somewhere, whichever that was.
  parts &= is_float(expected.dtype) || expected.size() >= kTellingValues;
  std::multimap<double, Guess> ranked;
  std::vector<double> got(positions.size());
  for (const std::string& name : names) {
    const Tensor* tensor = window_.stepper().find(name);
    if (tensor == nullptr || is_float(tensor->dtype) != is_float(expected.dtype)) continue;
    const bool whole = tensor->size() == expected.size();
    if (!whole && !parts) continue;
    std::optional<double> plain;  // the error as it lies, if it has the reference's shape
    for (Layout& layout : whole ? rearrangements(tensor->shape, expected.shape)
                                : slices(tensor->shape, expected.shape)) {
      const auto error = [&](bool unsorted) {
        std::ranges::transform(positions, got.begin(), [&](std::int64_t position) {
          return tensor->at(layout.position(unsorted ? before_sorting(position, block) : position));
        });
        return sample_error(ref, got, graph_.values[value].feeds_softmax);
      };
      if (block > 0) {
        const double unsorted = error(true);
        ranked.emplace(place_of(layout, unsorted), Guess{name, layout, unsorted, true});
      }
      const double as_it_is = error(false);
      if (!plain && tensor->shape == expected.shape) plain = as_it_is;
      // Where values barely vary along two axes, exchanging them may come a little closer by
      // chance.
      const double place = place_of(
          layout, plain && kRivalFails * as_it_is > *plain ? std::max(*plain, as_it_is) : as_it_is);
      ranked.emplace(place, Guess{name, std::move(layout), as_it_is});
    }
  }
  std::vector<Guess> found;
  for (auto& [place, guess] : ranked) found.push_back(std::move(guess));
  // Keep one guess for a tensor and its rearranged copies, but all of unrelated tensors that tie.
  std::set<std::pair<std::string, double>> seen;
  std::erase_if(found, [&](const Guess& guess) {
    return guess.error < kFar && !seen.emplace(window_.source_of(guess.name), guess.error).second;
  });
  return found;
}

Pair Matcher::pair(ValueId value, const Tensor& expected, const Guess& guess) const {
  const Tensor tensor = guess.layout.apply(*window_.stepper().find(guess.name), expected.shape);
  if (!guess.unsorted) return {value, guess.name, guess.layout, tensor};
  const Tensor rows = contiguous(tensor);
  const NewTensor sorted = allocate_tensor(rows.dtype, rows.shape);
  const std::int64_t block = block_of(expected.shape);
  const std::int64_t width = dtype_bytes(rows.dtype);
  for (std::int64_t start = 0; start < rows.size(); start += block) {
    std::copy_n(rows.data + (before_sorting(start, block) * width), block * width,
                sorted.data + (start * width));
  }
  return {value, guess.name, guess.layout, sorted.tensor};
}

std::optional<Match> Matcher::find(ValueId value, const Tensor& expected, int level,
                                   const Pair* given) {
  const Change change = given != nullptr ? Change().with(given->value, given->tensor) : Change();
  const auto starts = given != nullptr ? std::set{given->name} : std::set<std::string>();
  // Where values cannot tell tensors apart, as when all are NaN, the level in the graph decides.
  std::vector<std::pair<int, std::string>> ranked;
  for (const std::string& name : window_.activations()) {
    if (window_.stepper().find(name)->size() < expected.size()) continue;
    // A router's few choices may be an earlier one's by chance.
    if (!is_float(expected.dtype) && window_.flow().value(name).level < level &&
        window_.is_matched(window_.source_of(name)))
      continue;
    ranked.emplace_back((2 * std::abs(window_.flow().value(name).level - level)) +
                            (window_.is_matched(name) ? 1 : 0),
                        name);
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<int, std::string>::first);
  std::vector<std::string> names;
  names.reserve(ranked.size());
  for (auto& [rank, name] : ranked) names.push_back(std::move(name));

  const double close =
      std::clamp(kCoarseMargin * window_.largest_uncertainty(), kCloseMatch, kRankedByValue);
  std::optional<Match> nearest;
  std::size_t judged = 0;
  for (const Guess& guess : guesses(value, expected, names, true)) {
    if (guess.error > close) continue;
    if (++judged > kMostJudged) break;
    Match match{pair(value, expected, guess)};
    // The rounding of weights that the reference has yet to reach excuses nothing.
    const bool later = window_.flow().value(guess.name).level > level + 1;
    const double uncertainty = later ? 0 : window_.uncertainty(window_.span(guess.name, starts));
    match.agreement = judge_.judge(value, expected, match.pair.tensor, uncertainty, change);
    if (match.agreement.agrees()) return match;
    if (!nearest) nearest = std::move(match);
  }
  return nearest;
}

}  // namespace driftline
