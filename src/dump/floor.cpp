#include "dump/floor.h"

#include <algorithm>
#include <cmath>

#include "judge/judge.h"
#include "support/text.h"

namespace driftline {
namespace {

// Noise as small as fp32's step would itself be rounded away.
constexpr double kSmallestNoise = 0x1p-17;

// Floors that an error must pass in 16 bits. A row or column is a noisier sample than the whole.
constexpr double kWholeMargin = 3;
constexpr double kPartOverWhole = 2.5;
constexpr std::size_t kFewestRows = 8;  // that a median is taken of

// A quantized weight that we do not have adds about this much noise to a product's input.
constexpr double kFp8Noise = 0x1p-4;
constexpr double kFp4Noise = 0.2;

void raise_to(std::vector<Sums>& sums, const std::vector<Sums>& other) {
  for (std::size_t i = 0; i < sums.size(); ++i)
    sums[i].error = std::max(sums[i].error, other[i].error);
}

}  // namespace

std::string Arithmetic::name() const {
  if (everywhere != Quantizer::Kind::none)
    return everywhere == Quantizer::Kind::fp8 ? "fp8" : "nvfp4";
  if (type == DType::f16) return "fp16";
  return type == DType::bf16 ? "bf16" : "fp32";
}

Arithmetic declared_arithmetic(const std::string& name) {
  const std::string lower = lower_case(name);
  if (lower == "fp32" || lower == "f32") return {DType::f32, true};
  if (lower == "fp16" || lower == "f16" || lower == "tf32") return {DType::f16, true};
  if (lower == "bf16") return {DType::bf16, true};
  if (lower == "fp8") return {DType::bf16, true, Quantizer::Kind::fp8};
  if (lower == "nvfp4") return {DType::bf16, true, Quantizer::Kind::nvfp4};
  throw Error("unknown precision `" + name + "`").help("use fp32, tf32, fp16, bf16, fp8 or nvfp4");
}

double Floor::size() const { return std::max(least, noise.error() * scale); }

double Floor::excess(const Profile& error) const {
  const double whole =
      worst_ratio({.whole = error.whole, .disagreeing = error.disagreeing}, least, &noise, scale);
  // One token with huge values can set the whole tensor's floor, so the median row counts as well.
  std::vector<double> rows;
  for (std::size_t i = 0; i < std::min(error.rows.size(), noise.rows.size()); ++i) {
    const double floor =
        std::max(error.rows[i].reference * least * least, noise.rows[i].error * scale * scale);
    if (error.rows[i].reference > 0) rows.push_back(error.rows[i].error / floor);
  }
  std::ranges::sort(rows);
  const double median = rows.size() < kFewestRows ? 0 : std::sqrt(rows[rows.size() / 2]);
  return std::max({whole, median, worst_ratio(error, least, &noise, scale) / kPartOverWhole}) /
         margin;
}

Floor Floor::resized(const Profile& like) const {
  Floor result = *this;
  const auto resize = [](Sums& sums, const Sums& other) {
    if (sums.reference > 0) sums.error *= other.reference / sums.reference;
    sums.reference = other.reference;
  };
  resize(result.noise.whole, like.whole);
  for (std::size_t i = 0; i < std::min(noise.rows.size(), like.rows.size()); ++i)
    resize(result.noise.rows[i], like.rows[i]);
  for (std::size_t i = 0; i < std::min(noise.columns.size(), like.columns.size()); ++i)
    resize(result.noise.columns[i], like.columns[i]);
  return result;
}

Twins::Twins(Reference& reference, const Replay::Substitute& substitute,
             const Arithmetic& arithmetic, const Checkpoint* checkpoint)
    : graph_(reference.graph()),
      arithmetic_(arithmetic),
      checkpoint_(checkpoint),
      replays_(kTwins, Replay(reference, substitute)) {}

std::string Twins::weight_name(const Operation& operation) const {
  ValueId weight = graph_.weight_of(operation).value_or(-1);
  while (weight >= 0 && graph_.producer(weight) != nullptr)
    weight = graph_.producer(weight)->inputs.at(0);
  return weight < 0 ? "" : graph_.values[weight].name;
}

Quantizer Twins::quantizer_of(const Operation& operation) const {
  const std::string weight = weight_name(operation);
  if (weight.empty()) return {};
  return checkpoint_ != nullptr ? checkpoint_->quantizer(weight)
                                : Quantizer{arithmetic_.everywhere};
}

void Twins::disturb(Step& step) const {
  const Operation& operation = graph_.operations[step.operation];
  const double own_step = rounding_step(arithmetic_.type);
  const double noise = std::max(own_step, kSmallestNoise);
  const double float_noise = noise * kFloatStep / own_step;  // sums and angles are kept in fp32
  const bool rounds = graph_.is_activation(operation.outputs[0]) && !operation.is_movement();
  if (!rounds && !operation.is({"sin", "cos", "polar"})) return;
  double operand =
      rounds ? std::max(noise, float_noise * summation_gain(graph_, operation)) : float_noise;
  const bool weighted = graph_.weight_of(operation).has_value();
  if (weighted && checkpoint_ == nullptr && arithmetic_.everywhere != Quantizer::Kind::none)
    operand = arithmetic_.everywhere == Quantizer::Kind::fp8 ? kFp8Noise : kFp4Noise;
  if (!weighted && operation.is_product() && checkpoint_ != nullptr &&
      checkpoint_->quantizes_cache())
    operand = kFp8Noise;
  // A product's noisy input also stands for its rounded weight.
  for (const ValueId input : operation.inputs) {
    if (graph_.is_activation(input) || !rounds) step.input_noise.emplace_back(input, operand);
  }
  step.relative_noise = noise;
  step.absolute_noise = saturates(operation) ? float_noise : 0;
}

void Twins::run_span(std::span<const int> span, const std::set<ValueId>& wanted, int last) {
  std::vector<ValueId> targets;
  for (const int index : span) {
    for (const ValueId value : graph_.operations[index].outputs) {
      const bool passes = std::ranges::any_of(graph_.values[value].consumers, [&](int reader) {
        return reader > span.back() && reader <= last;
      });
      if (!graph_.is_activation(value) || replays_[0].is_pinned(value)) continue;
      if (passes || wanted.contains(value)) targets.push_back(value);
      if (passes && !wanted.contains(value)) passing_.push_back(value);
    }
  }
  const Operation& first = graph_.operations[span[0]];
  const Quantizer quantizer = quantizer_of(first);
  for (std::size_t twin = 0; twin < kTwins && !targets.empty(); ++twin) {
    Change change;
    for (const ValueId input :
         quantizer.kind != Quantizer::Kind::none ? first.inputs : std::vector<ValueId>()) {
      if (!graph_.is_activation(input) || !is_float(graph_.values[input].dtype)) continue;
      const Tensor wide = value(twin, input);
      change.values[input] = quantizer.apply(wide);
      if (twin > 0 || quantizer.scale == 0) continue;
      costs_.push_back(
          {span[0], profile_error(wide, change.values[input]).error(),
           profile_error(wide, Quantizer{quantizer.kind, 0, quantizer.smoothing}.apply(wide))
               .error()});
    }
    const std::vector<Tensor> tensors = replays_[twin].disturbed(
        targets, change, [&](Step& step) { disturb(step); },
        static_cast<int>((span[0] * kTwins) + twin));
    for (std::size_t i = 0; i < targets.size(); ++i) set(twin, targets[i], tensors[i]);
  }
}

// A quantized product is a span of its own, since other operations read its input unquantized.
void Twins::advance(const std::vector<int>& operations, const std::set<ValueId>& wanted) {
  const auto quantized = [&](std::size_t i) {
    return quantizer_of(graph_.operations[operations[i]]).kind != Quantizer::Kind::none;
  };
  for (std::size_t start = 0, end = 1; end <= operations.size(); ++end) {
    if (end < operations.size() && !quantized(end) && !quantized(start)) continue;
    run_span(std::span(operations).subspan(start, end - start), wanted, operations.back());
    start = end;
    std::erase_if(passing_, [&](ValueId value) {
      const bool done =
          end == operations.size() || graph_.values[value].consumers.back() < operations[end];
      if (done) drop(value);
      return done;
    });
  }
}

void Twins::drop(ValueId value) {
  for (Replay& replay : replays_) replay.drop(value);
}

Floor Twins::floor(ValueId value, const Tensor& own, DType stored, const Ignored& ignored) {
  const double step = rounding_step(arithmetic_.type);
  Floor floor{profile_error(own, this->value(0, value), ignored),
              step / std::max(step, kSmallestNoise),
              std::max({step, rounding_step(stored), arithmetic_.stored_step}),
              step > kFloatStep ? kWholeMargin : kFloatMargin};
  for (std::size_t twin = 1; twin < kTwins; ++twin) {
    const Profile other = profile_error(own, this->value(twin, value), ignored);
    floor.noise.whole.error = std::max(floor.noise.whole.error, other.whole.error);
    raise_to(floor.noise.rows, other.rows);
    raise_to(floor.noise.columns, other.columns);
  }
  floor.noise.disagreeing = 0;
  // Only the stored type's own rounding is that coarse, and it needs no more room than in 16 bits.
  if (floor.least > kFloatMargin * step) floor.margin = kWholeMargin;
  return floor;
}

}  // namespace driftline
