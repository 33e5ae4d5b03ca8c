#include "repair/facts.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "reference/replay.h"
#include "support/lists.h"

namespace driftline {
namespace {

constexpr std::size_t kMostNumbers = 12;
constexpr std::size_t kMostIntegers = 6;
constexpr std::size_t kMostGiven = 48;
constexpr double kLargestCount = 1 << 20;

bool is_whole(double number) {
  return number == std::floor(number) && std::abs(number) < kLargestCount;
}

}  // namespace

Facts::Facts(Reference& reference, const Divergence& divergence)
    : reference_(reference), found_(divergence) {
  const ReferenceGraph& graph = reference.graph();
  // A guard that did nothing on these inputs lies just outside the span.
  std::vector<int> operations = graph.values[divergence.end.value].consumers;
  operations.push_back(graph.values[divergence.end.value].producer);
  for (const int index : divergence.operations) {
    for (const ValueId input : graph.operations[index].inputs)
      operations.push_back(graph.values[input].producer);
  }
  std::erase_if(operations, [&](int index) {
    return index < 0 || contains(divergence.operations, index) ||
           !graph.operations[index].is(
               {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "add"});
  });
  append(operations, divergence.operations);
  for (const int index : std::views::reverse(operations)) {
    for (const auto& [name, argument] : graph.operations[index].arguments) {
      if (numbers.size() >= kMostNumbers) break;
      if (!graph.operations[index].is_data_movement() && argument.numbers.size() == 1)
        add_new(numbers, argument.numbers);
      if (!argument.numbers.empty() && std::ranges::all_of(argument.numbers, is_whole))
        add_new(lists, {Shape(argument.numbers.begin(), argument.numbers.end())});
      for (const ValueId value : argument.values) {
        const Value& described = graph.values[value];
        if (described.basis == Basis::fixed && element_count(described.shape) == 1)
          add_new(numbers, {Replay(reference, {}).evaluate(value).at(0)});
      }
    }
  }
}

std::vector<double> Facts::forms() const {
  std::vector<double> all = numbers;
  for (const double number : numbers) {
    if (number > 0) add_new(all, {1 / number, std::sqrt(number)});
  }
  return all;
}

Shape Facts::integers() const {
  Shape whole;
  for (const double number : numbers) {
    if (is_whole(number) && whole.size() < kMostIntegers)
      whole.push_back(static_cast<std::int64_t>(number));
  }
  return whole;
}

const std::vector<Given>& Facts::tensors() {
  if (tensors_) return *tensors_;
  const ReferenceGraph& graph = reference_.graph();
  std::vector<ValueId> values;
  for (const bool direct : {true, false}) {
    for (const int index : std::views::reverse(found_.operations)) {
      const Operation& operation = graph.operations[index];
      if (graph.is_activation(operation.outputs[0]) != direct) continue;
      for (const ValueId input : operation.inputs) {
        if (!graph.is_activation(input) && element_count(graph.values[input].shape) > 1 &&
            values.size() < kMostGiven)
          add_new(values, {input});
      }
    }
  }
  std::vector<Given> given;
  const std::vector<Tensor> made =
      values.empty() ? std::vector<Tensor>() : Replay(reference_, {}).evaluate(values);
  for (std::size_t i = 0; i < values.size(); ++i) {
    ValueId named = values[i];
    while (graph.producer(named) != nullptr && graph.producer(named)->is_data_movement() &&
           !graph.producer(named)->inputs.empty())
      named = graph.producer(named)->inputs[0];
    const Operation* maker = graph.producer(named);
    const std::string name = maker != nullptr ? "result of " + maker->name + " at " + maker->source
                                              : graph.values[named].name;
    given.push_back({values[i], name.empty() ? "constant" : name, made[i],
                     graph.values[values[i]].basis == Basis::fixed});
  }
  return tensors_.emplace(std::move(given));
}

const std::vector<Folded>& Facts::folded() {
  if (folded_) return *folded_;
  const ReferenceGraph& graph = reference_.graph();
  std::vector<Folded> all;
  for (const int index : found_.operations) {
    const Operation& norm = graph.operations[index];
    const Operation* product = norm.inputs.empty()
                                   ? nullptr
                                   : graph.producer(norm.value("input").value_or(norm.inputs[0]));
    if (norm.name.find("batch_norm") == std::string::npos || product == nullptr ||
        !product->value("weight"))
      continue;
    const ValueId input = product->outputs[0];
    const ValueId weight_value = product->value("weight").value_or(-1);
    const Shape& shape = graph.values[input].shape;
    Replay replay(reference_, {});
    const Tensor weight = replay.evaluate(weight_value);
    if (shape.size() < 2 || weight.shape[0] != shape[1]) continue;
    // The norm is a line in each channel, so two of its points give it.
    const auto at_level = [&](float level) {
      const Tensor flat = make_tensor(shape, std::vector<float>(element_count(shape), level));
      return replay.evaluate(norm.outputs[0], Change().with(input, flat));
    };
    const Tensor low = at_level(0);
    const Tensor high = at_level(1024);
    std::vector<float> weights = Floats(weight).copy();
    const auto bias_value = product->value("bias");
    std::vector<float> bias =
        bias_value ? Floats(replay.evaluate(*bias_value)).copy() : std::vector<float>(shape[1]);
    const std::int64_t stride = row_major_strides(shape)[1];
    const std::int64_t width = weight.size() / shape[1];
    for (std::int64_t channel = 0; channel < shape[1]; ++channel) {
      const double slope = (high.at(channel * stride) - low.at(channel * stride)) / 1024;
      for (float& value : std::span(weights).subspan(channel * width, width))
        value = static_cast<float>(value * slope);
      bias[channel] = static_cast<float>((bias[channel] * slope) + low.at(channel * stride));
    }
    all.push_back({graph.values[weight_value].name + " with " + norm.module + " folded in",
                   make_tensor(weight.shape, std::move(weights)),
                   make_tensor({shape[1]}, std::move(bias)), index});
  }
  return folded_.emplace(std::move(all));
}

}  // namespace driftline
