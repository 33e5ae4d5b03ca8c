// Pairs the candidate's outputs with the reference's, and measures them end to end.
#pragma once
#include <string>
#include <vector>

#include "align/walk.h"
#include "driftline/check.h"

namespace driftline {

struct Outputs {
  std::vector<OutputPair> pairs;
  std::vector<OutputAgreement> agreements;  // one for each pair
  std::vector<std::string> unpaired;        // the candidate's, described

  [[nodiscard]] double worst_error() const;
};

std::vector<std::string> names_of(const std::vector<onnx::Port>& ports);

// With `logits`, KL and top-1 agreement are measured too. Padded tokens are left out.
OutputAgreement measure_output(const std::string& name, const Tensor& own, const Tensor& result,
                               std::span<const Tensor> token_masks, bool logits);

// Makes `total` the mean over its tokens and those of `more`. Both are of logits.
void pool(OutputAgreement& total, const OutputAgreement& more);

// Pairs by name, then by value, then by shape and order. Padded tokens are left out.
Outputs pair_outputs(Reference& reference, const std::vector<onnx::Port>& ports,
                     const TensorMap& results, const std::vector<Tensor>& token_masks);

// What is wrong with the first output that the gate refuses; empty if it refuses none. Throws
// Error if the gate is about logits and there are none.
std::string gate_violation(const Gate& gate, const std::vector<OutputAgreement>& agreements);

}  // namespace driftline
