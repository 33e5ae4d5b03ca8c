#include "graph/attention.h"

#include <algorithm>
#include <map>
#include <set>

#include "graph/operators.h"

namespace driftline::onnx {
namespace {

// The last matmul on the way to these values, or -1.
int last_matmul(const Flow& flow, std::vector<std::string> names) {
  const auto is_end = [&](const std::string& name) {
    return name.empty() || flow.value(name).basis != Basis::activation;
  };
  std::erase_if(names, is_end);
  std::set<int, std::greater<>> waiting;
  for (const std::string& name : names) waiting.insert(flow.value(name).producer);
  for (; !waiting.empty() && *waiting.begin() >= 0; waiting.erase(waiting.begin())) {
    const int index = *waiting.begin();
    if (matmul_count(flow.node(index)) > 0) return index;
    for (const std::string& name : flow.reads(index)) {
      if (!is_end(name)) waiting.insert(flow.value(name).producer);
    }
  }
  return -1;
}

std::string past_keys(const Node& node) {
  if (node.op == "GroupQueryAttention") return node.input(3);
  if (node.op == "MultiHeadAttention") return node.input(6);
  return node.domain.empty() ? node.input(4) : "";
}

}  // namespace

std::int64_t Attention::head_size(const Shape& of_queries) const {
  if (of_queries.empty()) return 0;
  return of_queries.back() / (of_queries.size() > 3 ? 1 : std::max<std::int64_t>(heads, 1));
}

std::vector<Attention> find_attention(const Flow& flow) {
  std::vector<Attention> found;
  std::map<int, int> owners;  // by the node that makes keys: the first attention to read them
  for (const int index : flow.live()) {
    const Node& node = flow.node(index);
    Attention attention{index, node.input(0)};
    int keys = -1;
    if (node.op.ends_with("Attention")) {
      attention.heads = node.integer("num_heads", node.integer("q_num_heads", 1));
      const bool packed = node.input(1).empty() && last_matmul(flow, {past_keys(node)}) < 0;
      if (packed) attention.heads += 2 * node.integer("kv_num_heads", 0);
      if (matmul_count(node) == 2) keys = last_matmul(flow, {past_keys(node)});
      if (matmul_count(node) == 2 && !owners.contains(keys))
        keys = last_matmul(flow, {node.input(1)});
    } else if (const int scores = node.op == "Softmax" ? last_matmul(flow, node.inputs) : -1;
               scores >= 0 && flow.node(scores).op.find("MatMul") != std::string::npos &&
               flow.value(flow.node(scores).input(1)).basis == Basis::activation) {
      attention.queries = flow.node(scores).input(0);
      keys = last_matmul(flow, {flow.node(scores).input(1)});
    } else {
      continue;
    }
    if (keys >= 0 && !owners.emplace(keys, index).second) attention.lender = owners[keys];
    owners[index] = index;  // a fused node gives its keys out as a cache
    found.push_back(attention);
  }
  return found;
}

}  // namespace driftline::onnx
