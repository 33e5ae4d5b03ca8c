#include "verdict/decide.h"

#include <fmt/format.h>

#include <algorithm>

#include <cmath>
#include "driftline/error.h"
#include "judge/margins.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

// Why the gate cannot be held against these outputs, if it cannot.
std::optional<Error> misfit(const Gate& gate, std::span<const OutputError> outputs) {
  if (has_limits(gate) && outputs.empty()) {
    return Error("--max-error, --max-kl and --min-top1 need an output, and the candidate has none")
        .help("dump the model's outputs too, or leave the gate out");
  }
  if ((gate.max_kl || gate.min_top1) && !contains(outputs, true, &OutputError::logits)) {
    return Error("--max-kl and --min-top1 need an output of logits, and the model has none")
        .help("use --max-error");
  }
  return std::nullopt;
}

// Doubts whatever a pass would need, and the evidence lacks.
void doubt_gaps(Evidence& evidence, const Gate& gate) {
  for (const OutputError& output : evidence.outputs) {
    if (const auto doubt = doubt_values(output)) evidence.doubt(Cause::no_values, *doubt);
    const double error = output.error();
    if (!(error <= kHalfWrong) && !(has_limits(gate) && std::isfinite(error))) {
      evidence.doubt(Cause::noise,
                     fmt::format("no fault found, yet {} is more than half wrong ({}); the "
                                 "precision is too low to tell, so check the fp32 model, or accept "
                                 "this with --max-error",
                                 output.name, scientific(error)));
    } else if (const auto doubt = doubt_float_error(output); doubt && !evidence.rounds) {
      evidence.doubt(Cause::noise, *doubt);
    }
  }
  if (const auto error = misfit(gate, evidence.outputs))
    evidence.doubt(Cause::no_gate, error->what());
  if (!evidence.doubts.empty()) return;
  if (evidence.passes_due > 0)
    evidence.doubt(Cause::not_run, counted(evidence.passes_due, "requested step or input"));
  if (evidence.tensors.value_or(std::ssize(evidence.outputs)) == 0)
    evidence.doubt(Cause::no_values, "nothing of the candidate could be judged");
}

// These doubts name a thing, and are listed. The others are sentences.
bool is_gap(const Finding& doubt) {
  return !doubt.stops && (doubt.cause == Cause::not_run || doubt.cause == Cause::not_judged);
}

std::string sound_operations(const Evidence& evidence) {
  return counted(std::max(evidence.coverage.compared - evidence.blamed, 0L), "operation");
}

std::string are_sound(const Evidence& evidence) {
  const bool one = evidence.coverage.compared - evidence.blamed == 1;
  return sound_operations(evidence) + (one ? " is" : " are") + " within rounding";
}

std::string failing_headline(const Evidence& evidence) {
  std::string text = counted(std::ssize(evidence.faults), "fault") + "; ";
  if (evidence.served) {
    return text + "the server's log-probabilities were judged at " +
           counted(evidence.coverage.compared, "position");
  }
  if (!evidence.tensors) {
    return text + (evidence.doubts.empty() ? "the other " + are_sound(evidence)
                                           : "not everything could be judged");
  }
  text += counted(*evidence.tensors, "tensor") + " within rounding";
  if (evidence.downstream > 0)
    text += fmt::format(", {} downstream not judged", evidence.downstream);
  if (!evidence.clean_streams.empty()) text += "; " + listed(evidence.clean_streams) + " is clean";
  return text;
}

std::string passing_headline(const Evidence& evidence) {
  std::string text = evidence.coverage.compared == 1 ? "no fault; its " : "no fault; all ";
  if (!evidence.allowed.empty()) text = "no fault; the other ";
  text += are_sound(evidence);
  if (evidence.tensors) {
    text = counted(*evidence.tensors, "tensor") + " within rounding, covering " +
           sound_operations(evidence);
  }
  if (evidence.served) {
    text = "no fault; the log-probabilities at " + counted(evidence.coverage.compared, "position") +
           " are within rounding";
  }
  if (evidence.coverage.steps > 0)
    text += ", through " + counted(evidence.coverage.steps, "decode step");
  if (evidence.coverage.trials > 0)
    text += ", and on " + counted(evidence.coverage.trials, "more input");
  if (!evidence.allowed.empty())
    text += "; " + counted(std::ssize(evidence.allowed), "difference") + " allowed";
  for (const OutputError& output : evidence.outputs) {
    if (const auto top1 = output.agreement().top1; top1 && *top1 < kCollapsedAgreement)
      return fmt::format("{}; but top-1 agreement of {} is only {:.0f}%", text, output.name,
                         100 * *top1);
  }
  return text;
}

}  // namespace

Report describe(const Evidence& evidence) {
  Report report{.coverage = evidence.coverage,
                .costs = evidence.costs,
                .warnings = evidence.warnings,
                .notes = evidence.notes,
                .preflight = evidence.preflight,
                .engine = evidence.engine.value_or(""),
                .acceptance = evidence.acceptance,
                .placements = evidence.placements,
                .stages = evidence.stages};
  for (const Finding& fault : evidence.faults) report.faults.push_back(to_fault(fault));
  for (const Finding& meant : evidence.allowed) report.allowed.push_back(to_fault(meant));
  std::vector<std::string> gaps;
  for (const Finding& doubt : evidence.doubts) {
    report.doubts.push_back(to_fault(doubt));
    if (is_gap(doubt)) gaps.push_back(doubt.summary);
    if (!doubt.stops) continue;
    append(gaps, doubt.site.nodes);
    if (!doubt.explanation.empty()) report.notes.push_back(doubt.explanation);
  }
  report.coverage.unmatched.insert(report.coverage.unmatched.begin(), gaps.begin(), gaps.end());
  for (const OutputError& output : evidence.outputs) report.outputs.push_back(output.agreement());
  if (!evidence.charts.empty()) report.charts = std::make_shared<Charts>(evidence.charts);
  return report;
}

Report decide(Evidence evidence, const Gate& gate, std::string command) {
  if (evidence.faults.empty() && evidence.stopped() == nullptr) doubt_gaps(evidence, gate);
  Report report = describe(evidence);
  report.command = std::move(command);
  std::vector<std::string> sentences;
  for (const Finding& doubt : evidence.doubts) {
    if (!is_gap(doubt) && !doubt.stops) sentences.push_back(doubt.summary);
  }
  report.verdict = evidence.faults.empty() ? Verdict::inconclusive : Verdict::fail;
  if (const Finding* stop = evidence.stopped()) {
    report.headline = stop->summary;
  } else if (!evidence.faults.empty()) {
    report.headline = failing_headline(evidence);
  } else if (const auto missed = missed_limit(gate, report.outputs)) {
    report.verdict = Verdict::fail;
    report.headline = "no fault found, but the precision costs too much: " + *missed;
  } else if (evidence.doubts.empty()) {
    report.verdict = Verdict::pass;
    report.headline = passing_headline(evidence);
  } else if (sentences.empty()) {
    report.headline = "no fault found, but not everything could be judged";
  } else {
    report.headline = sentences.front();
    sentences.erase(sentences.begin());
  }
  if (!sentences.empty()) report.warnings.push_back("in doubt: " + listed(sentences, 1));
  return report;
}

void require_gate_applies(const Gate& gate, std::span<const OutputError> outputs) {
  if (std::optional<Error> error = misfit(gate, outputs)) throw std::move(*error);
}

std::optional<std::string> missed_limit(const Gate& gate,
                                        const std::vector<OutputAgreement>& outputs) {
  for (const auto& [name, error, kl, top1, tokens] : outputs) {
    if (gate.max_error && !(error <= *gate.max_error))
      return fmt::format("{} has error {}, over --max-error {:g}", name, scientific(error),
                         *gate.max_error);
    if (gate.max_kl && kl && !(*kl <= *gate.max_kl))
      return fmt::format("{} has KL {}, over --max-kl {:g}", name, scientific(*kl), *gate.max_kl);
    if (gate.min_top1 && top1 && *top1 < *gate.min_top1)
      return fmt::format("{} has top-1 agreement {:.4g}, under --min-top1 {:g}", name, *top1,
                         *gate.min_top1);
  }
  return std::nullopt;
}

}  // namespace driftline
