// Finds the input lengths at which something fails.
#pragma once
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graph/model.h"

namespace driftline {

struct FailingLengths {
  std::vector<std::int64_t> lengths;  // of those tried, in order
  std::string rule;                   // "at lengths that are not a multiple of 8"
};

// The length is the size of the first open axis after the batch. Every input with an open axis of
// that size is cut or repeated along it. `fails` gives no answer for calls that cannot run at all.
// The result is empty if the model has no such axis, or no length passes.
FailingLengths find_failing_lengths(
    const onnx::Model& model, const std::vector<TensorMap>& calls,
    const std::function<std::optional<bool>(const std::vector<TensorMap>&)>& fails);

}  // namespace driftline
