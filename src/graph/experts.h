// QMoE: a mixture of experts whose weights are quantized.
#pragma once
#include <array>
#include <cstddef>

#include "graph/model.h"
#include "graph/rewriter.h"

namespace driftline::onnx {

// The inputs that hold its matrices. Each is followed by its scales and its bias.
inline constexpr std::array<std::size_t, 3> kExpertMatrices{2, 5, 8};

// Whether its codes are integers of one width, and not FP4 or FP8.
bool has_integer_experts(const Node& node);

// Adds a MoE node that reads the weights dequantized. False, with nothing added, unless they are
// symmetric integers of 4 or 8 bits.
bool expand_experts(const Node& node, const Model& model, Rewriter& out);

}  // namespace driftline::onnx
