#include "check/outputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/text.h"

namespace driftline {
namespace {

// Closer than this, an output is that output whatever its name.
constexpr double kUnmistakable = 0.1;

double log_sum_exp(std::span<const float> row) {
  const float top = std::ranges::max(row);
  double sum = 0;
  for (const float logit : row) sum += std::exp(static_cast<double>(logit) - top);
  return top + std::log(sum);
}

void add_token_measures(const Tensor& own, const Tensor& result,
                        std::span<const std::uint8_t> padded, OutputAgreement& agreement) {
  const Floats ours(own);
  const Floats theirs(result);
  const std::int64_t width = own.shape.back();
  double kl = 0;
  double same = 0;
  double tokens = 0;
  for (std::int64_t start = 0; start < ours.size(); start += width) {
    if (!padded.empty() && padded[start] != 0) continue;
    const std::span<const float> a(ours.begin() + start, width);
    const std::span<const float> b(theirs.begin() + start, width);
    const double our_total = log_sum_exp(a);
    const double their_total = log_sum_exp(b);
    for (std::int64_t i = 0; i < width; ++i) {
      const double ours_log = a[i] - our_total;
      if (ours_log > -80) kl += std::exp(ours_log) * (ours_log - (b[i] - their_total));
    }
    same +=
        std::ranges::max_element(a) - a.begin() == std::ranges::max_element(b) - b.begin() ? 1 : 0;
    ++tokens;
  }
  if (tokens == 0) return;
  agreement.kl = kl < 0 ? 0 : kl / tokens;
  agreement.top1 = same / tokens;
}

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

double Outputs::worst_error() const {
  double worst = 0;
  for (const OutputAgreement& agreement : agreements) worst = std::max(worst, agreement.error);
  return worst;
}

Outputs pair_outputs(Reference& reference, const std::vector<onnx::Port>& ports,
                     const TensorMap& results, const std::vector<Tensor>& token_masks) {
  const ReferenceGraph& graph = reference.graph();
  Outputs outputs;
  for (const onnx::Port& port : ports) {
    const auto result = results.find(port.name);
    std::vector<const ReferenceOutput*> options;
    for (const ReferenceOutput& option : graph.outputs) {
      const Shape& shape = graph.values[option.value].shape;
      const bool fits = result != results.end() && element_count(shape) == result->second.size();
      if (fits && (option.name == port.name || squeezed(shape) == squeezed(result->second.shape)))
        options.push_back(&option);
    }
    const auto taken = [&](ValueId value) {
      return std::ranges::count(outputs.pairs, value, &OutputPair::value) > 0;
    };
    std::ranges::stable_sort(options, {}, [&](const ReferenceOutput* option) {
      return std::tuple(option->name != port.name, taken(option->value), option->inner,
                        option->inner ? -option->value : 0);
    });
    const ReferenceOutput* chosen = nullptr;
    OutputAgreement agreement{port.name};
    for (const ReferenceOutput* option : options) {
      if (chosen != nullptr &&
          agreement.error < kUnmistakable * (chosen->name == port.name ? 1 : 1e-3))
        break;
      const Tensor own = reference.read(option->value);
      const std::vector<std::uint8_t> padded = padded_entries(own.shape, token_masks);
      const double error = profile_error(own, result->second, {.padded = padded}).error();
      if (chosen != nullptr && !(error < kUnmistakable && error < agreement.error / 4)) continue;
      chosen = option;
      agreement = {port.name, error};
      const bool logits = option->name.ends_with("logits") || port.name.ends_with("logits");
      if (logits && own.shape.size() >= 2 && own.shape.back() > 1)
        add_token_measures(own, result->second, padded, agreement);
    }
    if (chosen == nullptr) {
      outputs.unpaired.push_back(
          fmt::format("output {} ({})", port.name,
                      result != results.end() ? describe(result->second) : port.describe()));
    } else {
      outputs.pairs.push_back({port.name, chosen->value});
      outputs.agreements.push_back(agreement);
    }
  }
  return outputs;
}

std::string gate_violation(const Gate& gate, const std::vector<OutputAgreement>& agreements) {
  const bool has_logits = std::ranges::any_of(
      agreements, [](const OutputAgreement& one) { return one.kl.has_value(); });
  if ((gate.max_kl || gate.min_top1) && !has_logits) {
    throw Error("--max-kl and --min-top1 need an output of logits, and the model has none")
        .help("use --max-error");
  }
  for (const auto& [name, error, kl, top1] : agreements) {
    if (gate.max_error && !(error <= *gate.max_error))
      return fmt::format("{} has error {}, over --max-error {:g}", name, scientific(error),
                         *gate.max_error);
    if (gate.max_kl && kl && !(*kl <= *gate.max_kl))
      return fmt::format("{} has KL {}, over --max-kl {:g}", name, scientific(*kl), *gate.max_kl);
    if (gate.min_top1 && top1 && *top1 < *gate.min_top1)
      return fmt::format("{} has top-1 agreement {:.4g}, under --min-top1 {:g}", name, *top1,
                         *gate.min_top1);
  }
  return "";
}

}  // namespace driftline
