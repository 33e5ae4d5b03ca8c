// What kinds of work ONNX operators do. An operator not listed is plain arithmetic.
#pragma once
#include <initializer_list>
#include <string_view>
#include <vector>

#include "graph/model.h"

namespace driftline::onnx {

bool is_one_of(const Node& node, std::initializer_list<std::string_view> ops);

// Whether it only moves, copies or retypes elements.
bool is_data_movement(const Node& node);

// Whether it reads its input's shape and not its values.
bool reads_only_shape(const Node& node);

// Whether it looks up rows of a table.
bool is_lookup(const Node& node);

bool is_random(const Node& node);

// How many matmuls or convolutions it chains: 1 for MatMul, 2 for fused attention.
int matmul_count(const Node& node);

// Whether it rounds activations to integers, or computes on such integers.
bool quantizes_activations(const Node& node);

struct ListedNode {
  const Node* node;
  bool works_on_shapes;  // it reads nothing but shapes and constants, or only its input's shape
};

// Every node, with those of branches and loops after the node that holds them. Borrows the graph.
std::vector<ListedNode> list_nodes(const Graph& graph);

}  // namespace driftline::onnx
