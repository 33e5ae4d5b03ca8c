// quantization: a weight's step or range is far from what its values need. Activations'
// quantizers are judged apart from the replay, which bypasses them: see
// backends/onnxruntime/precision.h.
#include <algorithm>

#include "diagnose/stand_in.h"

namespace driftline {

void suspect_quantization(Inquiry& inquiry, const Propose& propose) {
  const auto quantized = [](const onnx::StoredWeight* stored) {
    return stored->quantization.has_value();
  };
  if (std::ranges::none_of(inquiry.stored_weights(), quantized)) return;
  for_each_stand_in(inquiry, [&](const StandIn& stand_in) {
    if (!stand_in.stored->quantization) return false;
    const WeightRelation relation = relate(
        WeightMap::views(stand_in.expected, *stand_in.stored, stand_in.layout), *stand_in.stored);
    const Finding fault =
        weight_fault(relation, *stand_in.stored, inquiry.graph.values[stand_in.value].name);
    return fault.cause == Cause::quantization &&
           propose({.change = stand_in.change,
                    .summary = fault.summary,
                    .explanation = fault.explanation,
                    .repair = "the candidate's dequantized weight",
                    .parameters = fault.parameters,
                    .operation = stand_in.operation,
                    .node = stand_in.stored->readers[0]});
  });
}

}  // namespace driftline
