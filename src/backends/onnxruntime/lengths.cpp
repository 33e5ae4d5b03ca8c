#include "backends/onnxruntime/lengths.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>

namespace driftline {
namespace {

constexpr std::int64_t kEveryLengthUpTo = 17;

std::vector<std::size_t> open_axes(const onnx::Port& input, const Tensor& tensor) {
  std::vector<std::size_t> axes;
  for (std::size_t axis = 1; input.shape && axis < input.shape->size(); ++axis) {
    if ((*input.shape)[axis].size < 0 && tensor.shape.at(axis) > 0) axes.push_back(axis);
  }
  return axes;
}

Tensor with_length(const Tensor& tensor, std::size_t axis, std::int64_t length) {
  const Tensor from = contiguous(tensor);
  Shape shape = from.shape;
  const std::int64_t held = std::exchange(shape[axis], length);
  const NewTensor result = allocate_tensor(from.dtype, shape);
  const std::int64_t bytes = row_major_strides(shape)[axis] * dtype_bytes(from.dtype);
  for (std::int64_t row = 0; row * bytes < result.tensor.bytes(); ++row) {
    const std::int64_t source = (row / length * held) + (row % length % held);
    std::copy_n(from.data + (source * bytes), bytes, result.data + (row * bytes));
  }
  return result.tensor;
}

std::vector<TensorMap> with_length(const onnx::Model& model, std::vector<TensorMap> calls,
                                   std::int64_t given, std::int64_t length) {
  for (TensorMap& feeds : calls) {
    for (const onnx::Port& input : model.graph.inputs) {
      Tensor& tensor = feeds.at(input.name);
      for (const std::size_t axis : open_axes(input, tensor)) {
        if (tensor.shape[axis] == given) tensor = with_length(tensor, axis, length);
      }
    }
  }
  return calls;
}

std::string rule_of(const std::map<std::int64_t, bool>& tried,
                    const std::vector<std::int64_t>& failing) {
  const auto holds = [&](const auto& fails) {
    return std::ranges::all_of(
        tried, [&](const auto& trial) { return trial.second == fails(trial.first); });
  };
  if (holds([&](std::int64_t length) { return length >= failing[0]; }))
    return fmt::format("at lengths from {} on", failing[0]);
  for (const std::int64_t block : {2, 4, 8, 16}) {
    if (holds([&](std::int64_t length) { return length % block != 0; }))
      return fmt::format("at lengths that are not a multiple of {}", block);
  }
  return fmt::format("at lengths {}, of the {} tried", fmt::join(failing, ", "), tried.size());
}

}  // namespace

FailingLengths find_failing_lengths(
    const onnx::Model& model, const std::vector<TensorMap>& calls,
    const std::function<std::optional<bool>(const std::vector<TensorMap>&)>& fails) {
  std::int64_t given = 0;
  for (const onnx::Port& input : model.graph.inputs) {
    const Tensor& tensor = calls.back().at(input.name);
    if (const auto axes = open_axes(input, tensor); given == 0 && !axes.empty())
      given = tensor.shape[axes[0]];
  }
  if (given == 0) return {};
  std::map<std::int64_t, bool> tried{{given, true}};
  const auto attempt = [&](std::int64_t length) {
    const auto failed = fails(with_length(model, calls, given, length));
    if (failed) tried[length] = *failed;
    return failed.value_or(false);
  };
  for (std::int64_t length = 1; length <= kEveryLengthUpTo; ++length) {
    if (length != given) attempt(length);
  }
  const auto is_failure = [](const auto& trial) { return trial.second; };
  if (std::ranges::all_of(tried, is_failure)) return {};
  if (std::ranges::find_if(tried, is_failure)->first == given) {
    for (std::int64_t passing = kEveryLengthUpTo, failing = given; failing - passing > 1;) {
      const std::int64_t middle = std::midpoint(passing, failing);
      (attempt(middle) ? failing : passing) = middle;
    }
  }
  FailingLengths found;
  for (const auto& [length, failed] : tried) {
    if (failed) found.lengths.push_back(length);
  }
  found.rule = rule_of(tried, found.lengths);
  return found;
}

}  // namespace driftline
