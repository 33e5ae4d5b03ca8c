// The candidate reads a tensor that is right, but is another value of the reference. If the two
// are projections of one input, their weights are exchanged; otherwise it is a matter of layout.
#include <fmt/format.h>

#include "diagnose/inquiry.h"

namespace driftline {
namespace {

void try_crossings(Inquiry& inquiry, const Propose& propose, bool siblings) {
  const ReferenceGraph& graph = inquiry.graph;
  for (const ValueId wanted : inquiry.activations()) {
    for (const auto& [read, tensor] : inquiry.candidate_inputs()) {
      const Operation* expected = graph.producer(wanted);
      const Operation* actual = graph.producer(read);
      const Shape& shape = graph.values[wanted].shape;
      if (inquiry.makes(wanted) || read == wanted || expected == nullptr || actual == nullptr ||
          tensor.size() != element_count(shape))
        continue;
      if (siblings != (graph.weight_of(*expected) && graph.weight_of(*actual) &&
                       expected->value("input") == actual->value("input")))
        continue;
      Hypothesis crossed{
          .change = Change().with(wanted, reshaped(tensor, shape)),
          .summary = "the wrong tensor is used",
          .explanation = fmt::format("it reads the {} of {}, not the {} of {}", actual->name,
                                     actual->module, expected->name, expected->module),
          .repair = "that tensor"};
      if (siblings) {
        crossed.summary = "another projection's weight is used";
        crossed.explanation = "its place is taken by the result of " + actual->module;
        crossed.operation = graph.values[wanted].producer;
      }
      if (propose(crossed)) return;
      if (!inquiry.involves(read) || element_count(graph.values[read].shape) != tensor.size())
        continue;
      crossed.change.values[read] = reshaped(inquiry.value(wanted), graph.values[read].shape);
      crossed.other_operation = siblings ? graph.values[read].producer : -1;
      if (propose(crossed)) return;
    }
  }
}

}  // namespace

void suspect_swapped_weights(Inquiry& inquiry, const Propose& propose) {
  try_crossings(inquiry, propose, true);
}

void suspect_wrong_operand(Inquiry& inquiry, const Propose& propose) {
  try_crossings(inquiry, propose, false);
}

}  // namespace driftline
