// Sums a model's disagreement with its reference over many batches.
#pragma once
#include <map>
#include <string>
#include <vector>

#include "tune/attempt.h"

namespace driftline {

// One output of the reference, on one batch.
struct Expected {
  std::string name;  // the candidate's
  Tensor tensor;
  bool logits = false;
  std::vector<std::uint8_t> padded;  // for each element; empty if none is
};

// KL(reference || candidate) of two rows of logits, accurate however small it is.
double row_divergence(std::span<const float> reference, std::span<const float> candidate);

class Tally {
 public:
  // `result` has as many elements as the expected tensor.
  void add(const Expected& expected, const Tensor& result, int threads);

  // The spreads come from how the rows of the batches differ.
  [[nodiscard]] Quality quality() const;

  struct Sums {
    double error = 0;  // squared
    double norm = 0;   // squared
    double kl = 0;
    double misses = 0;
    double tokens = 0;
  };

 private:
  std::map<std::string, std::vector<Sums>> samples_;  // by output
};

}  // namespace driftline
