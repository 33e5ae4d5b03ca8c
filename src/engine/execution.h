// Which kernels an engine ran for a model and where, and which it lacks.
#pragma once

#include "driftline/report.h"
#include "graph/flow.h"

namespace driftline {

struct Kernel {
  std::string node;
  std::string op;
  std::string arithmetic;  // "fp32", "fp16", "int8", ...; empty if it has no numeric input
  bool product = false;
  double seconds = 0;
  std::string provider;
  bool fell_back = false;  // that is not the one that was asked for
};

struct Execution {
  std::vector<Kernel> kernels;
  std::vector<Placement> placements;  // none on the CPU
};

struct MissingKernel {
  std::string op;
  std::string domain;  // empty for ONNX's own
  std::int64_t opset = 0;
  std::vector<std::string> nodes;
  std::vector<std::string> types;  // of those nodes' first inputs, where the graph declares them

  // "Equal at opset 19, for i64".
  [[nodiscard]] std::string describe() const;
};

struct KernelSupport {
  std::vector<MissingKernel> missing;  // in the order of their first nodes
  std::string unknown;                 // why the installed runtime cannot tell; empty if it can
};

// The product or look-up that ran for a node of the source graph. A fused kernel is named after
// that node or one of the next few, or after their results. Null if there is none of such a name.
const Kernel* kernel_for(const std::vector<Kernel>& kernels, const onnx::Flow& flow, int node);

// Whether the provider ran any node that works on data.
bool took_nodes(const Placement& placement);

}  // namespace driftline
