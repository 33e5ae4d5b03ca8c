// Cuts a graph to its first few layers and what follows the last, with no help from names.
//
// A layer ends at a residual sum: one of a deep branch and a shallower stream. The sum that has
// as many weights behind it as the reference's kept layers is the cut, and the graph's last sum
// is given its operands. Whatever then reaches no output is left out, weights and all.
#pragma once
#include "graph/model.h"

namespace driftline::onnx {

struct LayerCut {
  std::int64_t kept = 0;        // elements of weights in matmuls, up to the end of the last layer
  std::int64_t last_layer = 0;  // those of that layer alone
  bool ends_in_sum = true;      // false if a norm follows the sum inside each layer
};

// The caches of the layers that go stay inputs, and stop being outputs. Throws Error if no sum
// has that many weights behind it.
Model first_layers(Model model, const LayerCut& cut);

}  // namespace driftline::onnx
