#include "align/cache.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "align/layout.h"
#include "judge/margins.h"

namespace driftline {
namespace {

constexpr int kCacheSamples = 96;
constexpr std::int64_t kTokensFitted = 32;

// A tensor as [outer, rows, inner].
struct Rows {
  Rows(const Shape& shape, int axis) : rest(shape) {
    if (axis < 0) return;
    count = shape[axis];
    inner = element_count({shape.begin() + axis + 1, shape.end()});
    rest.erase(rest.begin() + axis);
  }
  [[nodiscard]] std::int64_t position(std::int64_t other, std::int64_t row) const {
    return (((other / inner * count) + row) * inner) + (other % inner);
  }

  Shape rest;
  std::int64_t count = 1;
  std::int64_t inner = 1;
};

// For each row of the batch and each of the first `total` tokens, its row in a cache of `length`
// rows, or -1. A state that does not grow has `total` rows of its own, the latest last.
std::vector<Shape> places(const CacheMapping& mapping, const Tokens& tokens, std::int64_t total,
                          std::int64_t length) {
  const bool compact = tokens.compact && mapping.kind.grows;
  const Floats mask(tokens.mask);
  std::vector<Shape> found(tokens.mask.shape[0], Shape(total, -1));
  for (std::int64_t row = 0; row < std::ssize(found) && length > 0; ++row) {
    const float* real = mask.begin() + (row * tokens.mask.shape[1]);
    const std::int64_t held = compact ? total - std::count(real, real + total, 0.0F) : total;
    for (std::int64_t token = 0, index = 0; token < total; ++token) {
      if (compact && real[token] == 0) continue;
      if (index >= held - length)
        found[row][token] =
            mapping.wraps && mapping.kind.grows ? index % length : index + length - held;
      ++index;
    }
  }
  return found;
}

// Pairs the entries of `expected` with the candidate's.
class Reading {
 public:
  Reading(const CacheMapping& mapping, const Tensor& candidate, const Tensor& expected,
          const Tokens& tokens)
      : mapping_(mapping),
        tokens_(tokens),
        ref_(expected.shape, mapping.kind.axis),
        got_(candidate.shape, mapping.axis),
        total_(mapping.kind.grows ? std::max(tokens.mask.shape[1], ref_.count) : ref_.count),
        per_row_(std::max<std::int64_t>(element_count(ref_.rest) / tokens.mask.shape[0], 1)),
        places_(places(mapping, tokens, total_, got_.count)) {}

  [[nodiscard]] const Rows& ref() const { return ref_; }

  // The candidate's position of an entry, or -1. `source` is that of CacheMapping.
  [[nodiscard]] std::int64_t position(std::int64_t other, std::int64_t row,
                                      std::int64_t source) const {
    const std::int64_t place = places_[batch_row(other)][total_ - ref_.count + row];
    return place < 0 ? -1 : got_.position(source, place);
  }

  [[nodiscard]] bool is_padding(std::int64_t other, std::int64_t row) const {
    return mapping_.kind.grows &&
           tokens_.mask.at((batch_row(other) * total_) + total_ - ref_.count + row) == 0;
  }

  template <typename Source>
  [[nodiscard]] double sampled_error(const Tensor& candidate, const Tensor& expected,
                                     const Source& source) const {
    double error = 0;
    double norm = 0;
    for (const std::int64_t sample : sample_positions(expected.size(), kCacheSamples)) {
      const std::int64_t other = sample / ref_.count;
      const std::int64_t row = sample % ref_.count;
      const std::int64_t at = is_padding(other, row) ? -1 : position(other, row, source(other));
      if (at < 0) continue;
      const double ref = expected.at(ref_.position(other, row));
      error += std::pow(candidate.at(at) - ref, 2);
      norm += ref * ref;
    }
    return norm > 0 && std::isfinite(error) ? std::sqrt(error / norm) : 2;
  }

 private:
  [[nodiscard]] std::int64_t batch_row(std::int64_t other) const {
    return std::min(other / per_row_, std::ssize(places_) - 1);
  }

  const CacheMapping& mapping_;
  const Tokens& tokens_;
  Rows ref_;
  Rows got_;
  std::int64_t total_;
  std::int64_t per_row_;
  std::vector<Shape> places_;
};

// One way in which an output may hold a state.
struct Form {
  CacheMapping mapping;
  Layout layout;
  double error = 2;
};

// The whole, or each of the tensors that are stacked along its leading axes.
std::vector<Layout> layouts_in(Shape stack, const Shape& wanted) {
  const std::int64_t whole = element_count(stack);
  const std::int64_t size = element_count(wanted);
  while (element_count(stack) > size && !stack.empty()) stack.erase(stack.begin());
  std::vector<Layout> found;
  if (size == 0) return found;
  for (const Layout& layout : rearrangements(stack, wanted)) {
    for (std::int64_t offset = 0; offset < whole; offset += size)
      found.push_back({layout.shape, layout.strides, offset});
  }
  return found;
}

// Within each head, gives each channel the candidate's nearest one, if that explains them all.
void fit_channels(CacheMapping& mapping, const Tensor& candidate, const Tensor& expected,
                  const Tokens& tokens) {
  const Floats ref(expected);
  const Floats got(candidate);
  const Reading reading(mapping, candidate, expected, tokens);
  const std::int64_t width = expected.shape.back();
  const std::int64_t per_row = std::ssize(mapping.source) / tokens.mask.shape[0];
  const auto distance = [&](std::int64_t channel, std::int64_t other) {
    double sum = 0;
    const std::int64_t count = reading.ref().count;
    for (std::int64_t row = 0; row < count; row += 1 + (count / kTokensFitted)) {
      const std::int64_t at = reading.position(channel, row, mapping.source[other]);
      if (at >= 0 && !reading.is_padding(channel, row))
        sum += std::pow(got[at] - ref[reading.ref().position(channel, row)], 2);
    }
    return sum;
  };
  std::vector<std::int64_t> source = mapping.source;
  for (std::int64_t channel = 0; channel < per_row; ++channel) {
    Shape head(width);
    std::iota(head.begin(), head.end(), channel / width * width);
    const std::int64_t nearest =
        std::ranges::min(head, {}, [&](std::int64_t other) { return distance(channel, other); });
    for (std::int64_t start = 0; start < std::ssize(source); start += per_row)
      source[start + channel] = mapping.source[start + nearest];
  }
  const auto fitted = [&](std::int64_t other) { return source[other]; };
  if (source == mapping.source || std::set(source.begin(), source.end()).size() < source.size() ||
      reading.sampled_error(candidate, expected, fitted) > kResembles)
    return;
  mapping.source = std::move(source);
  mapping.permuted = mapping.confirmed = true;
}

class Finder {
 public:
  Finder(std::span<const ReferenceState> states, const TensorMap& results,
         const std::map<std::string, int>& likely, const Tokens& tokens)
      : results_(results), likely_(likely), tokens_(tokens) {
    const auto width = [](const ReferenceState& state) {
      return element_count(Rows(state.tensor.shape, state.kind.axis).rest);
    };
    for (std::size_t i = 1; i < states.size(); ++i)
      joined_.insert(width(states[i - 1]) + width(states[i]));
  }

  // The closest reading of a part of `output` that is still free; failing any, the plainest.
  std::optional<Form> best_form(const ReferenceState& state, const std::string& output) {
    const Tensor& candidate = results_.at(output);
    if (!is_float(candidate.dtype) || candidate.size() == 0) return std::nullopt;
    std::optional<Form> best;
    for (const int axis : axes(state, output)) {
      // Along an axis of one row, a buffer would pass for a stack that holds the last token alone.
      if (best && axis >= 0 && candidate.shape[axis] == 1) continue;
      for (const bool wraps : {true, false}) {
        CacheMapping mapping{output, state.name, state.kind, axis};
        mapping.wraps = wraps;
        const Reading reading(mapping, candidate, state.tensor, tokens_);
        const Shape row = Rows(candidate.shape, axis).rest;
        std::vector<Layout> layouts = layouts_in(row, reading.ref().rest);
        // A latent key and its rotary part may share a row.
        if (layouts.empty() && joined_.contains(element_count(row)))
          layouts = slices(row, reading.ref().rest);
        for (const Layout& layout : layouts) {
          if (is_taken(output, layout.offset)) continue;
          const double error = reading.sampled_error(
              candidate, state.tensor, [&](std::int64_t other) { return layout.position(other); });
          if (!best || (error < kUnrelated && error < 0.9 * best->error))
            best = {mapping, layout, error};
        }
      }
    }
    return best;
  }

  CacheMapping take(Form form, const ReferenceState& state) {
    CacheMapping& mapping = form.mapping;
    mapping.source.resize(element_count(Rows(state.tensor.shape, state.kind.axis).rest));
    for (std::int64_t i = 0; i < std::ssize(mapping.source); ++i)
      mapping.source[i] = form.layout.position(i);
    std::vector<bool>& taken = taken_[mapping.output];
    for (const std::int64_t position : mapping.source) {
      if (position >= std::ssize(taken)) taken.resize(position + 1);
      taken[position] = true;
    }
    mapping.confirmed = form.error <= kResembles || !state.kind.grows;
    if (!mapping.confirmed)
      fit_channels(mapping, results_.at(mapping.output), state.tensor, tokens_);
    return std::move(mapping);
  }

 private:
  bool is_taken(const std::string& output, std::int64_t position) {
    const std::vector<bool>& taken = taken_[output];
    return position < std::ssize(taken) && taken[position];
  }

  // The reference's own axis, counted from the end, comes first.
  [[nodiscard]] std::vector<int> axes(const ReferenceState& state,
                                      const std::string& output) const {
    const auto known = likely_.find(output);
    if (state.kind.axis < 0) return {-1};
    if (known != likely_.end() && known->second >= 0) return {known->second};
    const int rank = static_cast<int>(results_.at(output).shape.size());
    std::vector<int> all(rank);
    std::iota(all.begin(), all.end(), 0);
    const int same = rank - static_cast<int>(state.tensor.shape.size()) + state.kind.axis;
    std::ranges::stable_partition(all, [&](int axis) { return axis == same; });
    return all;
  }

  const TensorMap& results_;
  const std::map<std::string, int>& likely_;
  const Tokens& tokens_;
  std::set<std::int64_t> joined_;                   // the sizes of a row that holds two states
  std::map<std::string, std::vector<bool>> taken_;  // positions in a row, by output
};

// The free outputs in order, with the one that has the state's very name first.
std::vector<std::string> by_name_first(std::vector<std::string> outputs, const std::string& name) {
  std::ranges::stable_partition(outputs, [&](const std::string& output) { return output == name; });
  return outputs;
}

}  // namespace

std::vector<CacheMapping> map_cache(std::span<const ReferenceState> states,
                                    const std::vector<std::string>& outputs,
                                    const TensorMap& results,
                                    const std::map<std::string, int>& likely,
                                    const Tokens& tokens) {
  Finder finder(states, results, likely, tokens);
  std::vector<CacheMapping> holdings;
  std::set<std::string> placed;
  for (const bool by_value : {true, false}) {
    for (const ReferenceState& state : states) {
      for (const std::string& output : by_name_first(outputs, state.name)) {
        if (placed.contains(state.name)) break;
        if (!results.contains(output) || (!by_value && !likely.contains(output))) continue;
        const auto form = finder.best_form(state, output);
        if (!form || (by_value && form->error > kResembles && output != state.name)) continue;
        holdings.push_back(finder.take(*form, state));
        placed.insert(state.name);
      }
    }
  }
  return holdings;
}

std::optional<Tensor> read_cache(CacheMapping& mapping, const Tensor& candidate,
                                 const Tensor& expected, const Tokens& tokens) {
  if (mapping.axis >= std::ssize(candidate.shape) || mapping.source.empty()) return std::nullopt;
  const Rows rows(candidate.shape, mapping.axis);
  if (element_count(rows.rest) <= std::ranges::max(mapping.source) || rows.count == 0 ||
      element_count(Rows(expected.shape, mapping.kind.axis).rest) != std::ssize(mapping.source))
    return std::nullopt;
  const auto source = [&](std::int64_t other) { return mapping.source[other]; };
  // After a fault in an earlier layer, only the replay's values can show the order of the channels.
  if (!mapping.confirmed && tokens.added == tokens.mask.shape[1]) {
    const Reading plain(mapping, candidate, expected, tokens);
    mapping.confirmed = plain.sampled_error(candidate, expected, source) <= kResembles;
    if (!mapping.confirmed) fit_channels(mapping, candidate, expected, tokens);
  }
  if (!mapping.settled && mapping.kind.grows && rows.count != tokens.mask.shape[1]) {
    const double kept =
        Reading(mapping, candidate, expected, tokens).sampled_error(candidate, expected, source);
    mapping.wraps = !mapping.wraps;
    const double other =
        Reading(mapping, candidate, expected, tokens).sampled_error(candidate, expected, source);
    if (!(other < kResembles && other < kept / 2)) mapping.wraps = !mapping.wraps;
    mapping.settled = std::min(kept, other) < kResembles && std::max(kept, other) > kUnrelated;
  }
  const Reading reading(mapping, candidate, expected, tokens);
  std::vector<float> values = Floats(expected).copy();
  for (std::int64_t other = 0; other < std::ssize(mapping.source); ++other) {
    for (std::int64_t row = 0; row < reading.ref().count; ++row) {
      const std::int64_t at = reading.position(other, row, source(other));
      if (at >= 0)
        values[reading.ref().position(other, row)] = static_cast<float>(candidate.at(at));
    }
  }
  return make_tensor(expected.shape, std::move(values));
}

RowChanges changed_rows(const CacheMapping& mapping, const Tensor& past, const Tensor& present,
                        const Tokens& tokens) {
  RowChanges changes;
  if (!mapping.kind.grows || past.dtype != present.dtype ||
      past.shape.size() != present.shape.size())
    return changes;
  const Rows before(past.shape, mapping.axis);
  const Rows after(present.shape, mapping.axis);
  if (before.rest != after.rest) return changes;
  const std::int64_t total = tokens.mask.shape[1];
  const auto was = places(mapping, tokens, total - tokens.added, before.count);
  const auto is = places(mapping, tokens, total, after.count);
  const std::int64_t bytes = dtype_bytes(past.dtype);
  const std::int64_t size = element_count(after.rest);
  for (std::int64_t other = 0; other < size; other += after.inner) {
    const auto kept = [&](std::int64_t from, std::int64_t to) {
      return std::memcmp(past.data + (before.position(other, from) * bytes),
                         present.data + (after.position(other, to) * bytes),
                         after.inner * bytes) == 0;
    };
    const std::int64_t row = other * std::ssize(is) / size;
    std::vector<bool> used(after.count);
    for (std::int64_t token = 0; token < total; ++token) {
      if (is[row][token] < 0) continue;
      used[is[row][token]] = true;
      if (token < std::ssize(was[row]) && was[row][token] >= 0)
        changes.earlier |= !kept(was[row][token], is[row][token]);
    }
    for (std::int64_t spare = 0; spare < after.count && before.count == after.count; ++spare) {
      if (!used[spare] && mapping.wraps && !kept(spare, spare) &&
          present.at(after.position(other, spare)) != 0)
        changes.stray.insert(spare);
    }
  }
  return changes;
}

}  // namespace driftline
