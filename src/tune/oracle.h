// The reference's outputs on each set of inputs, paired with an ONNX model's.
#pragma once
#include <functional>
#include <span>
#include <vector>

#include "engines/ort.h"
#include "tune/sample_set.h"
#include "tune/tally.h"

namespace driftline {

struct Batch {
  TensorMap feeds;
  std::vector<Expected> outputs;
};

class Oracle {
 public:
  // Runs the baseline on one batch, to pair its outputs with the reference's by value. Borrows
  // `reference`, which is loaded, and `model`.
  Oracle(Reference& reference, const onnx::Model& model, SampleSet samples,
         const std::function<TensorMap(const TensorMap&)>& baseline);

  [[nodiscard]] const SampleSet& samples() const { return samples_; }
  [[nodiscard]] const std::vector<SampleSet::Indices>& sets() const { return sets_; }

  // The search's batches are held, until they take kMostHeldBytes. Those of other sets are made
  // one at a time, when they are asked for.
  void for_each_batch(int set, const std::function<void(const Batch&)>& visit);
  const std::vector<Batch>& search_batches();
  [[nodiscard]] bool was_cut_short() const { return cut_short_; }

  // The graph's inputs for the first `rows` of the search's samples.
  TensorMap first_feeds(std::size_t rows);

  static constexpr std::int64_t kMostHeldBytes = 2'000'000'000;

 private:
  PreparedInputs prepare(const InputSources& inputs) {
    return reference_.prepare(inputs, &graph_.inputs, convention_);
  }
  Batch make_batch(const InputSources& inputs);

  Reference& reference_;
  const onnx::Graph& graph_;
  Convention convention_;
  SampleSet samples_;
  std::vector<SampleSet::Indices> sets_;
  std::vector<std::size_t> places_;  // of the paired outputs, among the reference's
  std::vector<std::string> names_;   // the graph's for them
  std::vector<Batch> search_;
  bool cut_short_ = false;
};

}  // namespace driftline
