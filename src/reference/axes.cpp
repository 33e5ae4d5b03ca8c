#include "reference/axes.h"

#include <algorithm>
#include <numeric>

#include "reference/graph.h"
#include "support/lists.h"

namespace driftline {
namespace {

// Takes a role from one operand of an operation to one of its results.
class Carrier {
 public:
  Carrier(const Operation& operation, ValueId operand, const Shape& from, const Shape& to)
      : operation_(operation), operand_(operand), from_(from), to_(to) {}

  [[nodiscard]] AxisRole carry(AxisRole role) const {
    if (!role) return {};
    if (operation_.is({"view", "view_as", "unsafe_view", "reshape", "reshape_as", "flatten",
                       "unflatten", "squeeze", "unsqueeze", "view_as_real", "view_as_complex"}))
      return reshape(role);
    const int axis = destination(role.axis);
    if (axis < 0 || axis >= std::ssize(to_)) return {};
    if (to_[axis] != from_[role.axis]) return resize(role, to_[axis]);
    role.axis = axis;
    return role;
  }

  // Whether the operand's last axis becomes the result's, as the keys do in queries @ keys.
  [[nodiscard]] bool is_right_factor() const {
    return operand_ == operation_.value("mat2") || operand_ == operation_.value("batch2") ||
           (operation_.is({"matmul"}) && operand_ == operation_.value("other"));
  }

 private:
  [[nodiscard]] int rank() const { return static_cast<int>(from_.size()); }

  // The axes that an argument lists, of a tensor with `count` axes; axis 0 if it was left out.
  [[nodiscard]] std::vector<int> axes_in(std::string_view argument, int count) const {
    const auto found = operation_.arguments.find(argument);
    if (found == operation_.arguments.end()) return {0};
    std::vector<int> axes;
    for (const double axis : found->second.numbers)
      axes.push_back(static_cast<int>(axis < 0 ? axis + count : axis));
    return axes;
  }

  // A reshape keeps the distance between neighbours, counted in elements.
  [[nodiscard]] AxisRole reshape(AxisRole role) const {
    const std::int64_t stride = role.inner * row_major_strides(from_)[role.axis];
    const Shape strides = row_major_strides(to_);
    for (int axis = 0; axis < std::ssize(to_); ++axis) {
      if (stride % strides[axis] != 0 || strides[axis] * to_[axis] % (stride * role.length) != 0)
        continue;
      role.axis = axis;
      role.inner = stride / strides[axis];
      return role;
    }
    return {};
  }

  // Some of the tokens, or a cache with more of them.
  [[nodiscard]] AxisRole resize(AxisRole role, std::int64_t length) const {
    const bool cut =
        operation_.is({"slice", "narrow"}) && operation_.number("step").value_or(1) == 1;
    const bool grown = operation_.is({"cat"}) && operand_ == operation_.inputs[0];
    if ((!cut && !grown) || role.length != from_[role.axis]) return {};
    const auto start = static_cast<std::int64_t>(operation_.number("start").value_or(0));
    role.first += start < 0 ? std::max(start + role.length, 0L) : start;
    role.length = length;
    return role;
  }

  [[nodiscard]] int through_einsum(int axis) const {
    std::string equation = operation_.arguments.at("equation").text;
    std::erase(equation, ' ');
    const std::size_t arrow = equation.find("->");
    if (arrow == std::string::npos || contains(equation, '.')) return -1;
    std::size_t start = 0;
    for (const ValueId operand : operation_.arguments.at("tensors").values) {
      if (operand == operand_) break;
      start = equation.find(',', start) + 1;
    }
    const std::size_t at = equation.find(equation[start + axis], arrow);
    return at == std::string::npos ? -1 : static_cast<int>(at - arrow - 2);
  }

  // The result's axis that the operand's becomes; -1 if it is summed over, reordered or unknown.
  [[nodiscard]] int destination(int axis) const {
    const auto swapped = [&](int a, int b) { return axis == a ? b : (axis == b ? a : axis); };
    const int added = static_cast<int>(to_.size()) - rank();
    if (operation_.is({"transpose"}))
      return swapped(axes_in("dim0", rank())[0], axes_in("dim1", rank())[0]);
    if (operation_.is({"t", "mT"})) return swapped(rank() - 2, rank() - 1);
    if (operation_.is({"permute"})) {
      const std::vector<int> order = axes_in("dims", rank());
      return static_cast<int>(std::ranges::find(order, axis) - order.begin());
    }
    if (operation_.is({"einsum"})) return through_einsum(axis);
    if (operation_.is({"embedding", "one_hot"})) return axis;
    if (operation_.is({"stack"})) return axis + (axis >= axes_in("dim", rank() + 1)[0] ? 1 : 0);
    if (operation_.is({"index", "unfold", "as_strided", "tensordot", "movedim", "swapaxes",
                       "numpy_T", "rot90", "diagonal", "diag_embed", "outer"}))
      return -1;
    if (operation_.is({"flip", "roll", "gather", "index_select", "sort", "topk", "scatter"})) {
      const char* argument = operation_.arguments.contains("dims") ? "dims" : "dim";
      return added != 0 || contains(axes_in(argument, rank()), axis) ? -1 : axis;
    }
    if (operation_.is_matmul() && !operation_.name.starts_with("conv")) {
      const int summed = rank() - (is_right_factor() ? 2 : 1);
      return axis == summed || added < 0 ? -1 : axis + added;
    }
    if (added >= 0) return axis + added;  // broadcasting lines up the last axes
    const std::vector<int> gone = axes_in("dim", rank());
    if (std::ssize(gone) != -added || contains(gone, axis)) return -1;
    return axis - static_cast<int>(std::ranges::count_if(gone, [&](int a) { return a < axis; }));
  }

  const Operation& operation_;
  ValueId operand_;
  const Shape& from_;
  const Shape& to_;
};

// Inputs are [rows, tokens, ...], and a mask describes those that share its prefix, such as
// "decoder_". A cache has its tokens where its new state does.
Axes input_axes(const ReferenceGraph& graph, const Value& input, std::int64_t added) {
  const auto says = [&](const char* word) { return input.name.find(word) != std::string::npos; };
  if (input.shape.size() < 2 || says("mask") || says("position") || says("pixel")) return {};
  int axis = 1;
  const bool of_decoder = says("decoder");
  if (input.is_past()) {
    const std::string present = "present." + input.name.substr(std::string_view("past.").size());
    const auto output = std::ranges::find(graph.outputs, present, &ReferenceOutput::name);
    if (output == graph.outputs.end() || !output->state || !output->state->grows) return {};
    axis = output->state->axis;
  }
  for (int mask = 0; mask < std::ssize(graph.masks); ++mask) {
    const Shape& sizes = graph.masks[mask].tensor.shape;
    const std::int64_t length = input.shape[axis];
    const std::int64_t first = sizes[1] - length - (input.is_past() ? added : 0);
    const bool fits = first == 0 || (first > 0 && (input.is_past() || length == added));
    if (graph.masks[mask].name.starts_with("decoder") == of_decoder && input.shape[0] == sizes[0] &&
        fits)
      return {{0, sizes[0], 1, mask}, {axis, length, 1, mask, first}};
  }
  return {};
}

void carry_into(Axes& result, const Axes& operand, const Carrier& carrier) {
  const AxisRole tokens = carrier.carry(operand.tokens);
  if (carrier.is_right_factor()) {
    if (tokens) result.keys = tokens;
    return;
  }
  if (!result.keys) result.keys = carrier.carry(operand.keys);
  if (!result.rows) result.rows = carrier.carry(operand.rows);
  if (!result.tokens) result.tokens = tokens;
}

}  // namespace

void trace_axes(ReferenceGraph& graph, std::int64_t added) {
  for (Value& value : graph.values) {
    if (value.kind == Value::Kind::input) value.axes = input_axes(graph, value, added);
  }
  for (const Operation& operation : graph.operations) {
    for (const ValueId output : operation.outputs) {
      Value& result = graph.values[output];
      for (const ValueId input : operation.inputs) {
        const Value& operand = graph.values[input];
        if (element_count(operand.shape) > 0 && element_count(result.shape) > 0)
          carry_into(result.axes, operand.axes, {operation, input, operand.shape, result.shape});
      }
    }
  }
}

Axes resized(Axes axes, const Shape& shape, std::span<const TokenMask> masks) {
  AxisRole& tokens = axes.tokens;
  // An axis of one token cannot be told from any other of size 1.
  if (tokens.length < 2 || tokens.inner != 1 || tokens.mask >= std::ssize(masks)) return {};
  const Shape& sizes = masks[tokens.mask].tensor.shape;
  const bool shared = axes.rows.axis == tokens.axis;  // as in [rows x tokens, ...]
  tokens.length = shape.at(tokens.axis) / (shared ? sizes[0] : 1);
  tokens.first = sizes[1] - tokens.length;
  axes.rows.length = sizes[0];
  if (axes.rows) axes.rows.inner = shape.at(axes.rows.axis) / sizes[0];
  return axes;
}

std::vector<std::uint8_t> padded_entries(const Shape& shape, const Axes& axes,
                                         std::span<const TokenMask> masks) {
  const auto& [rows, tokens, keys] = axes;
  if (!tokens || element_count(shape) == 0) return {};
  const Shape& sizes = masks[tokens.mask].tensor.shape;
  const Floats mask(masks[tokens.mask].tensor);
  const bool one_row = sizes[0] == 1;
  const bool whole_batch = rows && rows.length == sizes[0] && rows.inner > 0;
  if (!contains(mask, 0.0F) || !(one_row || whole_batch) || tokens.first < 0 ||
      tokens.first + tokens.length > sizes[1])
    return {};
  const Shape strides = row_major_strides(shape);
  const std::int64_t token_stride = tokens.inner * strides[tokens.axis];
  const std::int64_t row_stride = one_row ? token_stride : rows.inner * strides[rows.axis];
  const std::int64_t run = std::gcd(token_stride, row_stride);
  std::vector<std::uint8_t> padded(element_count(shape));
  for (std::int64_t start = 0; start < std::ssize(padded); start += run) {
    const std::int64_t row = start / row_stride % sizes[0];
    const std::int64_t token = tokens.first + (start / token_stride % tokens.length);
    if (mask[(row * sizes[1]) + token] == 0) std::fill_n(padded.begin() + start, run, 1);
  }
  return padded;
}

}  // namespace driftline
