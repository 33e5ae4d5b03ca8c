#include "reference/graph.h"

#include <algorithm>

namespace driftline {
namespace {

void describe_outputs(const Operation& operation, std::vector<Value>& values) {
  Basis basis = Basis::fixed;
  int level = 0;
  bool from_weights = false;
  for (const ValueId input : operation.inputs) {
    basis = std::max(basis, values[input].basis);
    level = std::max(level, values[input].level);
    from_weights |= values[input].from_weights;
  }
  // Token ids become a signal where they meet a weight.
  if (basis == Basis::side && from_weights) basis = Basis::activation;
  if (basis == Basis::activation && operation.is_matmul()) ++level;
  for (const ValueId output : operation.outputs) {
    values[output].basis = basis;
    values[output].level = level;
    values[output].from_weights = from_weights && basis == Basis::fixed;
  }
}

}  // namespace

bool Operation::is(std::initializer_list<std::string_view> names) const {
  return std::ranges::find(names, name) != names.end();
}

bool Operation::is_data_movement() const {
  return is({"view",
             "view_as",
             "unsafe_view",
             "reshape",
             "reshape_as",
             "flatten",
             "unflatten",
             "transpose",
             "t",
             "numpy_T",
             "mT",
             "permute",
             "movedim",
             "swapaxes",
             "squeeze",
             "unsqueeze",
             "expand",
             "expand_as",
             "broadcast_to",
             "repeat",
             "tile",
             "repeat_interleave",
             "slice",
             "select",
             "narrow",
             "split",
             "split_with_sizes",
             "chunk",
             "unbind",
             "cat",
             "concat",
             "stack",
             "roll",
             "flip",
             "unfold",
             "as_strided",
             "contiguous",
             "clone",
             "copy",
             "overlay",
             "alias",
             "detach",
             "to",
             "to_copy",
             "type_as",
             "view_as_real",
             "view_as_complex",
             "pad",
             "pixel_shuffle",
             "pixel_unshuffle"});
}

bool Operation::is_matmul() const {
  return name.starts_with("conv") ||
         is({"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot",
             "grouped_mm", "grouped_mm_fallback", "lstm", "gru", "rnn_tanh", "rnn_relu"});
}

std::optional<ValueId> Operation::value(std::string_view argument) const {
  const auto found = arguments.find(argument);
  if (found == arguments.end() || found->second.values.size() != 1) return std::nullopt;
  return found->second.values[0];
}

std::optional<double> Operation::number(std::string_view argument) const {
  const auto found = arguments.find(argument);
  if (found == arguments.end() || found->second.numbers.size() != 1) return std::nullopt;
  return found->second.numbers[0];
}

void ReferenceGraph::analyse(const std::vector<ValueId>& compared) {
  std::vector<bool> needed(values.size());
  for (const ValueId value : compared) needed[value] = true;
  for (Value& value : values) {
    value.from_weights = value.kind == Value::Kind::weight;
    if (value.kind != Value::Kind::input) continue;
    const bool signal = is_float(value.dtype) && value.name.find("mask") == std::string::npos;
    value.basis = signal ? Basis::activation : Basis::side;
  }
  for (int index = static_cast<int>(operations.size()) - 1; index >= 0; --index) {
    const Operation& operation = operations[index];
    for (const ValueId output : operation.outputs) values[output].producer = index;
    if (std::ranges::none_of(operation.outputs, [&](ValueId value) { return needed[value]; }))
      continue;
    live.push_back(index);
    const bool carries =
        operation.is_data_movement() ||
        operation.is({"add", "sub", "where", "masked_fill", "max", "maximum", "clamp"});
    const bool masked = operation.is({"softmax", "safe_softmax"}) ||
                        (carries && values[operation.outputs[0]].feeds_softmax);
    for (const ValueId input : operation.inputs) {
      needed[input] = true;
      values[input].feeds_softmax |= masked;
    }
  }
  std::ranges::reverse(live);
  for (const int index : live) {
    for (const ValueId input : operations[index].inputs) values[input].consumers.push_back(index);
    describe_outputs(operations[index], values);
  }
}

const Operation* ReferenceGraph::producer(ValueId value) const {
  return values[value].producer < 0 ? nullptr : &operations[values[value].producer];
}

std::optional<ValueId> ReferenceGraph::weight_of(const Operation& operation) const {
  for (const ValueId input : operation.inputs) {
    if (operation.is_matmul() && values[input].from_weights && values[input].shape.size() >= 2)
      return input;
  }
  return std::nullopt;
}

}  // namespace driftline
