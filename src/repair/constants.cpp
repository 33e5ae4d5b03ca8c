// Other values for the scalars and short lists that nodes read, and sizes in place of traced ones.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "graph/edit.h"
#include "graph/operators.h"
#include "graph/traced_shapes.h"
#include "repair/search.h"
#include "support/lists.h"

namespace driftline {
namespace {

constexpr std::int64_t kLongestList = 8;
constexpr double kEndless = 1e9;  // the end of a slice that has none

struct Place {
  onnx::Node node;
  std::size_t input = 0;
};

std::string numbers_text(const Tensor& tensor) {
  const Floats values(tensor);
  return values.size() == 1 ? fmt::format("{:.6g}", values[0])
                            : fmt::format("[{:.6g}]", fmt::join(values, ", "));
}

Proposal with_constant(const std::vector<Place>& places, const Tensor& old,
                       const std::vector<double>& values) {
  const onnx::Node& node = places[0].node;
  const Tensor made = make_tensor(is_float(old.dtype) ? DType::f32 : old.dtype, old.shape, values);
  Proposal proposal{
      Cause::constant, fmt::format("{} input {} of {}", node.op, places[0].input, places.size()),
      node.label(), fmt::format("{} with {}", node.op, numbers_text(old)), numbers_text(made)};
  if (node.op.starts_with("Reduce"))
    proposal.before = fmt::format("{} with axes {}", node.op, numbers_text(old));
  if (node.op == "Dropout") {
    proposal.cause = Cause::training_mode;
    proposal.before = "Dropout in training mode";
    proposal.after = "one that drops nothing";
  }
  const std::string name = proposal.patch.constant(made);
  for (const Place& place : places) proposal.patch.change(place.node).inputs[place.input] = name;
  return proposal;
}

void try_scalars(Search& search, const std::vector<Place>& places, const Tensor& old) {
  const double now = old.at(0);
  for (const double number : search.facts.forms()) {
    if (static_cast<float>(number) != static_cast<float>(now))
      search.offer(with_constant(places, old, {number}));
  }
  if (std::isfinite(now) && std::abs(now) < kEndless) {
    search.offer_fitted([&](double number) { return with_constant(places, old, {number}); },
                        {now, now != 0 ? 0.9 * now : 1e-3});
  }
}

void try_lists(Search& search, const Place& place, const Tensor& old) {
  std::vector<double> now(old.size());
  for (std::size_t i = 0; i < now.size(); ++i) now[i] = old.at(static_cast<std::int64_t>(i));
  std::vector<std::vector<double>> lists{{now.rbegin(), now.rend()}};
  for (const Shape& list : search.facts.lists) {
    if (list.size() == now.size()) add_new(lists, {{list.begin(), list.end()}});
  }
  // Pads move from the start of an axis to its end.
  for (std::size_t i = 0; place.node.op == "Pad" && i < now.size() / 2; ++i) {
    for (const double move : {now[i], -now[i + (now.size() / 2)], 1.0, -1.0}) {
      std::vector<double> moved = now;
      moved[i] -= move;
      moved[i + (now.size() / 2)] += move;
      add_new(lists, {moved});
    }
  }
  std::vector<double> turned = now;
  std::ranges::rotate(turned, turned.begin() + (std::ssize(turned) / 2));
  add_new(lists, {turned});
  for (std::size_t i = 0; i < now.size() && !is_float(old.dtype) && place.node.op != "Reshape";
       ++i) {
    for (const double other : {now[i] - 1, now[i] + 1, 0.0}) {
      std::vector<double> changed = now;
      changed[i] = old.dtype == DType::boolean ? 1 - now[i] : other;
      if (std::abs(now[i]) < kEndless) add_new(lists, {changed});
    }
  }
  for (const std::vector<double>& list : lists) {
    if (list != now) search.offer(with_constant({place}, old, list));
  }
}

// The constant is what an axis had on the first inputs, and that axis has another size now.
void try_sizes(Search& search, const Place& place, const Tensor& old) {
  const double now = old.at(0);
  for (const InputAxis& axis : search.shop.axes) {
    const auto first = static_cast<double>(axis.first_size);
    if (!is_float(old.dtype) && now == first - 1 && axis.size != axis.first_size) {
      Proposal last = with_constant({place}, old, {-1});
      last.cause = Cause::traced_shape;
      search.offer(std::move(last));
    }
    for (const double power : {1.0, -1.0, 0.5, -0.5}) {
      if (axis.size == axis.first_size || std::abs(std::pow(first, power) - now) > 1e-3 * now ||
          !search.span.bring(axis.input))
        continue;
      Proposal proposal{Cause::traced_shape, "size in " + place.node.op, place.node.label(),
                        fmt::format("{} with the traced size {:.6g}", place.node.op, now),
                        fmt::format("the size of {}{}", axis.name,
                                    power == 1 ? "" : fmt::format(" to the power {}", power))};
      onnx::Patch& patch = proposal.patch;
      std::string size = onnx::add_size(patch, axis.input, axis.axis, old.shape);
      const DType type = is_float(old.dtype) ? DType::f32 : old.dtype;
      if (type != DType::i64)
        size = patch.add("Cast", {size}, {integer_attribute("to", onnx::element_type_of(type))});
      if (power != 1) size = patch.add("Pow", {size, patch.number(power)});
      patch.change(place.node).inputs[place.input] = size;
      search.offer(std::move(proposal));
    }
  }
}

// A slice that has the right length and the wrong place.
void try_slice_shifts(Search& search, const onnx::Node& node) {
  const std::optional<Tensor> start = search.span.constant(node.input(1));
  const std::optional<Tensor> end = search.span.constant(node.input(2));
  if (!start || !end || start->size() != 1 || end->size() != 1) return;
  for (const double by : {1.0, -1.0}) {
    const double first = start->at(0) + by;
    const double was = end->at(0) >= kEndless ? 0 : end->at(0);  // counted from the end
    const double last = was + by == 0 && first < 0 ? kEndless : was + by;
    const auto bounds = [](double from, double to) {
      return fmt::format("{}:{}", from, to >= kEndless ? "" : fmt::format("{}", to));
    };
    Proposal proposal{Cause::constant, "bounds of a slice", node.label(),
                      "Slice " + bounds(start->at(0), end->at(0)), bounds(first, last)};
    const std::map<std::size_t, std::string> inputs{
        {1, proposal.patch.constant(make_tensor(start->dtype, start->shape, std::array{first}))},
        {2, proposal.patch.constant(make_tensor(end->dtype, end->shape, std::array{last}))}};
    proposal.patch.change(node).inputs = inputs;
    search.offer(std::move(proposal));
  }
}

// One slice ends where another starts. A Slice clamps a bound that should wrap around its axis.
void try_cuts(Search& search, const std::vector<Place>& places, const Tensor& old) {
  const double now = old.at(0);
  std::vector<double> cuts{now - 1, now + 1, -now};
  const Tensor* input = search.span.tensor(places[0].node.input(0));
  for (const std::int64_t size : input != nullptr ? input->shape : Shape())
    add_new(cuts, {size > 1 ? std::fmod(now, static_cast<double>(size)) : now});
  for (const double cut : cuts) {
    Proposal proposal = with_constant(places, old, {cut});
    proposal.kind = "bounds of two slices";
    if (cut != now) search.offer(std::move(proposal));
  }
}

}  // namespace

void try_constants(Search& search, const onnx::Node& node) {
  if (node.op == "Slice") try_slice_shifts(search, node);
  if (node.op.ends_with("uantizeLinear") || onnx::quantizes_activations(node)) return;
  for (std::size_t input = node.inputs.size(); input-- > 0;) {
    const std::optional<Tensor> old = search.span.constant(node.inputs[input]);
    if (!old || old->size() == 0 || old->size() > kLongestList) continue;
    const Place place{node, input};
    if (old->size() == 1) try_sizes(search, place, *old);
    if (old->size() == 1 && is_float(old->dtype)) {
      try_scalars(search, {place}, *old);
    } else {
      try_lists(search, place, *old);
    }
  }
}

// A guard such as a clamp or an epsilon may do nothing on these inputs, and must stay for others.
void try_stated_constants(Search& search, const onnx::Node& node) {
  if (node.op.ends_with("uantizeLinear") || onnx::quantizes_activations(node)) return;
  const double idle = onnx::is_one_of(node, {"Mul", "Div", "Pow"})
                          ? 1
                          : (onnx::is_one_of(node, {"Add", "Sub", "Dropout"}) ? 0 : HUGE_VAL);
  for (std::size_t input = 0; input < node.inputs.size(); ++input) {
    const std::optional<Tensor> old = search.span.constant(node.inputs[input]);
    if (!old || old->size() != 1 || !is_float(old->dtype)) continue;
    try_sizes(search, {node, input}, *old);  // the reference states this input's size too
    for (const double number : search.facts.numbers) {
      if (number != idle && static_cast<float>(number) != static_cast<float>(old->at(0)))
        search.offer(with_constant({{node, input}}, *old, {number}));
    }
  }
}

// A soft cap divides and multiplies by one number, and a scale may be split between two operands.
void try_equal_constants(Search& search) {
  std::map<double, std::vector<Place>> places;
  std::map<double, std::vector<Place>> bounds;
  for (const onnx::Node& node : search.span.nodes(Work::signal)) {
    for (std::size_t input = 0; input < node.inputs.size(); ++input) {
      const std::optional<Tensor> old = search.span.constant(node.inputs[input]);
      if (old && old->size() == 1 && is_float(old->dtype) && std::isfinite(old->at(0)) &&
          !node.op.ends_with("uantizeLinear"))
        places[old->at(0)].push_back({node, input});
      if (old && old->size() == 1 && node.op == "Slice" && (input == 1 || input == 2) &&
          old->at(0) != 0 && std::abs(old->at(0)) < kEndless)
        bounds[old->at(0)].push_back({node, input});
    }
  }
  for (const auto& [number, same] : places) {
    if (same.size() > 1) try_scalars(search, same, make_tensor({}, {static_cast<float>(number)}));
  }
  for (const auto& [number, same] : bounds) {
    if (same.size() > 1) try_cuts(search, same, make_tensor(DType::i64, {1}, std::array{number}));
  }
}

}  // namespace driftline
