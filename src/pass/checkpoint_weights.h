// Gives the replay a quantized checkpoint's weights, and holds them against the reference's.
#pragma once
#include <deque>

#include "diagnose/diagnose.h"
#include "formats/checkpoint.h"
#include "judge/noisy_runs.h"

namespace driftline {

class EngineWeights {
 public:
  // Borrows the arena and the reference.
  EngineWeights(const std::filesystem::path& path, Arena& arena, Reference& reference)
      : checkpoint_(path), arena_(arena), reference_(reference) {}

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }

  // For Replay. Only the last few are kept decoded.
  std::optional<Tensor> substitute(ValueId value);

  struct Audit {
    std::vector<Diagnosis> findings;
    std::int64_t matrices = 0;   // of the reference's, that the pass applies
    std::int64_t different = 0;  // those that the checkpoint lacks, or has other values for
    std::map<std::string, std::int64_t> formats;
    std::vector<PrecisionCost> costs;
  };
  // The checkpoint may not set its own floor: each weight must be the reference's, rounded as its
  // format needs, and at most rescaled by row and column, as AWQ and SmoothQuant do.
  Audit audit();

 private:
  Checkpoint checkpoint_;
  Arena& arena_;
  Reference& reference_;
  std::deque<std::pair<std::string, std::optional<Tensor>>> recent_;
  std::int64_t recent_bytes_ = 0;
};

// A fault if the checkpoint's scale for a matmul's input is far from what the values need.
std::optional<Diagnosis> judge_quantizer(const ReferenceGraph& graph, const QuantizerCost& cost);

}  // namespace driftline
