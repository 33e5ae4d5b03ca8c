// activation: another nonlinearity, or none.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include <array>
#include "diagnose/inquiry.h"
#include "support/lists.h"

namespace driftline {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return x > 20 ? x : std::log1p(std::exp(x)); }

struct Function {
  const char* name;
  double (*apply)(double);
};

constexpr auto kFunctions = std::to_array<Function>({
    {"the identity", [](double x) { return x; }},
    {"ReLU", [](double x) { return std::max(x, 0.0); }},
    {"GELU (erf)", [](double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; }},
    {"GELU (tanh)",
     [](double x) {
       return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x)))) /
              2;
     }},
    {"quick GELU", [](double x) { return x * sigmoid(1.702 * x); }},
    {"SiLU", [](double x) { return x * sigmoid(x); }},
    {"sigmoid", sigmoid},
    {"tanh", [](double x) { return std::tanh(x); }},
    {"ReLU6", [](double x) { return std::clamp(x, 0.0, 6.0); }},
    {"squared ReLU", [](double x) { return x > 0 ? x * x : 0; }},
    {"ELU", [](double x) { return x > 0 ? x : std::expm1(x); }},
    {"SELU",
     [](double x) {
       return 1.0507009873554805 * (x > 0 ? x : 1.6732632423543772 * std::expm1(x));
     }},
    {"softplus", softplus},
    {"softsign", [](double x) { return x / (1 + std::abs(x)); }},
    {"Mish", [](double x) { return x * std::tanh(softplus(x)); }},
    {"hard swish", [](double x) { return x * std::clamp((x / 6) + 0.5, 0.0, 1.0); }},
    {"hard sigmoid", [](double x) { return std::clamp((x / 6) + 0.5, 0.0, 1.0); }},
    {"ONNX's hard sigmoid", [](double x) { return std::clamp((x / 5) + 0.5, 0.0, 1.0); }},
    {"x * tanh(x)", [](double x) { return x * std::tanh(x); }},
    {"x * ReLU(x)", [](double x) { return x * std::max(x, 0.0); }},
});

const std::vector<std::string> kActivationOperators{
    "Gelu",     "FastGelu", "BiasGelu",  "QuickGelu",   "Relu", "LeakyRelu",
    "Erf",      "Tanh",     "Sigmoid",   "Elu",         "Selu", "Softplus",
    "Softsign", "Mish",     "HardSwish", "HardSigmoid", "Clip"};

// The known function that the reference's curve is, by its values.
std::string name_of(Inquiry& inquiry, const Curve& curve) {
  const Tensor in = inquiry.value(curve.in);
  const Tensor out = inquiry.value(curve.out);
  for (const Function& function : kFunctions) {
    const auto fits = [&](std::int64_t i) {
      return std::abs(function.apply(in.at(i)) - out.at(i)) <= 1e-6 * (1 + std::abs(in.at(i)));
    };
    if (std::ranges::all_of(sample_positions(in.size(), 512), fits)) return function.name;
  }
  const Operation& last = *inquiry.graph.producer(curve.out);
  const auto slope = last.number("negative_slope");
  return slope ? fmt::format("leaky ReLU with slope {:.3g}", *slope) : last.name;
}

// Far from zero, several functions agree to within rounding; the closest is the one to name.
bool try_curve(Inquiry& inquiry, const Propose& propose, const Curve& curve) {
  const std::string expected = curve.in == curve.out ? "none" : name_of(inquiry, curve);
  const auto hypothesis = [&](const std::string& name, Change change) {
    return Hypothesis{
        .change = std::move(change),
        .summary = name == expected
                       ? "the two compute " + name + " to other accuracies"
                       : fmt::format("the activation is {}, and should be {}", name, expected),
        .explanation = "it gives the candidate's values from the same inputs",
        .repair = name + " in its place",
        .operation = curve.in == curve.out ? -1 : inquiry.graph.values[curve.out].producer,
        .ops = kActivationOperators,
        // If the very same function holds, it is the reference's kernel that rounds coarsely.
        .acquits = name == expected};
  };
  const Function* best = nullptr;
  double least = inquiry.found.agreement.error;
  for (const Function& function : kFunctions) {
    const double error = inquiry.error_with(inquiry.mapped(curve.in, curve.out, function.apply));
    if (error < 0.9 * least) std::tie(best, least) = std::pair(&function, error);
  }
  if (best != nullptr &&
      propose(hypothesis(best->name, inquiry.mapped(curve.in, curve.out, best->apply))))
    return true;
  const auto leaky = [&](double slope) {
    return inquiry.mapped(curve.in, curve.out, [&](double x) { return x > 0 ? x : slope * x; });
  };
  const auto slope = inquiry.fit("slope", leaky, {0.01, 0.2});
  if (!slope) return false;
  Hypothesis fitted =
      hypothesis(fmt::format("leaky ReLU with slope {:.4g}", *slope), leaky(*slope));
  fitted.parameters = {{"slope", {*slope}}};
  fitted.fitted = true;
  return propose(fitted);
}

}  // namespace

void suspect_activation(Inquiry& inquiry, const Propose& propose) {
  for (const Curve& curve : inquiry.patterns.curves) {
    if (curve.cap == 0 && inquiry.makes(curve.out) && try_curve(inquiry, propose, curve)) return;
  }
  const bool has_one = std::ranges::any_of(inquiry.found.nodes, [&](int index) {
    return contains(kActivationOperators, inquiry.flow.node(index).op);
  });
  if (has_one) try_curve(inquiry, propose, {inquiry.target, inquiry.target});
}

}  // namespace driftline
