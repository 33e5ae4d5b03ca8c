// offset: something that should be added is missing, or something else is added.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "diagnose/inquiry.h"
#include "support/lists.h"

namespace driftline {
namespace {

const std::vector<std::string> kAdders{"Add", "Sub", "Gemm", "Conv"};

// What the operation adds to its result: a bias, a table, or either term of a sum.
std::vector<ValueId> addends(const Operation& operation) {
  if (operation.is({"add", "sub"}))
    return operation.inputs.size() == 2 ? operation.inputs : std::vector<ValueId>();
  const auto bias = operation.value(operation.is({"addmm", "baddbmm"}) ? "self" : "bias");
  return bias ? std::vector{*bias} : std::vector<ValueId>();
}

// A fused norm or activation takes the bias of the product before it. A fault in that node leaves
// the product as the last tensor to match, and it rightly has no bias yet.
bool is_added_next(const Inquiry& inquiry, ValueId bias) {
  if (!inquiry.flow.has(inquiry.found.end.name)) return false;
  const std::vector<int>& next = inquiry.flow.value(inquiry.found.end.name).consumers;
  return std::ranges::any_of(inquiry.weights.pairs(), [&](const WeightPair& pair) {
    return pair.value == bias && pair.relation.faithful() &&
           std::ranges::any_of(next, [&](int index) {
             const onnx::Node& node = inquiry.flow.node(index);
             return node.op != "Add" && contains(pair.stored->readers, node.label());
           });
  });
}

bool try_addend(Inquiry& inquiry, const Propose& propose, int index, ValueId addend) {
  const Value& value = inquiry.graph.values[addend];
  if (!is_float(value.dtype) || inquiry.patterns.inner.contains(addend)) return false;
  const bool is_bias = value.kind == Value::Kind::weight;
  const std::string name = is_bias ? value.name : "one term of the sum";
  const char* kind = is_bias && value.name.ends_with("bias") ? "the bias" : "a term of the sum";
  if (propose({.change = inquiry.filled(addend, 0),
               .summary = fmt::format("{} is missing", kind),
               .explanation = fmt::format("the error is exactly {}", name),
               .repair = "that term left out",
               .operation = index,
               .ops = kAdders,
               .acquits = is_bias && is_added_next(inquiry, addend)})) {
    return true;
  }
  if (propose({.change = inquiry.mapped(addend, addend, [](double x) { return 2 * x; }),
               .summary = fmt::format("{} is added twice", kind),
               .explanation = fmt::format("the error is exactly {}", name),
               .repair = "that term doubled",
               .operation = index,
               .ops = kAdders})) {
    return true;
  }
  if (!is_bias || value.shape.size() != 1) return false;
  for (const onnx::StoredWeight* stored : inquiry.stored_weights()) {
    for (const Layout& layout :
         weight_layouts(stored->shape, value.shape,
                        stored->shape.size() == 1 && stored->shape != value.shape)) {
      if (propose({.change = Change().with(addend, layout.apply(stored->values(), value.shape)),
                   .summary = "the bias has wrong values",
                   .explanation = fmt::format("{} differs from {}", stored->name, value.name),
                   .repair = "the candidate's bias",
                   .operation = index,
                   .ops = kAdders})) {
        return true;
      }
    }
  }
  return false;
}

// A vector of the candidate's, added to a value inside a span that has no aligned point there.
bool try_extra_bias(Inquiry& inquiry, const Propose& propose) {
  for (const onnx::StoredWeight* stored : inquiry.stored_weights()) {
    for (const ValueId value : inquiry.activations()) {
      const Shape& shape = inquiry.graph.values[value].shape;
      const Operation* maker = inquiry.graph.producer(value);
      if (stored->shape.size() != 1 || maker == nullptr || !maker->is_matmul() || shape.empty() ||
          shape.back() != stored->shape[0])
        continue;
      std::vector<float> shifted = Floats(inquiry.value(value)).copy();
      const Floats bias(stored->values());
      for (std::int64_t i = 0; i < std::ssize(shifted); ++i) shifted[i] += bias[i % bias.size()];
      if (propose({.change = Inquiry::replacing(value, shape, std::move(shifted)),
                   .summary = "a bias is added that should not be",
                   .explanation = "the error is exactly " + stored->name,
                   .repair = "that bias",
                   .operation = inquiry.graph.values[value].producer,
                   .ops = kAdders})) {
        return true;
      }
    }
  }
  return false;
}

// One constant for each index along an axis with that stride and length.
bool try_constants(Inquiry& inquiry, const Propose& propose, std::int64_t stride,
                   std::int64_t length) {
  std::int64_t held_out = 0;
  std::vector<double> sums(length);
  std::vector<double> counts(length);
  const auto channel = [&](std::int64_t i) { return i / stride % length; };
  for (std::int64_t i = 0; i < inquiry.expected.size(); ++i) {
    const std::int64_t turn = (i / stride / length * stride) + (i % stride);
    held_out += inquiry.counts(i) ? turn % 2 : 0;
    if (!inquiry.counts(i) || turn % 2 != 0) continue;
    sums[channel(i)] += static_cast<double>(inquiry.actual[i]) - inquiry.expected[i];
    ++counts[channel(i)];
  }
  if (held_out == 0) return false;  // such constants fit any one row
  double squares = 0;
  for (std::int64_t i = 0; i < length; ++i)
    squares += std::pow(sums[i] /= std::max(counts[i], 1.0), 2);
  std::vector<float> shifted = inquiry.expected.copy();
  for (std::int64_t i = 0; i < inquiry.expected.size(); ++i)
    shifted[i] = static_cast<float>(shifted[i] + sums[channel(i)]);
  const double size = length == 1 ? sums[0] : std::sqrt(squares / static_cast<double>(length));
  return propose(
      {.change = Inquiry::replacing(inquiry.target, inquiry.shape, std::move(shifted)),
       .summary = length == 1 ? fmt::format("values are offset by {:.4g}", size)
                              : "each channel is offset by a constant",
       .explanation =
           length == 1
               ? "one constant explains all of the error"
               : fmt::format("a missing or wrong bias would do that; its size is {:.3g} (RMS)",
                             size),
       .repair = "that offset",
       .parameters = {{length == 1 ? "offset" : "offset_rms", {size}}},
       .ops = kAdders,
       .fitted = true});
}

}  // namespace

void suspect_offset(Inquiry& inquiry, const Propose& propose) {
  for (const int index : inquiry.operations()) {
    for (const ValueId addend : addends(inquiry.operation(index))) {
      if (try_addend(inquiry, propose, index, addend)) return;
    }
  }
  if (try_extra_bias(inquiry, propose)) return;
  if (inquiry.shape.empty() || try_constants(inquiry, propose, 1, 1) ||
      try_constants(inquiry, propose, 1, inquiry.shape.back()))
    return;
  if (inquiry.shape.size() > 2)
    try_constants(inquiry, propose, row_major_strides(inquiry.shape)[1], inquiry.shape[1]);
}

}  // namespace driftline
