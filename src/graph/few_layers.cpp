#include "graph/few_layers.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "driftline/error.h"
#include "graph/operators.h"
#include "graph/stored_weights.h"
#include "support/lists.h"

namespace driftline::onnx {
namespace {

bool is_skip_norm(const Node& node) { return node.op.starts_with("Skip"); }

// The constants of a fused attention are rotary tables, not weights, unless it also projects q, k
// and v.
bool applies_weights(const Node& node) {
  return matmul_count(node) > 0 && (matmul_count(node) != 2 || !node.op.ends_with("Attention"));
}

std::vector<int> behind(const Flow& flow, const std::string& name) {
  return flow.ancestors({&name, 1}, [](const std::string&) { return false; });
}

std::vector<int> residual_sums(const Flow& flow) {
  std::vector<int> sums;
  std::ranges::copy_if(flow.live(), std::back_inserter(sums), [&](int index) {
    const Node& node = flow.node(index);
    if ((node.op != "Add" && !is_skip_norm(node)) || node.inputs.size() < 2) return false;
    const ValueFlow& a = flow.value(node.inputs[0]);
    const ValueFlow& b = flow.value(node.inputs[1]);
    return a.basis == Basis::activation && b.basis == Basis::activation && a.level != b.level;
  });
  return sums;
}

// The last of the sums whose count of weights is nearest to the cut's.
int sum_at_cut(const Flow& flow, const std::vector<int>& sums, const LayerCut& cut) {
  std::unordered_map<std::string, std::int64_t> by_label;
  for (const StoredWeight& weight : stored_weights(flow)) {
    for (const std::string& reader : weight.readers)
      by_label[reader] += weight.shape.size() > 1 ? element_count(weight.shape) : 0;
  }
  int best = -1;
  std::int64_t least = cut.last_layer / 8;
  for (const int sum : sums) {
    std::int64_t weights = 0;
    for (const int index : behind(flow, flow.node(sum).outputs[0]))
      weights += applies_weights(flow.node(index)) ? by_label[flow.node(index).label()] : 0;
    if (weights > 2 * cut.kept) break;
    if (std::abs(weights - cut.kept) > least) continue;
    least = std::abs(weights - cut.kept);
    best = sum;
  }
  if (best >= 0) return best;
  throw Error("cannot find where that layer ends in the candidate")
      .note("no residual sum has as many weights behind it as the reference's layers")
      .help("check that it is a port of this model, or leave out --layers");
}

// The values made from a node's result with no matmul between, in order.
std::vector<std::string> followers(const Flow& flow, int first) {
  std::vector<std::string> found{flow.node(first).outputs[0]};
  for (const int index : flow.live()) {
    const Node& node = flow.node(index);
    const auto is_found = [&](const std::string& name) { return contains(found, name); };
    if (index > first && flow.value(node.outputs[0]).basis == Basis::activation &&
        flow.value(node.outputs[0]).level == flow.value(found[0]).level &&
        std::ranges::any_of(node.inputs, is_found))
      found.push_back(node.outputs[0]);
  }
  return found;
}

// Returns the index of the node that now reads from the kept layers, and its replacement.
std::pair<int, Node> bridge(const Flow& flow, const std::vector<int>& sums, int first,
                            bool direct) {
  const Node& from = flow.node(first);
  Node to = flow.node(sums.back());
  if (direct) {
    std::copy_n(from.inputs.begin(), 2, to.inputs.begin());
    const std::size_t bias = to.op == "SkipLayerNormalization" ? 4 : 3;
    if (is_skip_norm(to)) to.inputs.resize(std::min(bias, to.inputs.size()));
    if (is_skip_norm(to) && is_skip_norm(from) && !from.input(bias).empty()) {
      to.inputs.resize(bias);
      to.inputs.push_back(from.inputs[bias]);
    }
    return {sums.back(), to};
  }
  // The kept layer's result is the value after its sum that the next sum reads. It replaces the
  // value at the same place after the last sum.
  const std::vector<std::string> after_cut = followers(flow, first);
  const std::vector<std::string> after_last = followers(flow, sums.back());
  for (std::size_t i = 0; i < std::min(after_cut.size(), after_last.size()); ++i) {
    if (std::ranges::find_first_of(flow.value(after_cut[i]).consumers, sums) !=
        flow.value(after_cut[i]).consumers.end())
      return {flow.value(after_last[i]).producer,
              {.op = "Identity", .inputs = {after_cut[i]}, .outputs = {after_last[i]}}};
  }
  throw Error("cannot find the norm that ends a layer of the candidate").help("leave out --layers");
}

Model without_dead_parts(Model model) {
  const Flow flow(model);
  std::vector<Node> nodes;
  for (const int index : flow.live()) nodes.push_back(flow.node(index));
  std::erase_if(model.graph.constants, [&](const auto& item) {
    return flow.value(item.first).consumers.empty() && !flow.value(item.first).is_output;
  });
  model.graph.nodes = std::move(nodes);
  return model;
}

}  // namespace

Model first_layers(Model model, const LayerCut& cut) {
  const Flow whole(model);
  const std::vector<int> sums = residual_sums(whole);
  const int first = sum_at_cut(whole, sums, cut);
  if (first == sums.back()) return model;
  const std::vector<int> before = behind(whole, whole.node(first).outputs[0]);
  std::set<int> dropped;
  for (const int index : behind(whole, whole.node(sums.back()).outputs[0])) {
    if (matmul_count(whole.node(index)) > 0 && !std::ranges::binary_search(before, index) &&
        whole.value(whole.node(index).outputs[0]).basis == Basis::activation)
      dropped.insert(index);
  }
  // The last sum may be followed by a reshape that takes its sizes from a dropped layer. The second
  // attempt bridges past that.
  for (const bool direct : {cut.ends_in_sum, false}) {
    Model bridged = model;
    const auto [place, replacement] = bridge(whole, sums, first, direct);
    bridged.graph.nodes[place] = replacement;
    const Flow flow(bridged);
    const auto reaches = [](const std::vector<int>& nodes, const std::set<int>& these) {
      return std::ranges::any_of(nodes, [&](int index) { return these.contains(index); });
    };
    std::erase_if(bridged.graph.outputs,
                  [&](const Port& output) { return reaches(behind(flow, output.name), dropped); });
    const auto follows_layers = [&](const Port& output) {
      return reaches(behind(whole, output.name), {sums.back()});
    };
    if (std::ranges::any_of(bridged.graph.outputs, follows_layers))
      return without_dead_parts(std::move(bridged));
  }
  throw Error("the candidate's head cannot be parted from its later layers")
      .help("leave out --layers");
}

}  // namespace driftline::onnx
