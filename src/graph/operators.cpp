#include "graph/operators.h"
#include "support/lists.h"

#include <algorithm>
#include <unordered_set>

namespace driftline::onnx {
namespace {

// `data` holds the values that depend on what is in the inputs.
void add_nodes(const Graph& graph, std::unordered_set<std::string>& data,
               std::vector<ListedNode>& nodes) {
  constexpr std::int64_t kLongestShape = 16;
  for (const Port& input : graph.inputs) data.insert(input.name);
  for (const auto& [name, constant] : graph.constants) {
    if (element_count(constant.shape) > kLongestShape) data.insert(name);
  }
  for (const Node& node : graph.nodes) {
    const bool on_data =
        !reads_only_shape(node) &&
        std::ranges::any_of(node.reads(), [&](const auto& name) { return data.contains(name); });
    if (on_data) data.insert(node.outputs.begin(), node.outputs.end());
    data.erase("");
    nodes.push_back({&node, !on_data});
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) add_nodes(*attribute.graph, data, nodes);
    }
  }
}

}  // namespace

bool is_one_of(const Node& node, std::initializer_list<std::string_view> ops) {
  return contains(ops, node.op);
}

bool is_data_movement(const Node& node) {
  return is_one_of(
      node, {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand",
             "Slice", "Split", "Concat", "Tile", "Cast", "CastLike", "Dropout", "SplitToSequence",
             "SequenceAt", "DepthToSpace", "SpaceToDepth"});
}

bool reads_only_shape(const Node& node) { return is_one_of(node, {"Shape", "Size"}); }

bool is_lookup(const Node& node) {
  return is_one_of(node, {"Gather", "GatherND", "GatherBlockQuantized", "EmbedLayerNormalization",
                          "QEmbedLayerNormalization"});
}

bool is_random(const Node& node) {
  return node.op.starts_with("Random") || is_one_of(node, {"Bernoulli", "Multinomial"});
}

int matmul_count(const Node& node) {
  if (is_one_of(node, {"Attention", "QAttention", "PackedAttention"})) {
    return node.domain.empty() ? 2 : 3;  // the contrib ones project q, k and v too
  }
  if (node.op.ends_with("Attention") || node.op.ends_with("MoE")) return 2;
  const auto has = [&](std::string_view part) { return node.op.find(part) != std::string::npos; };
  const bool is_matmul = has("MatMul") || has("Gemm") || has("Conv");
  return is_matmul || is_one_of(node, {"Einsum", "LSTM", "DynamicQuantizeLSTM", "GRU", "RNN"}) ? 1
                                                                                               : 0;
}

bool quantizes_activations(const Node& node) {
  if (node.op == "MatMulNBits") return node.integer("accuracy_level", 0) > 1;
  // The CPU has no fp32 kernel for 8-bit experts in blocks.
  if (node.op == "QMoE")
    return node.integer("accuracy_level", 0) == 4 ||
           (node.integer("expert_weight_bits", 4) == 8 && node.integer("block_size", 0) > 0);
  return node.op.starts_with("QLinear") || node.op.starts_with("DynamicQuantize") ||
         node.op.find("Integer") != std::string::npos ||
         is_one_of(node, {"QuantizeLinear", "QGemm", "QAttention", "QEmbedLayerNormalization"});
}

std::vector<ListedNode> list_nodes(const Graph& graph) {
  std::unordered_set<std::string> data;
  std::vector<ListedNode> nodes;
  add_nodes(graph, data, nodes);
  return nodes;
}

}  // namespace driftline::onnx
