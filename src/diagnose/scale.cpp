// scale: a value is multiplied by a wrong constant, or by one of its own for each token.
#include <fmt/format.h>

#include <cmath>

#include "diagnose/inquiry.h"
#include "support/lists.h"

namespace driftline {
namespace {

constexpr std::size_t kMostScaledPlaces = 10;

bool near(double a, double b) { return std::abs(a - b) <= 1e-3 * std::abs(b); }

// "5.657 = sqrt(32)", with the setting that 32 is, if there is one.
std::string recognise(const Inquiry& inquiry, double factor) {
  const double size = factor < 1 ? 1 / factor : factor;
  const std::string ratio = fmt::format("{:.5g} = {}", factor, factor < 1 ? "1/" : "");
  std::map<std::string, double> settings = inquiry.config();
  for (const ValueId value : inquiry.activations()) {
    const Operation* matmul = inquiry.graph.producer(value);
    if (matmul == nullptr || !matmul->is_matmul() || !inquiry.graph.values[value].feeds_softmax)
      continue;
    settings["(head size)"] =
        static_cast<double>(inquiry.graph.values[matmul->inputs[0]].shape.back());
  }
  for (const auto& [key, setting] : settings) {
    const std::string name = key[0] == '(' ? "head size" : key;
    const bool relevant = key[0] == '(' || key.find("scal") != std::string::npos ||
                          key.find("multiplier") != std::string::npos ||
                          key.ends_with("hidden_size") || key.ends_with("d_model") ||
                          key.ends_with("head_dim");
    if (!relevant || setting <= 0 || setting == 1) continue;
    if (near(size, std::sqrt(setting))) return fmt::format("{}sqrt({} {:g})", ratio, name, setting);
    if (near(size, setting) || near(size, 1 / setting))
      return fmt::format("{:.5g} follows from {} {:g}", factor, name, setting);
  }
  return "";
}

Hypothesis describe(const Inquiry& inquiry, ValueId value, double factor, Change change) {
  Hypothesis result{.change = std::move(change),
                    .repair = "that factor",
                    .parameters = {{"factor", {factor}}},
                    .ops = {"Mul", "Div"},
                    .fitted = true};
  const bool scores =
      inquiry.graph.values[value].feeds_softmax && inquiry.graph.values[value].shape.size() > 2;
  const char* subject = scores ? "attention scores are" : "values are";
  result.summary = fmt::format("{} multiplied by {:.6g}", subject, factor);
  if (factor > 1.2) result.summary = fmt::format("{} {:.4g} times too large", subject, factor);
  if (factor > 0 && factor < 0.8)
    result.summary = fmt::format("{} {:.4g} times too small", subject, 1 / factor);
  result.explanation = recognise(inquiry, factor);
  for (const int index : inquiry.operations()) {
    const Operation& operation = inquiry.operation(index);
    const auto number = operation.is({"mul", "div"}) ? operation.number("other") : std::nullopt;
    if (!number) continue;
    const double applied = operation.name == "mul" ? *number : 1 / *number;
    result.operation = index;
    const char* fate = near(factor, applied) ? "is applied twice" : "is missing";
    if (!near(factor, applied) && !near(factor, 1 / applied)) continue;
    if (!result.explanation.empty()) result.explanation += ", so ";
    result.explanation += fmt::format("the scale of {:.4g} {}", applied, fate);
    break;
  }
  if (result.explanation.empty())
    result.explanation = fmt::format("one factor, {:.6g}, explains all of the error", factor);
  if (result.operation < 0 && (inquiry.makes(value) || !inquiry.graph.is_activation(value)))
    result.operation = inquiry.graph.values[value].producer;
  return result;
}

}  // namespace

void suspect_scale(Inquiry& inquiry, const Propose& propose) {
  std::size_t tried = 0;
  std::vector<ValueId> places = inquiry.activations();
  // Rows that are looked up by position or type, and added to the signal, depend on no input.
  for (const int index : inquiry.found.operations) {
    if (inquiry.operation(index).is({"embedding"}))
      add_new(places, inquiry.operation(index).outputs);
  }
  for (const ValueId value : places) {
    const bool moved = value != inquiry.target && inquiry.makes(value) &&
                       inquiry.graph.producer(value)->is_data_movement();
    if (moved || inquiry.patterns.inner.contains(value) ||
        !is_float(inquiry.graph.values[value].dtype))
      continue;
    if (++tried > kMostScaledPlaces) return;
    const auto scaled = [&](double factor) {
      return inquiry.mapped(value, value, [&](double x) { return x * factor; });
    };
    const bool direct = value == inquiry.target;
    const auto factor = inquiry.fit(
        "scale", scaled,
        direct ? std::vector{1.0, 2.0} : std::vector{1.0, 1.1, 0.5, 0.15, 2.5, 6.0, 12.0});
    if (factor && *factor != 0 && propose(describe(inquiry, value, *factor, scaled(*factor))))
      return;
  }
}

// A norm taken over the wrong group of channels gives each row a factor of its own.
void suspect_scale_by_token(Inquiry& inquiry, const Propose& propose) {
  const std::int64_t width = inquiry.shape.empty() ? 0 : inquiry.shape.back();
  if (width < 8) return;
  std::vector<float> scaled = inquiry.expected.copy();
  for (std::int64_t start = 0; start < inquiry.expected.size(); start += width) {
    double dot = 0;
    double norm = 0;
    for (std::int64_t i = start; i < start + width; i += 2) {
      dot += inquiry.counts(i) ? static_cast<double>(inquiry.expected[i]) * inquiry.actual[i] : 0;
      norm +=
          inquiry.counts(i) ? static_cast<double>(inquiry.expected[i]) * inquiry.expected[i] : 0;
    }
    for (std::int64_t i = start; norm > 0 && i < start + width; ++i)
      scaled[i] *= static_cast<float>(dot / norm);
  }
  propose({.change = Inquiry::replacing(inquiry.target, inquiry.shape, std::move(scaled)),
           .summary = "each row has a wrong factor of its own",
           .explanation =
               "that is what normalising over other channels, or by another statistic, would do",
           .repair = "a factor for each row",
           .ops = {"Div", "Mul"},
           .fitted = true,
           .untested = true});
}

}  // namespace driftline
