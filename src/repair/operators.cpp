// Functions or terms that the candidate lacks, or has others for.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <ranges>

#include "graph/attributes.h"
#include "graph/operators.h"
#include "repair/search.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

using onnx::Patch;

constexpr std::size_t kMostPlaces = 10;
constexpr std::size_t kMostStarts = 3;

struct Function {
  std::string name;
  std::function<std::string(Patch&, const std::string&)> add;
};

// Spelled as exporters do, so that optimisers fuse them.
std::string add_gelu(Patch& patch, const std::string& x, bool approximate) {
  std::string curve;
  if (approximate) {
    const std::string cube =
        patch.add("Mul", {patch.add("Pow", {x, patch.number(3)}), patch.number(0.044715)});
    const std::string sum = patch.add("Add", {x, cube});
    curve =
        patch.add("Tanh", {patch.add("Mul", {sum, patch.number(std::sqrt(2 / std::numbers::pi))})});
  } else {
    curve = patch.add("Erf", {patch.add("Div", {x, patch.number(std::numbers::sqrt2)})});
  }
  const std::string gate = patch.add("Add", {curve, patch.number(1)});
  return patch.add("Mul", {patch.add("Mul", {x, gate}), patch.number(0.5)});
}

// Those that the reference's operations suggest.
std::vector<Function> functions_of(const Search& search) {
  const ReferenceGraph& graph = search.shop.reference.graph();
  const std::vector<int>& operations = search.span.found.operations;
  const auto has = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(operations,
                               [&](int index) { return graph.operations[index].is(names); });
  };
  std::vector<Function> functions;
  for (const Curve& curve : search.shop.alignment.patterns.curves) {
    if (curve.cap == 0 || !contains(operations, graph.values[curve.out].producer)) continue;
    functions.push_back({fmt::format("a soft cap at {:g}", curve.cap),
                         [cap = curve.cap](Patch& patch, const std::string& x) {
                           const std::string bent =
                               patch.add("Tanh", {patch.add("Div", {x, patch.number(cap)})});
                           return patch.add("Mul", {bent, patch.number(cap)});
                         }});
  }
  for (const bool approximate : {false, true}) {
    if (has({"gelu", approximate ? "tanh" : "erf"}))
      functions.push_back(
          {approximate ? "tanh GELU" : "GELU",
           [=](Patch& patch, const std::string& x) { return add_gelu(patch, x, approximate); }});
  }
  if (has({"silu", "sigmoid"}))
    functions.push_back({"SiLU", [](Patch& patch, const std::string& x) {
                           return patch.add("Mul", {x, patch.add("Sigmoid", {x})});
                         }});
  for (const char* op : {"Relu", "Tanh", "Sigmoid", "Abs", "Neg", "Sqrt", "Exp", "Log", "Floor",
                         "Round", "Softplus", "HardSwish"}) {
    if (has({lower_case(op)}))
      functions.push_back(
          {op, [op](Patch& patch, const std::string& x) { return patch.add(op, {x}); }});
  }
  return functions;
}

// Has `value` go through `add` on its way, whether the span makes it or starts from it.
void insert_at(const TrialSpan& span, const std::string& value, Patch& patch,
               const std::function<std::string(const std::string&)>& add) {
  if (span.is_made(value)) {
    patch.results[value] = add(onnx::former(value));
    return;
  }
  const std::string made = add(value);
  for (const onnx::Node& node : span.model().graph.nodes) {
    const onnx::Node* own = span.written.producer(onnx::key_of(node));
    for (std::size_t input = 0; own != nullptr && input < own->inputs.size(); ++input) {
      if (own->inputs[input] == value) patch.change(*own).inputs[input] = made;
    }
  }
}

Proposal insertion(const TrialSpan& span, const std::string& value, const std::string& kind,
                   const std::string& what) {
  const onnx::Node* maker = span.written.producer(value);
  const std::string label = maker != nullptr ? maker->label() : value;
  return {Cause::node, kind, label, "nothing after " + (maker != nullptr ? maker->op : value),
          what};
}

std::vector<std::string> real_places(const TrialSpan& span) {
  std::vector<std::string> values = span.activations();
  std::erase_if(values,
                [&](const std::string& name) { return !is_float(span.tensor(name)->dtype); });
  values.resize(std::min(values.size(), kMostPlaces));
  return values;
}

void try_vector(Search& search, const std::string& value, const Tensor& vector,
                const std::string& name) {
  const Shape& shape = search.span.tensor(value)->shape;
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    if (shape[axis] != vector.size() || (axis != 1 && axis + 1 != shape.size())) continue;
    Shape spread(shape.size() - axis, 1);
    spread[0] = vector.size();
    for (const char* op : {"Add", "Mul"}) {
      Proposal proposal = insertion(search.span, value, std::string(op) + " of a vector",
                                    fmt::format("{} of the reference's {}", op, name));
      Patch& patch = proposal.patch;
      insert_at(search.span, value, patch, [&](const std::string& x) {
        return patch.add(op, {x, patch.constant(reshaped(vector, spread))});
      });
      search.offer(std::move(proposal));
    }
  }
}

}  // namespace

void try_functions(Search& search) {
  const TrialSpan& span = search.span;
  const std::vector<std::string> places = real_places(span);
  for (const Function& function : functions_of(search)) {
    for (const std::string& value : places) {
      // In place of the nodes that make it from an earlier value, the furthest first.
      const std::vector<std::string> sources = span.sources_of(value);
      std::size_t tried = 0;
      for (const std::string& source : std::views::reverse(sources)) {
        const Tensor* input = span.tensor(source);
        if (input == nullptr || input->shape != span.tensor(value)->shape ||
            !span.is_plain(source) || !is_float(input->dtype))
          continue;
        const onnx::Node& maker = *span.written.producer(value);
        const std::string old = contains(maker.inputs, source) && sources.size() == 1
                                    ? describe_node(maker)
                                    : "the function that ends in " + maker.op;
        Proposal proposal{Cause::operation, function.name, maker.label(), old, function.name};
        proposal.patch.results[value] = function.add(proposal.patch, source);
        search.offer(std::move(proposal));
        if (++tried == kMostStarts) break;
      }
      Proposal proposal = insertion(span, value, "add " + function.name, function.name);
      insert_at(span, value, proposal.patch,
                [&](const std::string& x) { return function.add(proposal.patch, x); });
      search.offer(std::move(proposal));
    }
  }
}

void try_missing_terms(Search& search) {
  const TrialSpan& span = search.span;
  const std::vector<std::string> places = real_places(span);
  for (const char* op : {"Mul", "Add"}) {
    for (const std::string& value : places) {
      const auto with = [&](double number) {
        Proposal proposal = insertion(span, value, std::string(op) + " of a number",
                                      fmt::format("{} of {:.6g}", op, number));
        Patch& patch = proposal.patch;
        insert_at(span, value, patch,
                  [&](const std::string& x) { return patch.add(op, {x, patch.number(number)}); });
        return proposal;
      };
      const onnx::Node* maker = span.whole.producer(value);
      if (maker != nullptr && span.is_made(value) && onnx::is_data_movement(*maker) &&
          value != places[0])
        continue;
      for (const double number : first_of(search.facts.numbers, kMostPlaces / 2))
        search.offer(with(number));
      search.offer_fitted(with, {1, 0.5});
    }
  }
  if (!search.wants("Add of a vector") && !search.wants("Mul of a vector")) return;
  for (const std::string& value : places) {
    for (const Folded& folded : search.facts.folded())
      try_vector(search, value, folded.bias, "bias of " + folded.name);
    for (const Given& given : search.facts.tensors()) {
      if (given.fixed && squeezed(given.tensor.shape).size() == 1 && is_float(given.tensor.dtype))
        try_vector(search, value, given.tensor, given.name);
    }
  }
}

}  // namespace driftline
