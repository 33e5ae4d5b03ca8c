#include "backends/onnxruntime/kernels.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "graph/inline.h"
#include "graph/operators.h"
#include "support/lists.h"

namespace driftline {
namespace {

std::string reason(const Error& error) {
  return error.what() + (error.note_text().empty() ? "" : ": " + error.note_text());
}

class Survey {
 public:
  explicit Survey(onnx::Model model) : model_(std::move(model)) {
    onnx::inline_functions(model_);
    nodes_ = onnx::list_nodes(model_.graph);
  }

  // Of a session that is open. The optimiser may have made nodes that the file does not have.
  void take_assignments(const std::vector<Assignment>& assignments, const std::string& provider) {
    std::set<std::string> unnamed;
    for (const Assignment& placed : assignments) {
      if (placed.provider == provider) continue;
      if (placed.node.empty() && !unnamed.insert(placed.op).second) continue;
      bool known = false;
      for (const auto& [node, works_on_shapes] : nodes_) {
        if (node->name != placed.node || node->op != placed.op) continue;
        known = true;
        if (!works_on_shapes) add(*node);
      }
      if (!known) add({.name = placed.node, .op = placed.op, .domain = placed.domain});
    }
  }

  // The engine stops at the first operator that none of its providers has, and names it.
  void take_refusal(const std::string& message) {
    for (const auto& [node, _] : nodes_) {
      const auto says = [&](const std::string& text) {
        return message.find(text) != std::string::npos;
      };
      if ((says("Could not find an implementation for " + node->op + "(") &&
           says("'" + node->name + "'")) ||
          (says(":" + node->op + "(") && says("is not a registered function/op")) ||
          says("No Op registered for " + node->op + " "))
        add(*node);
    }
  }

  std::vector<MissingKernel> missing;

 private:
  [[nodiscard]] std::int64_t opset(const std::string& domain) const {
    const auto found = model_.opsets.find(domain);
    return found != model_.opsets.end() ? found->second : 1;
  }

  [[nodiscard]] int declared_type(const std::string& value) const {
    if (const onnx::Constant* constant = model_.graph.constant(value)) return constant->type;
    const auto input = std::ranges::find(model_.graph.inputs, value, &onnx::Port::name);
    return input != model_.graph.inputs.end() ? input->type : 0;
  }

  void add(const onnx::Node& node) {
    auto entry = std::ranges::find_if(missing, [&](const MissingKernel& kernel) {
      return kernel.op == node.op && kernel.domain == node.domain;
    });
    if (entry == missing.end())
      entry = missing.insert(entry, {node.op, node.domain, opset(node.domain)});
    const std::string label = node.name.empty() && node.outputs.empty() ? node.op : node.label();
    add_new(entry->nodes, {label});
    const int type = declared_type(node.input(0));
    if (type != 0 && !contains(entry->types, onnx::element_name(type)))
      entry->types.push_back(onnx::element_name(type));
  }

  onnx::Model model_;
  std::vector<onnx::ListedNode> nodes_;
};

}  // namespace

KernelSupport find_missing_kernels(Ort& engine, const onnx::Model& model) {
  try {
    engine.require_provider();
  } catch (const Error& error) {
    return {.unknown = reason(error)};
  }
  Survey survey(model);
  std::string unknown;
  try {
    engine.open(model.files.at(0)->path(), {});
    if (const auto assignments = engine.assignments()) {
      survey.take_assignments(*assignments, engine.provider());
    } else if (!engine.settings().provider.is_cpu()) {
      unknown = "ONNX Runtime tells where it puts nodes only from release 1.24 on";
    }
  } catch (const WorkerLost& lost) {
    unknown = fmt::format("ONNX Runtime {} while loading the model", lost.what());
  } catch (const Error& error) {
    survey.take_refusal(error.note_text());
    if (survey.missing.empty()) unknown = reason(error);
  }
  engine.close();
  return {survey.missing, unknown};
}

}  // namespace driftline
