#include "judge/outputs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "judge/margins.h"
#include "support/parallel.h"
#include "support/text.h"

namespace driftline {

OutputAgreement OutputError::agreement() const {
  if (tokens == 0) return {name, error()};
  return {name, error(), divergence / tokens, 1 - (misses / tokens), tokens};
}

OutputError& OutputError::operator+=(const OutputError& more) {
  size += more.size;
  total.whole.error += more.total.whole.error;
  total.whole.reference += more.total.whole.reference;
  for (const auto count : {&Profile::finite, &Profile::nans, &Profile::disagreeing})
    total.*count += more.total.*count;
  for (const auto sum : {&OutputError::tokens, &OutputError::divergence, &OutputError::misses})
    this->*sum += more.*sum;
  return *this;
}

bool are_logits(std::string_view name, std::string_view reference_name, const Shape& shape) {
  return (name.ends_with("logits") || reference_name.ends_with("logits")) && shape.size() >= 2 &&
         shape.back() > 1;
}

OutputError measure_output(std::string name, const Tensor& reference, const Tensor& candidate,
                           std::span<const std::uint8_t> padded, bool logits, int threads) {
  OutputError output{std::move(name), logits, reference.size(),
                     profile_error(reference, candidate, {.padded = padded})};
  output.total.rows = output.total.columns = {};
  if (!logits) return output;
  const Floats expected(reference);
  const Floats actual(candidate);
  const std::int64_t width = reference.shape.back();
  std::vector<std::int64_t> starts;
  for (std::int64_t start = 0; start < expected.size(); start += width) {
    if (padded.empty() || padded[start] == 0) starts.push_back(start);
  }
  std::vector<double> divergences(starts.size());
  std::vector<double> misses(starts.size());
  parallel_for(starts.size(), threads, [&](std::size_t token) {
    const std::span<const float> a(expected.begin() + starts[token], width);
    const std::span<const float> b(actual.begin() + starts[token], width);
    divergences[token] = row_divergence(a, b);
    misses[token] =
        std::ranges::max_element(a) - a.begin() == std::ranges::max_element(b) - b.begin() ? 0 : 1;
  });
  output.tokens = static_cast<double>(starts.size());
  output.divergence = std::accumulate(divergences.begin(), divergences.end(), 0.0);
  output.misses = std::accumulate(misses.begin(), misses.end(), 0.0);
  return output;
}

std::optional<std::string> doubt_values(const OutputError& output) {
  const std::string lead = "output " + output.name;
  if (output.total.nans > 0)
    return lead + " is NaN in the reference too, which could hide a fault; check the inputs";
  if (output.total.finite > 0 || output.total.disagreeing > 0) return std::nullopt;
  if (output.size == 0) return lead + " is empty; give inputs for which it has values";
  return lead +
         " has only padding or infinities to compare; an attention_mask must mark real tokens "
         "with 1";
}

std::optional<std::string> doubt_float_error(const OutputError& output) {
  if (!(output.error() > kMostFloatError)) return std::nullopt;
  return "no fault found, yet " + output.name + " is " + scientific(output.error()) +
         " off in fp32";
}

// With d = candidate - reference and m its mean under p, KL = log(1 + sum p (e^x - 1 - x)) for
// x = d - m. Every term is positive, so nothing cancels.
double row_divergence(std::span<const float> reference, std::span<const float> candidate) {
  const float top = std::ranges::max(reference);
  std::vector<float> weights(reference.size());
  double total = 0;
  double mean = 0;
  for (std::size_t i = 0; i < reference.size(); ++i) {
    weights[i] = std::exp(reference[i] - top);
    total += weights[i];
    if (weights[i] > 0) mean += static_cast<double>(weights[i]) * (candidate[i] - reference[i]);
  }
  mean /= total;
  double sum = 0;
  for (std::size_t i = 0; i < reference.size(); ++i) {
    const double x = (candidate[i] - reference[i]) - mean;
    if (std::abs(x) < 1) {
      sum += weights[i] * x * x *
             (0.5 +
              (x * ((1.0 / 6) +
                    (x * ((1.0 / 24) + (x * ((1.0 / 120) + (x * ((1.0 / 720) + (x / 5040))))))))));
    } else {
      sum += std::exp(candidate[i] - mean - top) - (weights[i] > 0 ? weights[i] * (1 + x) : 0);
    }
  }
  const double divergence = std::log1p(sum / total);
  return std::isnan(divergence) ? HUGE_VAL : divergence;
}

}  // namespace driftline
