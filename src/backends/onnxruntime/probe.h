// Probes the run that the user really gets, and holds it against the graph as written.
//
// Exposing a tensor blocks fusion, so we expose the tensors of the engine's own optimised graph,
// and confirm that its outputs keep every bit. Where a value of that graph has a counterpart in the
// source graph, the source's nodes run on the real inputs in fp32, and the two are compared. So
// what the optimiser or a low-precision kernel gets wrong shows at the place where it does.
#pragma once
#include <vector>

#include "backends/onnxruntime/arithmetic.h"
#include "backends/onnxruntime/precision.h"

namespace driftline {

struct Probe {
  PrecisionAudit precision;
  std::vector<KernelFault> findings;  // `overflow`, or `optimizer` until bisection says more
  Evidence rest;                      // its blind spots, and notes
  bool same_bits = true;              // as the untouched run
};

// Whether the real outputs are, in every row and column, within fp32 rounding of those of the
// graph as written. A span whose ends agree needs no match inside, so then no probe is needed.
bool ends_agree(const TensorMap& written, const TensorMap& real);

// With an emulated run there is nothing real to probe, and only the precision is audited.
Probe probe_real_run(Ort& engine, const WideGraph& wide, const RealRun& real,
                     const TensorMap& feeds);

struct ProviderSide {
  Ort& engine;
  const onnx::Model& graph;  // with the names of the wide graph
  const Arithmetic& arithmetic;
  const PaddingOf& padded;
};

// The same probe, with the source graph on a provider as the real run: so every value has a
// counterpart. Sets `outputs` to that run's. Throws SpanFailure if the provider cannot run a part.
Probe probe_kernels(Ort& cpu, const WideGraph& wide, const TensorMap& feeds,
                    const ProviderSide& provider, TensorMap& outputs);

}  // namespace driftline
