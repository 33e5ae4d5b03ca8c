// One pass of an ONNX graph, as the judge sees it. The real run is audited too: beside the replay
// for a low-precision graph, and for fp32 only if its outputs differ from the structure's.
#pragma once
#include <optional>

#include "backends/onnxruntime/arithmetic.h"
#include "backends/onnxruntime/lowering.h"

namespace driftline {

// A graph, and its last run.
struct OnnxRun {
  std::filesystem::path file;
  onnx::Model source;
  std::optional<onnx::Model> lowered;  // the source without what only a GPU runs, if it has any
  TensorMap feeds;
  RealRun real;
  OpenedGraph opened;
  std::vector<TensorMap> calls;  // of its session so far: the first, and as many of the last as fit

  // Set once a pass has been observed, for those that follow.
  bool observed = false;
  std::optional<onnx::Model> exact;  // its structure, if it rounds
  TensorMap exact_outputs;

  [[nodiscard]] const onnx::Model& for_cpu() const { return lowered ? *lowered : source; }

  // Runs it on `feeds`, in the session that `engine` has open.
  [[nodiscard]] TensorMap run_in(Ort& engine) const;
};

struct OnnxTools {
  Arena& arena;
  Ort& prober;    // runs the optimised graph, and bisects
  Ort& replayer;  // runs the exact graph for the replay
  std::filesystem::path scratch;
  std::filesystem::path reproducer;  // cleared once one has been written
  Ort* device = nullptr;             // on the provider, unless that is the CPU
  Arithmetic arithmetic;             // of that provider

  // An engine like the one that the user gets.
  [[nodiscard]] Ort& real() const { return device != nullptr ? *device : prober; }
};

// Borrows both.
std::unique_ptr<ObservedGraph> observe_graph(OnnxRun& run, OnnxTools& tools);

bool same_bits(const TensorMap& a, const TensorMap& b);

// A fault, if fresh sessions agree with each other and not with the run's own outputs.
std::optional<Finding> compare_with_fresh_session(const OnnxRun& run, Ort& engine);

}  // namespace driftline
