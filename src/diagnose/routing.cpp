// routing: tokens go to other experts, or the experts' results are weighted another way.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "diagnose/inquiry.h"

namespace driftline {
namespace {

// The top-k that the value is made from in a few steps, if there is one.
const Operation* choice_behind(const ReferenceGraph& graph, ValueId value, int steps) {
  const Operation* maker = graph.producer(value);
  if (maker == nullptr || maker->is({"topk"})) return maker;
  if (steps == 0 || maker->is_matmul()) return nullptr;
  for (const ValueId input : maker->inputs) {
    if (const Operation* choice =
            graph.is_activation(input) ? choice_behind(graph, input, steps - 1) : nullptr)
      return choice;
  }
  return nullptr;
}

using RowEdit = std::function<void(std::span<float>)>;

void normalise(std::span<float> row) {
  const float sum = std::accumulate(row.begin(), row.end(), 0.0F);
  for (float& weight : row) weight /= sum;
}

const std::vector<std::pair<const char*, RowEdit>>& weightings() {
  static const std::vector<std::pair<const char*, RowEdit>> all{
      {"routing weights are normalised, and should not be", normalise},
      {"one expert too few is used", [](auto row) { row.back() = 0; }},
      {"one expert too few is used", [](auto row) { row.back() = 0, normalise(row); }},
      {"routing weights are given to the wrong experts",
       [](auto row) { std::ranges::reverse(row); }},
      {"the chosen experts are weighted equally",
       [](auto row) { std::ranges::fill(row, 1), normalise(row); }}};
  return all;
}

// More experts change the shapes of a recorded pass, so this one is read off the node.
bool has_other_count(Inquiry& inquiry, const Propose& propose, int chooser) {
  const auto usual = static_cast<std::int64_t>(inquiry.operation(chooser).number("k").value_or(0));
  return std::ranges::any_of(inquiry.found.nodes, [&](int index) {
    const onnx::Node& node = inquiry.flow.node(index);
    const std::int64_t count = node.op.ends_with("MoE") ? node.integer("k", 1) : usual;
    return count > usual &&
           propose({.change = Change().with(inquiry.target, inquiry.found.end.tensor),
                    .summary = fmt::format("each token goes to {} experts, and should go to {}",
                                           count, usual),
                    .explanation = "the node's k differs",
                    .parameters = {{"k", {static_cast<double>(count)}}},
                    .operation = chooser,
                    .node = node.label(),
                    .untested = true});
  });
}

}  // namespace

void suspect_routing(Inquiry& inquiry, const Propose& propose) {
  const auto attempt = [&](Change change, const char* summary, int operation) {
    return propose({.change = std::move(change),
                    .summary = summary,
                    .explanation = "that routing gives the candidate's values",
                    .repair = "that routing",
                    .operation = operation,
                    .ops = {"MoE", "TopK", "Div"}});
  };
  for (const ValueId value : inquiry.activations()) {
    const Operation* choice = choice_behind(inquiry.graph, value, 3);
    const Value& described = inquiry.graph.values[value];
    if (choice == nullptr) continue;
    const int index = inquiry.makes(value) ? described.producer : -1;
    const int chooser = inquiry.graph.values[choice->outputs[0]].producer;
    const Operation& maker = *inquiry.graph.producer(value);
    if (&maker == choice && has_other_count(inquiry, propose, chooser)) return;
    if (maker.is({"sum"}) &&
        attempt(inquiry.filled(value, 1), "routing weights are not normalised", index))
      return;
    if (described.shape != inquiry.graph.values[choice->outputs[0]].shape) continue;
    if (&maker == choice && index >= 0 &&
        attempt({.edits = {{index, "largest", false}}}, "the least likely experts are chosen",
                index))
      return;
    if (!is_float(described.dtype)) {
      const auto experts =
          static_cast<double>(inquiry.graph.values[choice->inputs[0]].shape.back());
      if (attempt(
              inquiry.mapped(value, value, [&](double id) { return std::fmod(id + 1, experts); }),
              "each token goes to the next expert", chooser))
        return;
      continue;
    }
    const Tensor expected = inquiry.value(value);
    for (const auto& [summary, edit] : weightings()) {
      std::vector<float> weights = Floats(expected).copy();
      for (std::int64_t start = 0; start < expected.size(); start += expected.shape.back())
        edit(std::span(weights).subspan(start, expected.shape.back()));
      if (attempt(Inquiry::replacing(value, expected.shape, std::move(weights)), summary, index))
        return;
    }
  }
}

}  // namespace driftline
