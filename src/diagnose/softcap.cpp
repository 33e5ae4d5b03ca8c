// softcap: cap * tanh(x / cap) is missing, has another cap, or should not be there.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "diagnose/inquiry.h"

namespace driftline {
namespace {

bool try_cap(Inquiry& inquiry, const Propose& propose, const Curve& curve) {
  const int index = curve.cap > 0 ? inquiry.graph.values[curve.out].producer : -1;
  const std::string expected = curve.cap > 0
                                   ? fmt::format("the reference caps at {:g}{}", curve.cap,
                                                 inquiry.config_note(curve.cap, "cap"))
                                   : "the reference has no cap here";
  if (curve.cap > 0 && propose({Change().with(curve.out, inquiry.value(curve.in)),
                                "the soft cap is missing",
                                expected,
                                "no cap",
                                {{"expected", {curve.cap}}},
                                index})) {
    return true;
  }
  const auto capped = [&](double cap) {
    return inquiry.mapped(curve.in, curve.out,
                          [&](double x) { return x <= kMaskFill ? x : cap * std::tanh(x / cap); });
  };
  const auto cap = inquiry.fit("cap", capped, {1, 2, 5, 10, 20, 30, 50, 100, 200});
  return cap && propose({.change = capped(*cap),
                         .summary = fmt::format("values are soft-capped at {:.4g}", std::abs(*cap)),
                         .explanation = expected,
                         .repair = "that cap",
                         .parameters = {{"cap", {std::abs(*cap)}}},
                         .operation = index,
                         .ops = {"Tanh"},
                         .fitted = true});
}

}  // namespace

void suspect_softcap(Inquiry& inquiry, const Propose& propose) {
  bool has_cap = false;
  for (const Curve& curve : inquiry.patterns.curves) {
    if (curve.cap == 0 || !inquiry.makes(curve.out)) continue;
    has_cap = true;
    if (try_cap(inquiry, propose, curve)) return;
  }
  const bool may_cap = std::ranges::any_of(inquiry.found.nodes, [&](int index) {
    return inquiry.flow.node(index).op == "Tanh" ||
           inquiry.flow.node(index).attribute("softcap") != nullptr;
  });
  for (const ValueId value : inquiry.activations()) {
    const bool cappable = inquiry.graph.values[value].feeds_softmax ||
                          (value == inquiry.target && !inquiry.makes(value));
    if (may_cap && !has_cap && cappable && try_cap(inquiry, propose, {value, value})) return;
  }
}

}  // namespace driftline
