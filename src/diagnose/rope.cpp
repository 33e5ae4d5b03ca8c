// rope: rotary embeddings turn by other angles, or pair other channels.
#include <fmt/format.h>

#include <cmath>

#include "diagnose/rotary.h"

namespace driftline {
namespace {

bool try_fixed_variants(const Rotaries& rotaries, const Propose& propose) {
  const auto times = [](double factor) {
    return [factor](const Turn& turn) { return (factor - 1) * turn.position * turn.frequency; };
  };
  const auto named = [&](const RotaryVariant& variant, const char* summary,
                         const char* explanation) {
    return rotaries.propose(
        propose, variant,
        {.summary = summary, .explanation = explanation, .repair = "that rotation"});
  };
  constexpr const char* kPairing =
      "one side pairs neighbouring channels (interleaved), the other the two halves of a head";
  constexpr const char* kPartial = "a partial rotary factor is applied that the reference lacks";
  return named({.extra_angle = times(0), .amplitude = 1 / rotaries.amplitude()},
               "rotary embedding is missing", "the values are not rotated at all") ||
         named({times(-1)}, "rotary embedding turns the wrong way",
               "the sine has the wrong sign") ||
         named({.other_pairing = true}, "rotary embedding pairs the wrong channels", kPairing) ||
         named({.other_pairing = true, .same_table = true},
               "rotary embedding pairs the wrong channels", kPairing) ||
         named({.part = 2}, "only half of a head's channels are rotated", kPartial) ||
         named({.part = 4}, "only a quarter of a head's channels are rotated", kPartial);
}

bool try_base(Inquiry& inquiry, const Rotaries& rotaries, const Propose& propose, bool scaled) {
  const double expected = rotaries.base();
  const auto variant = [&](double base) {
    RotaryVariant result{[=](const Turn& turn) {
      const double frequency = scaled ? turn.frequency * std::pow(base / expected, -turn.pair)
                                      : std::pow(base, -turn.pair);
      return turn.position * (frequency - turn.frequency);
    }};
    result.amplitude = scaled ? 1 : 1 / rotaries.amplitude();
    return result;
  };
  std::vector<double> starts{expected, 1.05 * expected, 5e4, 5e5};
  for (double base = 10; base < 2e7; base *= std::sqrt(10.0)) starts.push_back(base);
  const auto base =
      inquiry.fit("base", [&](double value) { return rotaries.apply(variant(value)); }, starts);
  if (!base) return false;
  const std::string setting =
      fmt::format("the reference's is {:.5g}{}", expected, inquiry.config_note(expected, "theta"));
  return rotaries.propose(
      propose, variant(*base),
      {.summary = scaled ? fmt::format("the rotary base is {:.5g}", *base)
                         : "the rotary frequency scaling is missing",
       .explanation =
           scaled ? setting
                  : fmt::format("plain frequencies with base {:.5g} give the candidate's values",
                                *base),
       .repair = "that base",
       .parameters = {{"base", {*base}}},
       .fitted = true});
}

bool try_stretch(Inquiry& inquiry, const Rotaries& rotaries, const Propose& propose) {
  const auto variant = [](double factor) {
    return RotaryVariant{
        [=](const Turn& turn) { return (factor - 1) * turn.position * turn.frequency; }};
  };
  const auto factor =
      inquiry.fit("stretch", [&](double value) { return rotaries.apply(variant(value)); },
                  {1, 0.98, 0.9, 1.1, 0.8, 1.25, 2.0 / 3, 1.5, 0.5, 0.25, 0.125, 2, 4, 8});
  return factor && rotaries.propose(
                       propose, variant(*factor),
                       {.summary = fmt::format("rotary angles are multiplied by {:.4g}", *factor),
                        .explanation = "a linear scaling factor is missing or extra" +
                                       inquiry.config_note(*factor, "factor"),
                        .repair = "that factor",
                        .parameters = {{"factor", {*factor}}},
                        .fitted = true});
}

// With no formula that fits, the candidate's own tables can still show that they are the fault.
void try_own_tables(Inquiry& inquiry, const Rotaries& rotaries, const Propose& propose) {
  const Rotation& site = rotaries.sites()[0];
  const std::vector<Inquiry::Operand> tables =
      inquiry.candidate_operands(inquiry.graph.values[site.cos].shape);
  for (const Inquiry::Operand& cos : tables) {
    for (const Inquiry::Operand& sin : tables) {
      if (&cos != &sin &&
          propose({.change = Change().with(site.cos, cos.tensor).with(site.sin, sin.tensor),
                   .summary = "the rotary tables have wrong values",
                   .explanation = "no other base, scaling factor or position gives them",
                   .repair = "the candidate's tables",
                   .operation = inquiry.graph.values[site.out].producer,
                   .node = cos.node,
                   .table = site.cos})) {
        return;
      }
    }
  }
}

}  // namespace

void suspect_rope(Inquiry& inquiry, const Propose& propose) {
  if (const Rotaries done(inquiry, true);
      !done.empty() &&
      done.propose(
          propose, {.amplitude = std::pow(done.amplitude(), -2), .backwards = true},
          {.summary = inquiry.found.only_in_cache ? "keys are cached before their rotation"
                                                  : "values are read before their rotation",
           .explanation = "the rotated ones are right, and are not the ones used here",
           .repair = "the rotation undone"}))
    return;
  const Rotaries rotaries(inquiry);
  if (rotaries.empty() || try_fixed_variants(rotaries, propose) ||
      try_base(inquiry, rotaries, propose, true))
    return;
  if (try_stretch(inquiry, rotaries, propose) || try_base(inquiry, rotaries, propose, false))
    return;
  try_own_tables(inquiry, rotaries, propose);
}

}  // namespace driftline
