#include "diagnose/stand_in.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/text.h"

namespace driftline {
namespace {

// Multiplies in, or divides out, the gain of a BatchNorm that the candidate folded into the weight.
Tensor with_gain(Inquiry& inquiry, const Operation& operation, const Tensor& weight, bool divide) {
  const bool kept = std::ranges::any_of(inquiry.found.nodes, [&](int index) {
    return inquiry.flow.node(index).op == "BatchNormalization";
  });
  if (kept) return weight;
  for (const int index : inquiry.operations()) {
    const Operation& norm = inquiry.operation(index);
    if (!norm.is({"batch_norm"}) || norm.inputs[0] != operation.outputs[0] ||
        !norm.value("running_var"))
      continue;
    const Floats variance(inquiry.value(norm.value("running_var").value()));
    const auto gain = norm.value("weight")
                          ? std::optional(inquiry.value(norm.value("weight").value()))
                          : std::nullopt;
    std::vector<float> values = Floats(weight).copy();
    const std::int64_t per_channel = weight.size() / variance.size();
    for (std::int64_t channel = 0; channel < variance.size(); ++channel) {
      const double factor = (gain ? gain->at(channel) : 1) /
                            std::sqrt(variance[channel] + norm.number("eps").value_or(1e-5));
      for (float& value : std::span(values).subspan(channel * per_channel, per_channel))
        value = static_cast<float>(divide && factor != 0 ? value / factor : value * factor);
    }
    return make_tensor(weight.shape, std::move(values));
  }
  return weight;
}

}  // namespace

void for_each_stand_in(Inquiry& inquiry, const std::function<bool(const StandIn&)>& visit) {
  const std::vector<const onnx::StoredWeight*> applied = inquiry.stored_weights();
  for (const int index : inquiry.found.operations) {
    const Operation& operation = inquiry.operation(index);
    for (const ValueId value : operation.inputs) {
      const Value& described = inquiry.graph.values[value];
      const bool is_bias = described.shape.size() == 1 &&
                           (operation.value("bias") == value || operation.is({"addmm"}));
      const bool is_weight = described.basis == Basis::fixed &&
                             (described.from_weights || described.kind == Value::Kind::buffer);
      if (!is_weight || is_bias || !is_float(described.dtype)) continue;
      for (const onnx::StoredWeight* stored : applied) {
        const bool parts = element_count(stored->shape) != element_count(described.shape);
        for (const Layout& layout : weight_layouts(stored->shape, described.shape, parts)) {
          const Change change = Change().with(
              value,
              with_gain(inquiry, operation, layout.apply(stored->values(), described.shape), true));
          if (!(inquiry.error_with(change) < 0.5 * inquiry.found.agreement.error)) continue;
          if (visit({index, value, stored, layout,
                     with_gain(inquiry, operation, inquiry.value(value), false), change}))
            return;
        }
      }
    }
  }
}

Finding weight_fault(const WeightRelation& relation, const onnx::StoredWeight& stored,
                     const std::string& name) {
  using Kind = WeightRelation::Kind;
  if (relation.misquantized()) {
    const bool coarse = relation.kind == Kind::too_coarse;
    return {.cause = Cause::quantization,
            .summary =
                coarse ? fmt::format("the weight's quantization step is {:.3g} times what it needs",
                                     relation.step_ratio)
                       : fmt::format("the weight is clipped to {:.2g} of its range",
                                     relation.step_ratio),
            .explanation = fmt::format("{} is {} off; {} rounding needs {}", stored.name,
                                       scientific(relation.error), stored.precision(),
                                       scientific(relation.needed)),
            .parameters = {{"step_ratio", {relation.step_ratio}}}};
  }
  Finding fault{.cause = Cause::weights,
                .summary = "the weight has wrong values",
                .explanation = fmt::format("{} differs from {} by {}", stored.name, name,
                                           scientific(relation.error))};
  constexpr std::size_t kFewRows = 16;
  if (!relation.bad_rows.empty() && relation.bad_rows.size() <= kFewRows &&
      stored.shape.size() > 1) {
    std::vector<std::string> rows;
    for (const std::int64_t row : relation.bad_rows) rows.push_back(std::to_string(row));
    fault.explanation +=
        fmt::format(", in {} {}", rows.size() == 1 ? "row" : "rows", listed(rows, 6));
    fault.parameters = {{"rows", {relation.bad_rows.begin(), relation.bad_rows.end()}}};
  }
  return fault;
}

}  // namespace driftline
