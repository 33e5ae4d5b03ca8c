// The user's ONNX file, and the graphs that stand for it in a check.
#pragma once
#include <map>
#include <string>
#include <vector>

#include "backends/onnxruntime/ort.h"

namespace driftline {

// The file as the engine runs it for the user.
struct RealRun {
  TensorMap outputs;
  std::vector<std::string> passes;    // of the optimiser, that changed the graph
  std::filesystem::path optimized;    // the graph that really ran, once it has been saved
  std::optional<onnx::Model> joined;  // in its place, if the run was in pieces
  bool emulated = false;              // the engine has no kernels for it
};

// The graph with its branches, loops and fused integer operators opened up.
struct OpenedGraph {
  onnx::Model model;
  std::vector<std::string> not_taken;
  onnx::Model unexpanded;  // with those operators still whole
};
OpenedGraph open_up(const onnx::Model& source, Ort& engine, const TensorMap& feeds);

// The graph computing in fp32, with its quantizers still rounding.
struct WideGraph {
  onnx::Model model;
  std::map<std::string, int> narrow;  // the element type of each value that was f16 or bf16
  double step = 0;                    // the rounding step of the narrowest of them
};
WideGraph widen(onnx::Model opened);

// Narrow feeds as fp32.
TensorMap widen(TensorMap feeds);

// Lets activations pass the structure's quantizers unrounded, and doubts any that must stay.
void take_out_rounding(ObservedGraph& graph);

// Runs a graph that the engine has no kernels for: in fp32, rounding after each node.
TensorMap emulate(onnx::Model opened, Ort& engine, const TensorMap& feeds);

}  // namespace driftline
