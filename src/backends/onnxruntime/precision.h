// Judges a graph's choice of precision by what its data needs: the range and step of each
// activation quantizer, and what its narrow floats can hold.
#pragma once
#include <span>
#include <string>
#include <vector>

#include "backends/onnxruntime/lowering.h"

namespace driftline {

class PrecisionAudit {
 public:
  explicit PrecisionAudit(const WideGraph& graph) : graph_(&graph) {}

  // Call it for each span, in order, while `stepper` still holds the span's tensors. `results` are
  // the nodes' own, in fp32.
  void observe(const Stepper& stepper, std::span<const int> nodes, const TensorMap& results);

  // The largest magnitude of an fp16 value that passes fp16's range; 0 for any other value.
  [[nodiscard]] double excess(const std::string& tensor) const;

  // Whether the tensor comes from angles that the graph rounds to a narrow type.
  [[nodiscard]] bool has_narrow_angles(const onnx::Flow& flow, const onnx::Node& node) const {
    return angle_type(flow, node).has_value();
  }

  std::vector<KernelFault> findings;
  std::vector<TensorCost> costs;
  std::vector<std::pair<std::string, double>> too_large;  // in execution order

 private:
  [[nodiscard]] std::optional<DType> angle_type(const onnx::Flow& flow,
                                                const onnx::Node& node) const;
  void audit_quantizer(const Stepper& stepper, const onnx::Node& node);
  void audit_angles(const Stepper& stepper, const onnx::Node& node);

  const WideGraph* graph_;
};

// Whether a softmax reads the value, through additions and moves alone.
bool feeds_softmax(const onnx::Flow& flow, const std::string& name);

}  // namespace driftline
