// How values flow through a graph: who makes and reads each, and how deep it lies.
#pragma once
#include <functional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/model.h"

namespace driftline {

// What a value depends on. Both a reference and a candidate are described this way.
enum class Basis : std::uint8_t {
  fixed,       // weights and constants alone
  side,        // masks, positions and shapes: integer inputs, but no activation
  activation,  // the signal itself
};

}  // namespace driftline

namespace driftline::onnx {

// A value's level is the number of matmuls on the longest path to it. Two graphs of one
// model agree on levels however their nodes are named, ordered or fused, so levels keep a
// candidate in step with its reference.
struct ValueFlow {
  int producer = -1;           // none for inputs and constants
  std::vector<int> consumers;  // live ones only
  Basis basis = Basis::fixed;
  int level = 0;
  int last_use = 0;  // the highest level that reads it, or reads a side value made from it
  bool is_output = false;
};

class Flow {
 public:
  // Borrows the model. Throws Error if a node reads a value that nothing makes.
  explicit Flow(const Model& model);

  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const Node& node(int index) const { return model_->graph.nodes[index]; }
  [[nodiscard]] const ValueFlow& value(const std::string& name) const { return values_.at(name); }
  [[nodiscard]] bool has(const std::string& name) const { return values_.contains(name); }
  [[nodiscard]] const Node* producer(const std::string& name) const;
  [[nodiscard]] const std::vector<std::string>& reads(int index) const { return reads_[index]; }

  // Nodes that reach an output, in order.
  [[nodiscard]] const std::vector<int>& live() const { return live_; }
  [[nodiscard]] int depth() const { return depth_; }

  // Activations and outputs by level: computing them in this order runs the whole graph.
  [[nodiscard]] std::vector<std::vector<std::string>> stages() const;

  // The nodes needed for `names`, in order, going no further back than values that are `known`.
  [[nodiscard]] std::vector<int> ancestors(
      std::span<const std::string> names,
      const std::function<bool(const std::string&)>& known) const;

  // The constant behind `name`, seen through identities and casts; null if there is none.
  [[nodiscard]] const Constant* constant(std::string name) const;

 private:
  void describe_outputs(int index);

  const Model* model_;
  std::unordered_map<std::string, ValueFlow> values_;
  std::vector<std::vector<std::string>> reads_;
  std::vector<int> live_;
  int depth_ = 0;
};

// A model of just those nodes and the constants they read. Whatever else they read becomes an
// input, with the type and shape it has in `values`.
Model cut(const Flow& flow, std::span<const int> nodes, std::span<const std::string> outputs,
          const TensorMap& values);

}  // namespace driftline::onnx
