// Measures a reference that was cut to a few layers, so that a graph can be cut to match.
#pragma once
#include "graph/few_layers.h"
#include "reference/graph.h"

namespace driftline {

// `stack` is the module that lists the layers. A graph for the `steps` alone has none of the
// products that make an encoder's keys and values, so those are then left out.
onnx::LayerCut measure_layers(const ReferenceGraph& graph, const std::string& stack, bool steps);

}  // namespace driftline
