#include "diagnose/kernel.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "graph/operators.h"
#include "graph/write.h"
#include "judge/profile.h"
#include "support/cleanup.h"
#include "support/text.h"

namespace driftline {
namespace {

// The specification is written in NumPy, for clarity and not for speed.
constexpr std::int64_t kMostElements = 4'000'000;
constexpr std::size_t kMostNodes = 100;

}  // namespace

bool is_plain(const onnx::Node& node) {
  return onnx::is_data_movement(node) ||
         onnx::is_one_of(
             node, {"Add", "Sub", "Mul", "Div", "MatMul", "Relu", "Neg", "Shape", "Constant"});
}

void test_against_specification(Reference& python, const Reproduction& span, const Tensor& actual,
                                const std::string& engine, Finding& fault) {
  const auto& [subgraph, inputs, expected] = span;
  const std::vector<onnx::Node>& nodes = subgraph.graph.nodes;
  const bool standard =
      std::ranges::all_of(nodes, [](const onnx::Node& node) { return node.domain.empty(); });
  if (!standard || expected.size() > kMostElements || nodes.size() > kMostNodes ||
      (fault.proven && fault.cause != Cause::zeros && std::ranges::all_of(nodes, is_plain)))
    return;
  const TemporaryPath scratch = TemporaryPath::scratch_folder();
  onnx::Model closed = subgraph;
  closed.graph.inputs.clear();
  for (const auto& [name, tensor] : inputs)
    closed.graph.constants[name] = onnx::Constant::from(tensor);
  onnx::write_model(closed, scratch.path() / "span.onnx");
  try {
    python.call({{"call", "specification"},
                 {"model", scratch.path() / "span.onnx"},
                 {"result", scratch.path() / "result"}});
  } catch (const Error&) {
    return;
  }
  const MappedFile file(scratch.path() / "result");
  if (std::ssize(file.bytes()) != expected.size() * 4) return;
  const Tensor specified{DType::f32, expected.shape, {}, file.bytes().data()};
  const double error = profile_error(expected, specified, {.masked = true}).error();
  if (!(error < std::min(1e-3, 0.01 * profile_error(expected, actual, {.masked = true}).error())))
    return;
  const auto suspect = std::ranges::find_if_not(nodes, is_plain);
  const onnx::Node& node = suspect != nodes.end() ? *suspect : nodes.back();
  fault.site.node = node.label();
  fault.cause = Cause::kernel;
  fault.proven = true;
  fault.parameters.clear();
  fault.summary = fmt::format("{} computes {} wrongly", engine, node.op);
  fault.explanation =
      "the graph is right, and the engine disagrees with the ONNX specification on its own inputs";
  fault.proof = "with the specification's implementation, the same nodes match the reference to " +
                scientific(error);
}

}  // namespace driftline
