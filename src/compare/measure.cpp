#include "compare/measure.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <tuple>

#include "compare/fingerprint.h"
#include "compare/order.h"
#include "judge/margins.h"
#include "support/parallel.h"
#include "support/progress.h"

namespace driftline {
namespace {

constexpr double kPeakShare = 0.125;
constexpr std::size_t kMostPermutedAxes = 5;
// Pairs from this size up get every thread in turn; smaller ones get one thread each.
constexpr std::int64_t kLargeElements = std::int64_t{1} << 22;

// The real tokens of each row of a padded batch.
struct Padding {
  std::int64_t length = 0;
  std::vector<std::pair<std::int64_t, std::int64_t>> rows;  // start and count
};

std::optional<Padding> padding_of(const Tensor& mask) {
  if (mask.shape.size() != 2 || mask.size() == 0) return std::nullopt;
  Padding padding{.length = mask.shape[1]};
  bool padded = false;
  for (std::int64_t row = 0; row < mask.shape[0]; ++row) {
    std::int64_t start = 0;
    std::int64_t end = padding.length;
    while (start < end && mask.at((row * padding.length) + start) == 0) ++start;
    while (start < end && mask.at((row * padding.length) + end - 1) == 0) --end;
    if (start == end || mask.at((row * padding.length) + start) != 1) return std::nullopt;
    padding.rows.emplace_back(start, end - start);
    padded |= end - start < padding.length;
  }
  return padded ? std::optional(padding) : std::nullopt;
}

// One view of each row's real tokens; the whole tensor if no axis clearly counts tokens.
std::vector<Tensor> real_tokens(Tensor tensor, const Padding* padding) {
  if (padding == nullptr || tensor.shape.size() < 2) return {tensor};
  const auto batch = static_cast<std::int64_t>(padding->rows.size());
  if (tensor.shape.size() == 2 && tensor.shape[0] == batch * padding->length) {
    tensor = reshaped(tensor, {batch, padding->length, tensor.shape[1]});
  }
  const Shape& shape = tensor.shape;
  // [batch, tokens, ...] or [batch, heads, tokens, ...]
  const bool second = shape[1] == padding->length;
  const bool third = shape.size() > 3 && shape[2] == padding->length;
  if (shape[0] != batch || second == third) return {tensor};
  std::vector<Tensor> rows;
  for (std::int64_t row = 0; row < batch; ++row) {
    const auto [start, count] = padding->rows[row];
    rows.push_back(sliced(sliced(tensor, 0, row, 1), second ? 1 : 2, start, count));
  }
  return rows;
}

Drift pooled(const Drift& a, const Drift& b) {
  return {.count = a.count + b.count,
          .nonfinite = a.nonfinite + b.nonfinite,
          .disagreeing = a.disagreeing + b.disagreeing,
          .unequal = a.unequal + b.unequal,
          .max_abs = std::max(a.max_abs, b.max_abs),
          .reference_min = std::min(a.reference_min, b.reference_min),
          .reference_max = std::max(a.reference_max, b.reference_max),
          .reference_norm = std::hypot(a.reference_norm, b.reference_norm),
          .candidate_norm = std::hypot(a.candidate_norm, b.candidate_norm),
          .error_norm = std::hypot(a.error_norm, b.error_norm),
          .dot = a.dot + b.dot};
}

Drift measure_parts(const std::vector<Tensor>& reference, const std::vector<Tensor>& candidate,
                    double fill, int threads) {
  Drift total = measure_unmasked_drift(reference[0], candidate[0], fill, threads);
  for (std::size_t i = 1; i < reference.size(); ++i) {
    total = pooled(total, measure_unmasked_drift(reference[i], candidate[i], fill, threads));
  }
  return total;
}

// Whether the reference side reaches down to a fill that masks use, and nowhere near as far up.
bool may_hold_fill(const Drift& drift) {
  const double low = drift.reference_min;
  const bool usual = std::abs(low + 1e4) < 500 || std::abs(low + kLargestHalf) < 500 || low < -9e5;
  return drift.nonfinite > 0 || (usual && drift.reference_max < -low / 8);
}

// `pair` spares most tensors the passes over each side alone.
bool both_hold_fill(const Drift& pair, const Tensor& reference, const Tensor& candidate,
                    int threads) {
  return may_hold_fill(pair) && may_hold_fill(measure_drift(reference, reference, threads)) &&
         may_hold_fill(measure_drift(candidate, candidate, threads));
}

// The candidate in the reference's shape: reshaped, or with its axes permuted if that is closer.
Tensor rearranged(const Tensor& candidate, const Tensor& reference) {
  const Shape wanted = squeezed(reference.shape);
  const Tensor dense = reshaped(candidate, squeezed(candidate.shape));
  const Fingerprint target = fingerprint_of(reference);
  Tensor best = dense;
  std::vector<int> order(dense.shape.size());
  std::iota(order.begin(), order.end(), 0);
  while (order.size() <= kMostPermutedAxes && std::ranges::next_permutation(order).found) {
    const Tensor other = permuted(dense, order);
    if (other.shape == wanted &&
        separation(target, fingerprint_of(other)) < separation(target, fingerprint_of(best))) {
      best = other;
    }
  }
  return reshaped(best, reference.shape);
}

double error_of(const Drift& drift) {
  if (drift.disagreeing > 0) return std::numeric_limits<double>::infinity();
  if (drift.reference_norm == 0) return drift.max_abs;  // there is no scale to be relative to
  const double peak = drift.max_abs / std::max(drift.reference_max, -drift.reference_min);
  return std::max(drift.relative_l2(), kPeakShare * peak);
}

DType coarser(DType a, DType b) { return rounding_step(a) > rounding_step(b) ? a : b; }

Measurement measure(const RecordPair& pair, const Padding* padding, int threads) {
  constexpr double kNoFill = std::numeric_limits<double>::quiet_NaN();
  const Tensor& reference = pair.reference->tensor;
  const Tensor& stored = pair.candidate->tensor;
  Measurement result{.pair = pair};
  if (reference.size() != stored.size()) return result;
  const bool same = squeezed(reference.shape) == squeezed(stored.shape);
  const Tensor candidate = same ? reshaped(stored, reference.shape) : rearranged(stored, reference);
  result.fit = same ? Fit::same_shape : Fit::rearranged;
  result.integers = !is_float(reference.dtype) || !is_float(candidate.dtype);

  if (is_input(*pair.reference)) padding = nullptr;
  const std::vector<Tensor> references = real_tokens(reference, padding);
  const std::vector<Tensor> candidates = real_tokens(candidate, padding);
  result.drift = measure_parts(references, candidates, kNoFill, threads);
  result.masked = !result.integers && both_hold_fill(result.drift, reference, candidate, threads);
  if (result.masked) result.drift = measure_parts(references, candidates, kMildestFill, threads);
  result.error = error_of(result.drift);
  if (result.integers) return result;
  if (result.drift.disagreeing > 0) {
    const Drift whole = measure_drift(reference, reference, threads);
    result.too_large = std::max(whole.reference_max, -whole.reference_min) > kLargestHalf;
  }
  // Equal tensors say nothing by their values: an fp32 run's embeddings may be bf16 weights.
  result.precision = result.drift.unequal == 0
                         ? coarser(reference.dtype, candidate.dtype)
                         : coarser(apparent_dtype(reference), apparent_dtype(candidate));
  return result;
}

}  // namespace

std::vector<Measurement> measure_pairs(const std::vector<RecordPair>& pairs, int threads) {
  const auto pass_of = [](const Record& record) {
    return std::tuple(std::string_view(record.stream), record.step, record.rank);
  };
  std::map<std::tuple<std::string_view, int, int>, Padding> paddings;
  std::vector<std::size_t> small;
  std::vector<std::size_t> large;
  std::int64_t total = 1;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    const Record& record = *pairs[i].reference;
    (record.tensor.size() < kLargeElements ? small : large).push_back(i);
    total += record.tensor.size();
    if (record.name != "attention_mask") continue;
    if (const auto padding = padding_of(record.tensor)) paddings[pass_of(record)] = *padding;
  }
  std::vector<Measurement> measurements(pairs.size());
  std::atomic<std::int64_t> done = 0;
  const auto measure_one = [&](std::size_t i, int its_threads) {
    const Record& record = *pairs[i].reference;
    const auto padding = paddings.find(pass_of(record));
    show_progress("comparing", static_cast<double>(done) / static_cast<double>(total));
    measurements[i] =
        measure(pairs[i], padding == paddings.end() ? nullptr : &padding->second, its_threads);
    done += record.tensor.size();
  };
  parallel_for(small.size(), threads, [&](std::size_t i) { measure_one(small[i], 1); });
  for (const std::size_t i : large) measure_one(i, threads);
  return measurements;
}

}  // namespace driftline
