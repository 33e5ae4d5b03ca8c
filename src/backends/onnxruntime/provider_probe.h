// Holds a provider's run against the CPU's run of the same graph.
//
// The replay has judged the graph on the CPU, so what differs here is not the port's fault. A
// provider may compile the graph, and then its optimised form cannot be saved. So the source graph
// runs there with every value exposed, and the CPU repeats each node on the provider's own inputs.
// If all agree, that run also shows how far rounding moves the outputs. An untouched run that is
// much further off has a wrong fusion, which is found by cutting the graph with nothing exposed.
#pragma once
#include "backends/onnxruntime/observed.h"
#include "backends/onnxruntime/probe.h"

namespace driftline {

// `exact` are the outputs of the graph's structure, with no rounding of activations.
Probe probe_provider(const OnnxRun& run, const WideGraph& wide, const TensorMap& exact,
                     const PaddingOf& padded, OnnxTools& tools);

}  // namespace driftline
