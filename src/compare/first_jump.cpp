#include "compare/first_jump.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "compare/order.h"
#include "judge/margins.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr std::size_t kLookAhead = 4096;

double rounding_of(DType dtype) {
  if (dtype_bytes(dtype) == 1) return rounding_step(dtype);
  return rounding_step(dtype) * (dtype_bytes(dtype) == 2 ? kNarrowSteps : kWideSteps);
}

// Below a narrow type's normal range, its steps stop shrinking.
double underflow_of(const Measurement& measured) {
  double step = 0;
  if (measured.precision == DType::f16) step = 0x1p-24;
  if (measured.precision == DType::f8e5m2) step = 0x1p-16;
  if (measured.precision == DType::f8e4m3) step = 0x1p-9;
  const Drift& drift = measured.drift;
  if (drift.reference_norm == 0) return step;
  return static_cast<double>(step / 2 * std::sqrt(drift.count) / drift.reference_norm);
}

bool measures_output(const Measurement& measured) {
  return measured.pair.reference->role == Role::output ||
         measured.pair.candidate->role == Role::output;
}

bool measures_input(const Measurement& measured) {
  return measured.pair.basis == PairedBy::name &&
         (is_input(*measured.pair.reference) || is_input(*measured.pair.candidate));
}

// Rounding errors scatter. This error follows the reference, and not just at a few huge elements.
bool is_pure_scale(const Measurement& measured) {
  const Drift& drift = measured.drift;
  return drift.disagreeing == 0 && drift.max_abs < drift.error_norm / 3 &&
         drift.sine() < drift.relative_l2() / 4;
}

bool within(const Measurement& measured, double limit) {
  return measured.fit != Fit::none &&
         (measured.integers || measured.drift.reference_norm == 0 ? measured.drift.exact()
                                                                  : measured.error <= limit);
}

class StreamJudge {
 public:
  StreamJudge(std::span<const Measurement> stream, std::optional<DType> declared)
      : stream_(stream),
        arithmetic_(declared.value_or(arithmetic_of(stream))),
        arithmetic_known_(declared || dtype_bytes(arithmetic_) == 2) {
    for (const Measurement& measured : stream) {
      if (measures_output(measured)) outputs_.push_back(&measured);
    }
  }

  std::vector<PairResult> judge_all() {
    std::vector<PairResult> results(stream_.size());
    for (std::size_t i = 0; i < stream_.size(); ++i) {
      results[i] = judge(i);
      const Status status = results[i].status;
      if (status == Status::fault || status == Status::other_input) break;
      if (status != Status::bridged) take_in(stream_[i], status);
    }
    return results;
  }

 private:
  [[nodiscard]] PairResult judge(std::size_t index) const {
    const Measurement& measured = stream_[index];
    PairResult result{.status = Status::agrees, .incoming = incoming_};
    if (!measured.integers) {
      result.rounding = std::max(rounding_of(arithmetic_), rounding_of(measured.precision)) +
                        underflow_of(measured);
      if (depth_unknown() && !measures_input(measured) && !is_pure_scale(measured) &&
          dtype_bytes(measured.precision) > 1) {
        result.rounding *= kUnseenDepth;
      }
      result.explained = (kGrowth * incoming_) + result.rounding;
    }
    const bool all_nan =
        measured.drift.count > 0 && measured.drift.nonfinite == measured.drift.count;
    if (within(measured, result.explained) && !all_nan) return result;
    if (measures_input(measured) && !all_nan) {
      result.status = Status::other_input;
      return result;
    }
    result.doubt = all_nan && measured.drift.exact() ? "it holds no finite value on either side"
                                                     : doubt_about(measured, result.explained);
    result.status = result.doubt.empty() ? Status::fault : Status::doubtful;
    if (!all_nan && is_bridged(index, result)) {
      // In 16 bits, the ends of a span can agree with a real fault inside.
      const bool coarse = result.status == Status::fault && dtype_bytes(arithmetic_) == 2 &&
                          measured.pair.basis == PairedBy::module &&
                          measured.fit == Fit::same_shape;
      result.status = coarse ? Status::doubtful : Status::bridged;
      if (coarse) result.doubt = "later tensors agree, but too coarsely to rule out a fault here";
    }
    if (result.status == Status::fault && is_absorbed_overflow(index, result.explained)) {
      result.status = Status::doubtful;
      result.doubt = "it overflows fp16, but what follows agrees on these inputs";
    }
    if (result.status == Status::fault && measured.pair.basis == PairedBy::value &&
        goes_on_agreeing(index, result.explained)) {
      result.status = Status::doubtful;
      result.doubt = "it was paired by value alone, and the tensors after it agree";
    }
    return result;
  }

  // One exact tensor may be just the embedding; a second shows that the dump is dense.
  [[nodiscard]] bool depth_unknown() const { return incoming_ == 0 && exact_ < 2; }

  // Empty if the difference is clearly a fault.
  [[nodiscard]] std::string_view doubt_about(const Measurement& measured, double explained) const {
    if (measured.fit == Fit::none) return "the two sides differ in size";
    if (measured.fit == Fit::rearranged && measured.pair.basis == PairedBy::name) {
      return "the two sides differ in shape, and no order of the axes makes them agree";
    }
    const Drift& drift = measured.drift;
    if (measured.integers) {
      const bool few = drift.unequal == 1 || static_cast<double>(drift.unequal) <=
                                                 kMostFlipped * static_cast<double>(drift.count);
      return few && incoming_ > kFlipsTies ? "incoming error may have flipped near ties" : "";
    }
    if (drift.reference_norm == 0 && measured.error <= kClearJump * explained) {
      return "the reference is all zeros, so nothing says how small a difference is rounding";
    }
    if (is_pure_scale(measured) && dtype_bytes(arithmetic_) == 2) return {};
    if (!arithmetic_known_ && depth_unknown() && !is_pure_scale(measured) &&
        measured.error <= kHiddenNarrowing) {
      return "fp16 or TF32 arithmetic would explain it; if that is what ran, pass --precision fp16";
    }
    if (measured.error <= kClearJump * explained) {
      return "the jump is too small to tell from amplified rounding";
    }
    return {};
  }

  // A span whose ends agree needs no match inside. A clear jump between tensors of one name and
  // shape is never excused: the dump's author chose to compare them.
  [[nodiscard]] bool is_bridged(std::size_t index, const PairResult& result) const {
    const Measurement& measured = stream_[index];
    if (measures_output(measured) || (measured.pair.basis == PairedBy::name &&
                                      (result.status == Status::fault || measured.integers ||
                                       measured.fit != Fit::same_shape))) {
      return false;
    }
    const double limit = (kGrowth * incoming_) + rounding_of(arithmetic_);
    const auto agrees = [&](const Measurement* other) { return within(*other, limit); };
    if (!outputs_.empty() && std::ranges::all_of(outputs_, agrees)) return true;
    if (measured.pair.basis == PairedBy::name) return outputs_.empty() && agrees(&stream_.back());
    // Every output of an enclosing module must agree: attention weights do not vouch for values.
    const Record& record = *measured.pair.reference;
    std::map<std::string_view, bool> enclosing;
    for (const Measurement& later : after(index, kLookAhead)) {
      const Record& outer = *later.pair.reference;
      if (outer.step == record.step && outer.rank == record.rank && outer.module != record.module &&
          is_within(record.module, outer.module)) {
        enclosing.try_emplace(outer.module, true).first->second &= agrees(&later);
      }
    }
    return std::ranges::any_of(enclosing, [](const auto& entry) { return entry.second; });
  }

  // GELU's cube can pass the range of fp16 harmlessly: tanh turns the infinity into 1.
  [[nodiscard]] bool is_absorbed_overflow(std::size_t index, double explained) const {
    constexpr std::size_t kConsumers = 16;
    const auto finite_part_agrees = [&](const Measurement& measured) {
      return measured.drift.relative_l2() <= kClearJump * explained;
    };
    const Measurement& measured = stream_[index];
    return arithmetic_ == DType::f16 && measured.drift.disagreeing > 0 &&
           (measured.too_large || overflowed_) && !measures_output(measured) &&
           stream_.back().drift.disagreeing == 0 && finite_part_agrees(measured) &&
           std::ranges::all_of(after(index, kConsumers), finite_part_agrees);
  }

  // More tensors than run side by side, as keys and values do beside a wrong query.
  [[nodiscard]] bool goes_on_agreeing(std::size_t index, double limit) const {
    constexpr std::size_t kSiblings = 6;
    const std::span<const Measurement> next = after(index, kSiblings);
    return !next.empty() && std::ranges::all_of(next, [&](const Measurement& later) {
      return within(later, limit);
    });
  }

  [[nodiscard]] std::span<const Measurement> after(std::size_t index, std::size_t most) const {
    return stream_.subspan(index + 1, std::min(most, stream_.size() - index - 1));
  }

  void take_in(const Measurement& measured, Status status) {
    overflowed_ |= measured.too_large;
    if (measured.fit == Fit::none || measured.integers || !std::isfinite(measured.error)) return;
    // Values too small for their type lose much of themselves, and pass on next to nothing.
    if (status == Status::agrees && underflow_of(measured) > rounding_step(measured.precision)) {
      return;
    }
    incoming_ = std::max(incoming_, measured.error);
    if (measured.error == 0 && !measures_input(measured)) ++exact_;
  }

  std::span<const Measurement> stream_;
  DType arithmetic_;
  bool arithmetic_known_;
  std::vector<const Measurement*> outputs_;
  double incoming_ = 0;
  bool overflowed_ = false;
  std::int64_t exact_ = 0;  // computed float tensors that agreed bit for bit
};

}  // namespace

std::string_view status_name(Status status) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"agrees", "bridged", "doubtful", "fault", "downstream", "other-input"});
  return kNames[static_cast<std::size_t>(status)];
}

DType arithmetic_of(std::span<const Measurement> stream) {
  DType coarsest = DType::f64;
  for (const Measurement& measured : stream) {
    if (dtype_bytes(measured.precision) > 1 &&
        rounding_step(measured.precision) > rounding_step(coarsest)) {
      coarsest = measured.precision;
    }
  }
  return coarsest;
}

std::vector<PairResult> judge_stream(std::span<const Measurement> stream,
                                     std::optional<DType> declared) {
  return StreamJudge(stream, declared).judge_all();
}

}  // namespace driftline
