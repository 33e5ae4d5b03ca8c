// padding: a convolution or pool treats the border another way.
#include <fmt/format.h>

#include <algorithm>

#include <array>
#include "diagnose/inquiry.h"

namespace driftline {
namespace {

enum class Fill : std::uint8_t { zeros, edge, reflect, wrap };
constexpr auto kFillNames =
    std::to_array({"zeros", "the edge value", "a reflection", "the opposite edge"});

// The index that padding reads, or -1 for a constant.
std::int64_t source_index(std::int64_t index, std::int64_t length, Fill fill) {
  if (index >= 0 && index < length) return index;
  if (fill == Fill::edge) return std::clamp<std::int64_t>(index, 0, length - 1);
  if (fill == Fill::reflect)
    return std::clamp<std::int64_t>(index < 0 ? -index : (2 * (length - 1)) - index, 0, length - 1);
  return fill == Fill::wrap ? ((index % length) + length) % length : -1;
}

// Pads each trailing axis by `amounts`, with `shift` more before and as much less after.
Tensor padded(Tensor tensor, const Shape& amounts, std::int64_t shift, Fill fill, float constant) {
  for (std::size_t i = 0; i < amounts.size(); ++i) {
    const std::size_t axis = tensor.shape.size() - amounts.size() + i;
    const Floats from(tensor);
    const std::int64_t length = tensor.shape[axis];
    const std::int64_t stride = row_major_strides(tensor.shape)[axis];
    Shape shape = tensor.shape;
    shape[axis] += 2 * amounts[i];
    std::vector<float> result(element_count(shape));
    for (std::int64_t at = 0; at < std::ssize(result); ++at) {
      const std::int64_t index = source_index(
          (at / stride % shape[axis]) - amounts[i] - (amounts[i] > 0 ? shift : 0), length, fill);
      result[at] =
          index < 0
              ? constant
              : from[(((at / stride / shape[axis] * length) + index) * stride) + (at % stride)];
    }
    tensor = make_tensor(shape, std::move(result));
  }
  return tensor;
}

bool try_window(Inquiry& inquiry, const Propose& propose, int index) {
  const Operation& operation = inquiry.operation(index);
  const auto argument = operation.arguments.find("padding");
  const Shape& input_shape = inquiry.graph.values[operation.inputs[0]].shape;
  if (argument == operation.arguments.end() || argument->second.numbers.empty() ||
      input_shape.size() < 3)
    return false;
  Shape amounts(argument->second.numbers.begin(), argument->second.numbers.end());
  amounts.resize(input_shape.size() - 2, amounts[0]);
  const std::int64_t most = std::ranges::max(amounts);
  const Tensor input = inquiry.value(operation.inputs[0]);
  const auto attempt = [&](std::int64_t shift, Fill fill, float constant,
                           const std::string& summary) {
    const Change change{{{operation.inputs[0], padded(input, amounts, shift, fill, constant)}},
                        {{index, "padding", Shape(amounts.size(), 0)}}};
    return propose(
        {.change = change,
         .summary = summary,
         .explanation = fmt::format("the reference pads by {} on each side", describe(amounts)),
         .repair = "that padding",
         .operation = index,
         .ops = {"Pad", "Conv", "MaxPool", "AveragePool"}});
  };
  const float neutral = operation.name.starts_with("max") ? -3e38F : 0;
  for (const std::int64_t shift : std::set<std::int64_t>{-most, -1, 1, most}) {
    if (most > 0 &&
        attempt(shift, Fill::zeros, neutral,
                fmt::format("padding is {} before and {} after", most + shift, most - shift)))
      return true;
  }
  for (const Fill fill : {Fill::zeros, Fill::edge, Fill::reflect, Fill::wrap}) {
    if (most > 0 &&
        attempt(0, fill, 0,
                fmt::format("the border is padded with {}", kFillNames[static_cast<int>(fill)])))
      return true;
  }
  const bool counted = operation.number("count_include_pad").value_or(1) != 0;
  return operation.name.starts_with("avg_pool") &&
         propose({.change = {.edits = {{index, "count_include_pad", !counted}}},
                  .summary = counted ? "the average leaves out the padding"
                                     : "the average counts the padding",
                  .explanation = "count_include_pad differs",
                  .repair = "that average",
                  .operation = index,
                  .ops = {"AveragePool"}});
}

bool try_explicit(Inquiry& inquiry, const Propose& propose, int index) {
  const std::vector<double>& numbers = inquiry.operation(index).arguments.at("pad").numbers;
  Shape mirrored(numbers.begin(), numbers.end());
  for (std::size_t i = 0; i + 1 < mirrored.size(); i += 2) std::swap(mirrored[i], mirrored[i + 1]);
  const auto attempt = [&](const Edit& edit, const std::string& summary) {
    return propose({.change = {.edits = {edit}},
                    .summary = summary,
                    .explanation = "that gives the candidate's border",
                    .repair = "that padding",
                    .operation = index,
                    .ops = {"Pad", "Conv"}});
  };
  return attempt({index, "pad", mirrored}, "padding is on the wrong side") ||
         std::ranges::any_of(std::to_array({"constant", "replicate", "reflect", "circular"}),
                             [&](const std::string& mode) {
                               return attempt({index, "mode", mode}, "the padding mode is " + mode);
                             });
}

}  // namespace

void suspect_padding(Inquiry& inquiry, const Propose& propose) {
  for (const int index : inquiry.operations()) {
    if (inquiry.operation(index).is({"pad"}) ? try_explicit(inquiry, propose, index)
                                             : try_window(inquiry, propose, index))
      return;
  }
}

}  // namespace driftline
