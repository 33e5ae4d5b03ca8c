#include "backends/onnxruntime/placement.h"

#include <algorithm>
#include <set>

#include "graph/attention.h"
#include "graph/operators.h"
#include "support/cleanup.h"
#include "support/lists.h"

namespace driftline {
namespace {

bool is_copy(const Kernel& kernel) { return kernel.op.starts_with("Memcpy"); }

bool is_inserted(const Kernel& kernel) {
  return is_copy(kernel) || (kernel.op == "Cast" && kernel.node.starts_with("Inserted"));
}

// The time of these includes that of the nodes inside.
bool holds_nodes(const Kernel& kernel) {
  return kernel.op == "If" || kernel.op == "Loop" || kernel.op == "Scan";
}

PlacedNodes& group_of(std::vector<PlacedNodes>& groups, const std::string& operation,
                      const std::string& provider, bool on_shapes) {
  const PlacedNodes wanted{operation, short_provider_name(provider), {}, 0, on_shapes};
  const auto found = std::ranges::find_if(groups, [&](const PlacedNodes& group) {
    return group.operation == operation && group.provider == wanted.provider &&
           group.on_shapes == on_shapes;
  });
  return found != groups.end() ? *found : groups.emplace_back(wanted);
}

// The source's nodes, by the names that a profile gives them.
class Names {
 public:
  explicit Names(const onnx::Graph& graph) : graph_(graph) {
    for (const onnx::ListedNode& listed : onnx::list_nodes(graph)) {
      if (listed.node->name.empty()) {
        const auto index = std::ranges::find(graph.nodes, listed.node, [](auto& n) { return &n; });
        nodes_.emplace(listed.node->op + "_" + std::to_string(index - graph.nodes.begin()), listed);
      } else {
        nodes_.emplace(listed.node->name, listed);
      }
    }
  }

  [[nodiscard]] const onnx::ListedNode* find(const std::string& name) const {
    const auto found = nodes_.find(name);
    return found != nodes_.end() ? &found->second : nullptr;
  }

  [[nodiscard]] bool is_input(const std::string& value) const {
    return contains(graph_.inputs, value, &onnx::Port::name);
  }

 private:
  const onnx::Graph& graph_;
  std::unordered_map<std::string, onnx::ListedNode> nodes_;
};

void add_node(PlacedNodes& group, const std::string& label, const onnx::ListedNode* source,
              const Names& names, bool reads_across) {
  group.nodes.push_back(source != nullptr ? source->node->label() : label);
  if (source == nullptr || !reads_across || group.on_shapes) return;
  for (const std::string& input : source->node->inputs) {
    if (names.is_input(input) && !contains(group.device_inputs, input))
      group.device_inputs.push_back(input);
  }
}

}  // namespace

PlacementSurvey::PlacementSurvey(Ort& engine, const std::filesystem::path& file,
                                 const onnx::Model& model, const Workload& workload)
    : file_name_(file.filename()) {
  const TemporaryPath scratch = TemporaryPath::scratch_folder();
  engine.open(file, {.profile_to = scratch.path() / "profile"});
  engine.time(model, workload, 2);
  provider_ = engine.provider();
  kernels_ = take_profile(engine.end_profile());
  assignments_ = engine.assignments().value_or(std::vector<Assignment>());
  engine.close();
  if (!kernels_.empty()) return;
  for (const Assignment& placed : assignments_)
    kernels_.push_back({.node = placed.node, .op = placed.op, .provider = placed.provider});
  if (kernels_.empty() && !engine.settings().provider.is_cpu())
    throw Error("ONNX Runtime does not tell where the nodes ran").help("install 1.24 or later");
}

Placement PlacementSurvey::placement(const onnx::Model& model) const {
  Placement placement{.provider = short_provider_name(provider_), .graph = file_name_};
  const Names names(model.graph);
  double whole = 1e-12;
  for (const Kernel& kernel : kernels_) whole += holds_nodes(kernel) ? 0 : kernel.seconds;
  const bool has_own_memory = std::ranges::any_of(kernels_, is_copy);
  std::set<std::string> seen;
  for (const Kernel& kernel : kernels_) {
    seen.insert(kernel.node);
    if (holds_nodes(kernel)) continue;
    const onnx::ListedNode* source = names.find(kernel.node);
    const bool taken = kernel.provider == provider_;
    // The engine names a compiled part after its provider.
    const bool compiled = source == nullptr && kernel.node.starts_with(kernel.provider + "_");
    std::vector<PlacedNodes>& placed = taken ? placement.taken : placement.fallbacks;
    PlacedNodes& group = group_of(is_inserted(kernel) ? placement.inserted : placed,
                                  compiled ? std::string(kCompiled) : kernel.op, kernel.provider,
                                  source != nullptr && source->works_on_shapes);
    group.time_share += kernel.seconds / whole;
    add_node(group, kernel.node, source, names,
             has_own_memory && provider_key(kernel.provider) == "cpu");
  }
  for (PlacedNodes& group : placement.taken) {
    if (group.operation != kCompiled) continue;
    std::vector<std::string> inside;
    for (const Assignment& placed : assignments_) {
      if (placed.provider == provider_ && !seen.contains(placed.node))
        inside.push_back(placed.node.empty() ? placed.op : placed.node);
    }
    if (!inside.empty()) group.nodes = std::move(inside);
  }
  for (auto* groups : {&placement.taken, &placement.fallbacks, &placement.inserted})
    std::ranges::stable_sort(*groups, std::greater<>(), &PlacedNodes::time_share);
  return placement;
}

std::vector<PlacedAttention> PlacementSurvey::attention(Ort& cpu, const onnx::Model& model,
                                                        const TensorMap& feeds) const {
  const onnx::Flow flow(model);
  const std::vector<onnx::Attention> found = onnx::find_attention(flow);
  if (found.empty()) return {};
  onnx::Model measured = model;
  measured.graph.outputs.clear();
  const auto shape_name = [](const onnx::Attention& attention) {
    return "shape of the queries of " + std::to_string(attention.node);
  };
  for (const onnx::Attention& attention : found) {
    measured.graph.nodes.push_back(
        {.op = "Shape", .inputs = {attention.queries}, .outputs = {shape_name(attention)}});
    measured.graph.outputs.push_back({shape_name(attention)});
  }
  const TensorMap shapes = cpu.run_once(std::move(measured), feeds, Ort::Weights::fed);
  std::vector<PlacedAttention> placed;
  for (const onnx::Attention& attention : found) {
    const onnx::Node& node = flow.node(attention.node);
    const Floats sizes(shapes.at(shape_name(attention)));
    PlacedAttention& entry = placed.emplace_back(PlacedAttention{
        .node = node.label(),
        .head_size = attention.head_size(Shape(sizes.begin(), sizes.end())),
        .borrows_from = attention.lender >= 0 ? flow.node(attention.lender).label() : ""});
    const auto kernel = std::ranges::find(kernels_, node.name, &Kernel::node);
    const auto assigned = std::ranges::find(assignments_, node.name, &Assignment::node);
    if (kernel != kernels_.end() && !node.name.empty()) {
      entry.kernel = kernel->op;
      entry.provider = short_provider_name(kernel->provider);
    } else if (std::ranges::count(kernels_, provider_, &Kernel::provider) == std::ssize(kernels_)) {
      entry.kernel = "fused or compiled";
      entry.provider = short_provider_name(provider_);
    } else if (assigned != assignments_.end() && !node.name.empty()) {
      entry.kernel = "fused or compiled";
      entry.provider = short_provider_name(assigned->provider);
    }
  }
  return placed;
}

}  // namespace driftline
