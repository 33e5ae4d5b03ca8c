// Finds the attentions of a graph, whether each is one fused node or a softmax between matmuls.
#pragma once
#include <string>
#include <vector>

#include "graph/flow.h"

namespace driftline::onnx {

struct Attention {
  int node = -1;  // the fused node, or the softmax
  std::string queries;
  std::int64_t heads = 1;  // that share the last axis of the queries, if they have three axes
  int lender = -1;         // the node of the earlier attention whose keys it reads

  [[nodiscard]] std::int64_t head_size(const Shape& of_queries) const;
};

std::vector<Attention> find_attention(const Flow& flow);

}  // namespace driftline::onnx
