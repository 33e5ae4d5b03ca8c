// weights: the operation is right, and the numbers it was given are not.
#include <fmt/format.h>

#include <algorithm>

#include "diagnose/stand_in.h"

namespace driftline {

void suspect_weights(Inquiry& inquiry, const Propose& propose) {
  for_each_stand_in(inquiry, [&](const StandIn& stand_in) {
    const onnx::StoredWeight& stored = *stand_in.stored;
    const Value& value = inquiry.graph.values[stand_in.value];
    const std::string name = value.name.empty() ? "the reference's" : value.name;
    const WeightRelation relation =
        relate(WeightMap::views(stand_in.expected, stored, stand_in.layout), stored);
    Fault fault = weight_fault(relation, stored, name);
    for (const WeightPair& pair : inquiry.weights.pairs()) {
      if (pair.stored != &stored || !pair.relation.faithful() || value.shape.size() < 2) continue;
      if (pair.value == stand_in.value && pair.layout != stand_in.layout) {
        fault = {
            .summary = "the weight is transposed",
            .explanation = fmt::format("{} holds {}, with its axes swapped", stored.name, name)};
      } else if (pair.value != stand_in.value && pair.layout.offset == stand_in.layout.offset &&
                 !relation.faithful()) {
        fault = {.summary = "another weight is used",
                 .explanation = fmt::format("{} holds {}, not {}", stored.name,
                                            inquiry.graph.values[pair.value].name, name)};
      }
    }
    const auto read_here = [&](const std::string& label) {
      return std::ranges::any_of(inquiry.found.nodes, [&](int index) {
        return inquiry.flow.node(index).label() == label;
      });
    };
    return propose({.change = stand_in.change,
                    .summary = fault.summary,
                    .explanation = fault.explanation,
                    .repair = "the candidate's weight",
                    .parameters = fault.parameters,
                    .operation = stand_in.operation,
                    .node = *std::ranges::find_if(stored.readers, read_here)});
  });
}

}  // namespace driftline
