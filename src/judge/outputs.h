// Measures a model's output end to end: relative error, and for logits KL and top-1 agreement.
#pragma once

#include "driftline/report.h"
#include "judge/profile.h"

namespace driftline {

// Holds sums, so that passes and batches add up. Padded tokens are in none of them.
struct OutputError {
  std::string name;
  bool logits = false;
  std::int64_t size = 0;  // with the padding
  Profile total;          // without rows and columns
  double tokens = 0;
  double divergence = 0;  // KL, in nats
  double misses = 0;      // tokens whose top choice differs

  [[nodiscard]] double error() const { return total.error(); }
  [[nodiscard]] OutputAgreement agreement() const;
  OutputError& operator+=(const OutputError& more);
};

// Whether an output of that shape is logits, by the candidate's name or the reference's.
bool are_logits(std::string_view name, std::string_view reference_name, const Shape& shape);

// The tensors have the same number of elements. `padded` marks entries, and may be empty.
OutputError measure_output(std::string name, const Tensor& reference, const Tensor& candidate,
                           std::span<const std::uint8_t> padded, bool logits, int threads = 1);

// Whether a tensor is so near that it is the output, though one that is `held` off seemed likelier.
inline bool displaces(double error, double held) {
  return error < std::min(kUnmistakable, held / kWorseGroup);
}

// Why an error of 0 would prove nothing here; empty if real values were compared.
std::optional<std::string> doubt_values(const OutputError& output);

// Why a run in fp32 cannot pass with this error, though no fault was found; empty if it can.
std::optional<std::string> doubt_float_error(const OutputError& output);

// KL(reference || candidate) of two rows of logits, accurate however small it is.
double row_divergence(std::span<const float> reference, std::span<const float> candidate);

}  // namespace driftline
