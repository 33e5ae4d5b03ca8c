#include "engine/execution.h"

#include <fmt/format.h>

#include <algorithm>

#include "graph/operators.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr int kLongestFusion = 5;

bool is_named_after(const std::string& kernel, const std::string& name) {
  if (name.empty() || !kernel.starts_with(name)) return false;
  const std::string_view rest = std::string_view(kernel).substr(name.size());
  return rest.empty() || rest[0] == '/' ||
         (rest.size() > 1 && rest[0] == '_' &&
          std::isdigit(static_cast<unsigned char>(rest[1])) == 0);
}

}  // namespace

std::string MissingKernel::describe() const {
  return fmt::format("{}{} at opset {}{}", domain.empty() ? "" : domain + ".", op, opset,
                     types.empty() ? "" : ", for " + listed(types));
}

const Kernel* kernel_for(const std::vector<Kernel>& kernels, const onnx::Flow& flow, int node) {
  for (int step = 0; step < kLongestFusion; ++step) {
    const onnx::Node& own = flow.node(node);
    const auto found = std::ranges::find_if(kernels, [&](const Kernel& kernel) {
      return (kernel.product || (step == 0 && kernel.op.starts_with("Gather"))) &&
             (is_named_after(kernel.node, own.name) || is_named_after(kernel.node, own.outputs[0]));
    });
    if (found != kernels.end()) return &*found;
    const std::vector<int>& next = flow.value(own.outputs[0]).consumers;
    if (next.size() != 1 || onnx::matmul_count(flow.node(next[0])) > 0) break;
    node = next[0];
  }
  return nullptr;
}

bool took_nodes(const Placement& placement) {
  return contains(placement.taken, false, &PlacedNodes::on_shapes);
}

}  // namespace driftline
