// Sums a model's disagreement with its reference over many batches.
#pragma once
#include <map>
#include <string>
#include <vector>

#include "judge/outputs.h"
#include "tune/attempt.h"

namespace driftline {

// One output of the reference, on one batch.
struct Expected {
  std::string name;  // the candidate's
  Tensor tensor;
  bool logits = false;
  std::vector<std::uint8_t> padded;  // for each element; empty if none is
};

class Tally {
 public:
  // `result` has as many elements as the expected tensor. Throws Error if that holds a NaN.
  void add(const Expected& expected, const Tensor& result, int threads);

  // The spreads come from how the rows of the batches differ.
  [[nodiscard]] Quality quality() const;

 private:
  std::map<std::string, std::vector<OutputError>> samples_;  // by output
};

}  // namespace driftline
