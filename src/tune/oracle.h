// The reference's outputs on each set of inputs, paired with an engine's.
#pragma once
#include <functional>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "tune/sample_set.h"
#include "tune/tally.h"

namespace driftline {

struct Batch {
  TensorMap feeds;
  std::vector<Expected> outputs;
};

class Oracle {
 public:
  // Runs the baseline on one batch, to pair its outputs with the reference's by value. Both are
  // loaded; it borrows the reference. Throws Error if the gate cannot apply to those outputs.
  Oracle(Reference& reference, Engine& baseline, SampleSet samples, const Gate& gate);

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
    return reference_.prepare(inputs, signature_.wanted(), convention_);
  }
  Batch make_batch(const InputSources& inputs);
  [[nodiscard]] bool gives_cache() const { return signature_.outputs.size() > 2; }

  Reference& reference_;
  Signature signature_;
  Convention convention_;
  SampleSet samples_;
  std::vector<SampleSet::Indices> sets_;
  std::vector<OutputName> wanted_;  // the paired outputs, as the reference names them
  std::vector<std::pair<std::string, Axes>> paired_;  // and as the engine does
  std::vector<Batch> search_;
  bool cut_short_ = false;
};

}  // namespace driftline
