// The weights of LSTM, GRU and RNN nodes, as PyTorch holds them.
#pragma once
#include <vector>

#include "graph/stored_weights.h"

namespace driftline::onnx {

// stored_weights(), but ONNX stacks a recurrent layer's directions, joins its two biases and has
// its gates in another order. Each such constant is given as several weights of the same name, one
// for each of PyTorch's parameters.
std::vector<StoredWeight> weights_as_parameters(const Flow& flow);

}  // namespace driftline::onnx
