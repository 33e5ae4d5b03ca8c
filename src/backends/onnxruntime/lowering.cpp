#include "backends/onnxruntime/lowering.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "engine/stepper.h"
#include "graph/inline.h"
#include "graph/lower.h"
#include "graph/operators.h"

namespace driftline {
namespace {

// Whether the node still rounds activations, or reads quantized weights that were not decoded.
bool is_opaque(const onnx::Flow& flow, const onnx::Node& node,
               const std::vector<onnx::StoredWeight>& weights) {
  const auto unknown = [&](const std::string& name) {
    const onnx::Constant* codes = flow.constant(name);
    return std::ranges::none_of(weights, [&](const onnx::StoredWeight& stored) {
      return stored.quantization && codes != nullptr && flow.has(stored.name) &&
             flow.constant(stored.name) == codes;
    });
  };
  if (onnx::is_one_of(node, {"DequantizeLinear", "GatherBlockQuantized"}))
    return unknown(onnx::codes_behind(flow, node));
  if (onnx::is_one_of(node, {"MatMulNBits", "MatMulBnb4"})) return unknown(node.input(1));
  return onnx::quantizes_activations(node) || onnx::is_one_of(node, {"MatMulFpQ4", "QMoE"});
}

}  // namespace

OpenedGraph open_up(const onnx::Model& source, Ort& engine, const TensorMap& feeds) {
  OpenedGraph opened{source};
  opened.not_taken = onnx::inline_control_flow(
      opened.model, [&](const onnx::Model& before, const std::string& name) {
        return evaluate_value(engine.span_runner(), widen(before).model, widen(feeds), name);
      });
  opened.unexpanded = opened.model;
  onnx::expand_integer_operators(opened.model);
  return opened;
}

WideGraph widen(onnx::Model opened) {
  WideGraph wide{std::move(opened)};
  wide.narrow = onnx::widen_floats(wide.model);
  for (const auto& [name, type] : wide.narrow)
    wide.step = std::max(wide.step, rounding_step(onnx::dtype_of(type).value()));
  onnx::use_float_kernels(wide.model);
  return wide;
}

TensorMap widen(TensorMap feeds) {
  for (auto& [name, tensor] : feeds) {
    if (onnx::is_narrow_float(onnx::element_type_of(tensor.dtype)))
      tensor = converted(tensor, DType::f32);
  }
  return feeds;
}

void take_out_rounding(ObservedGraph& graph) {
  onnx::bypass_quantizers(graph.structure);
  const onnx::Flow flow(graph.structure);
  for (const int index : flow.live()) {
    const onnx::Node& node = flow.node(index);
    if (!is_opaque(flow, node, graph.weights)) continue;
    graph.doubts.push_back({.site = {.node = node.label()},
                            .cause = Cause::not_judged,
                            .summary = node.label() + " (" + node.op + ")"});
    for (const std::string& input : node.reads()) graph.uncertainties[input] = kUnknownQuantizer;
  }
}

TensorMap emulate(onnx::Model opened, Ort& engine, const TensorMap& feeds) {
  const std::vector<onnx::Port> declared = opened.graph.outputs;
  onnx::widen_floats(opened, true);
  TensorMap outputs = engine.run_once(std::move(opened), widen(feeds), Ort::Weights::fed);
  // Only a node's first result has been rounded, and a cache must come back as it was given out.
  for (const onnx::Port& port : declared) {
    if (onnx::is_narrow_float(port.type))
      outputs[port.name] = converted(outputs.at(port.name), onnx::dtype_of(port.type).value());
  }
  return outputs;
}

}  // namespace driftline
