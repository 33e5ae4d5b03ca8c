// is_repeat, group_findings and module_named_by of diagnose.h.
#include <algorithm>
#include <cmath>

#include "diagnose/diagnose.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

bool same_parameters(const Finding& a, const Finding& b) {
  return std::ranges::equal(a.parameters, b.parameters, [](const Parameter& x, const Parameter& y) {
    const auto near = [](double p, double q) {
      return std::abs(p - q) <= 0.02 * std::abs(p - 1) + 1e-4 * std::abs(p) &&
             std::abs(p - q) <= 0.05 * std::abs(p);
    };
    // These measure the weights at hand, not the fault.
    const bool incidental =
        x.name == "offset_rms" || x.name == "rows" || x.name == "step_ratio" || x.name == "share";
    return x.name == y.name && (incidental || std::ranges::equal(x.values, y.values, near));
  });
}

// The modules whose activations a mask or table reaches.
void add_readers(const ReferenceGraph& graph, ValueId value, std::set<std::string>& modules) {
  for (const int index : graph.values[value].consumers) {
    const Operation& operation = graph.operations[index];
    if (graph.is_activation(operation.outputs[0])) {
      modules.insert(operation.module);
    } else {
      for (const ValueId output : operation.outputs) add_readers(graph, output, modules);
    }
  }
}

// A table that is wrong for all its readers is wrong where it is made, if a module is there for
// that alone, as a rotary embedding's is.
void blame_table(const ReferenceGraph& graph, ValueId table, Finding& fault) {
  while (graph.producer(table) != nullptr && graph.producer(table)->is_data_movement())
    table = graph.producer(table)->inputs.at(0);
  const Operation* maker = graph.producer(table);
  if (maker == nullptr || graph.is_activation(table) ||
      common_module(maker->module, fault.site.modules[0]) == maker->module)
    return;
  std::set<std::string> readers;
  add_readers(graph, table, readers);
  if (readers != std::set(fault.site.modules.begin(), fault.site.modules.end())) return;
  fault.site.modules = {maker->module};
  fault.site.source = maker->source;
}

}  // namespace

bool is_repeat(const Finding& first, const Finding& later) {
  const bool same_place =
      (!first.site.source.empty() && first.site.source == later.site.source) ||
      without_digits(first.site.modules[0]) == without_digits(later.site.modules[0]);
  if (first.site.node == later.site.node && first.cause == later.cause) return true;
  return same_place && first.cause == later.cause &&
         without_digits(first.summary) == without_digits(later.summary) &&
         same_parameters(first, later);
}

std::vector<Finding> group_findings(std::vector<Diagnosis> findings, const ReferenceGraph& graph) {
  std::ranges::stable_sort(findings, {}, &Diagnosis::operation);
  const auto repeats = [](const Diagnosis& a, const Diagnosis& b) {
    return is_repeat(a.fault, b.fault);
  };
  std::vector<Finding> faults;
  for (std::vector<Diagnosis>& group : grouped(std::move(findings), repeats)) {
    Finding& fault = faults.emplace_back(std::move(group[0].fault));
    for (const Diagnosis& later : std::span(group).subspan(1)) {
      add_new(fault.site.modules, later.fault.site.modules);
      append(fault.repairs, later.fault.repairs);
      add_new(fault.site.nodes, {later.fault.site.node});
    }
    if (group[0].table >= 0) blame_table(graph, group[0].table, fault);
  }
  return faults;
}

std::optional<std::string> module_named_by(const onnx::Node& node, const ReferenceGraph& graph) {
  const std::string path = node.module_path();
  // The export may have wrapped the model, or left out its outer modules.
  const auto dotted = [](const std::string& name) {
    return name.starts_with('.') ? name : "." + name;
  };
  std::optional<std::string> best;
  for (const int index : graph.live) {
    const std::string& module = graph.operations[index].module;
    if (path.empty() || module.empty() || (best && best->size() >= module.size())) continue;
    if (dotted(path).ends_with(dotted(module)) ||
        (path.find_first_of("0123456789") != std::string::npos &&
         dotted(module).ends_with(dotted(path))))
      best = module;
  }
  return best;
}

}  // namespace driftline
