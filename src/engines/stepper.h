// Runs a graph a span at a time, unoptimised and with every value exposed, holding only what
// is still wanted.
#pragma once
#include <functional>
#include <span>
#include <string>
#include <unordered_set>

#include "engines/ort.h"
#include "graph/flow.h"

namespace driftline {

// The engine crashed or hung, or refused to run, in the span that these nodes make.
class SpanFailure : public Error {
 public:
  SpanFailure(const Error& cause, bool lost, std::vector<int> nodes)
      : Error(cause), lost(lost), nodes(std::move(nodes)) {}

  bool lost;  // crashed or hung
  std::vector<int> nodes;
};

class Stepper {
 public:
  // Borrows `engine` and `flow`.
  Stepper(Ort& engine, const onnx::Flow& flow, TensorMap feeds, Ort::Weights weights)
      : Stepper(&engine, flow, std::move(feeds), weights) {}
  // With no engine nothing runs, and `feeds` are all the values that there will be.
  Stepper(Ort* engine, const onnx::Flow& flow, TensorMap feeds, Ort::Weights weights);

  [[nodiscard]] const onnx::Flow& flow() const { return flow_; }
  [[nodiscard]] const TensorMap& held() const { return held_; }
  [[nodiscard]] const Tensor* find(const std::string& name) const;

  // The nodes that must run for `names` to be held.
  [[nodiscard]] std::vector<int> missing(std::span<const std::string> names) const;

  // Runs those nodes and holds their outputs. Where an output is in `imposed`, that tensor is
  // what later nodes read and what is held; the result has what the node itself gave.
  TensorMap advance(std::span<const int> nodes, const TensorMap& imposed = {});
  void compute(std::span<const std::string> names) { advance(missing(names)); }

  // Runs nodes on `values` and changes nothing here.
  [[nodiscard]] TensorMap try_out(std::span<const int> nodes, const TensorMap& values,
                                  const TensorMap& imposed = {}) const;

  // Drops each value that no node still waits for, if `unwanted` agrees.
  void release(const std::function<bool(const std::string&)>& unwanted);

  // How many levels the next span should take, to keep spans near a steady size in memory.
  [[nodiscard]] int levels_per_span() const { return levels_per_span_; }

 private:
  [[nodiscard]] bool awaited(const std::string& name) const;

  Ort* engine_;
  const onnx::Flow& flow_;
  Ort::Weights weights_;
  TensorMap held_;
  std::vector<bool> done_;
  std::unordered_set<std::string>
      opaque_;  // sequences and such: made again by each span that reads them
  int levels_per_span_ = 1;
};

// One value of a model, computed by running just what it needs.
Tensor evaluate_value(Ort& engine, onnx::Model model, const TensorMap& feeds,
                      const std::string& name);

}  // namespace driftline
