#include "compare/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "compare/describe_jump.h"
#include "compare/order.h"
#include "judge/margins.h"
#include "support/text.h"
#include "verdict/decide.h"

namespace driftline {
namespace {

// What the streams showed.
struct Findings {
  Evidence evidence{.rounds = true, .tensors = 0};
  std::set<std::string> precisions;

  double largest_error = 0;
  double largest_explained = 0;

  void incomparable(std::string why) {
    evidence.doubts.push_back(stopping_doubt(Cause::another_model, std::move(why)));
  }
};

// Whether the runs have little in common from their first tensor on, as with another prompt or
// checkpoint.
bool is_unrelated(std::span<const Measurement> stream) {
  const Drift& first = stream.front().drift;
  const auto far_apart = std::ranges::count_if(
      stream, [](const Measurement& measured) { return measured.error > kFarApart; });
  return !stream.front().integers && first.disagreeing == 0 && first.candidate_norm > 0 &&
         std::abs(first.cosine()) < kLeastRelatedCosine && 2 * far_apart > std::ssize(stream) &&
         stream.size() > 1;
}

// Two runs may both hold some NaN, as long as they hold something else too.
OutputError output_error(const Measurement& measured) {
  const Drift& drift = measured.drift;
  OutputError output{label_of(*measured.pair.reference), false, drift.count};
  output.total = {.whole = {std::pow(drift.relative_l2(), 2), 1},
                  .disagreeing = drift.disagreeing,
                  .finite = drift.count - drift.nonfinite};
  if (output.total.finite == 0) output.total.nans = drift.nonfinite;
  return output;
}

void note_pair(const Measurement& measured, const PairResult& judgement, Findings& findings) {
  const Record& record = *measured.pair.reference;
  const auto difference = [&] { return describe_difference(measured); };
  if (record.role == Role::output && measured.fit != Fit::none)
    findings.evidence.outputs.push_back(output_error(measured));
  switch (judgement.status) {
    case Status::agrees:
      ++*findings.evidence.tensors;
      findings.largest_error = std::max(findings.largest_error, measured.error);
      findings.largest_explained = std::max(findings.largest_explained, judgement.explained);
      if (measured.error > kHalfWrong) {
        findings.evidence.doubt(Cause::noise,
                                fmt::format("{} is more than half wrong ({}), with no one jump",
                                            label_of(record), difference()));
      }
      break;
    case Status::doubtful:
      findings.evidence.doubt(Cause::noise, fmt::format("{} ({}): {}", label_of(record),
                                                        difference(), judgement.doubt));
      break;
    case Status::other_input:
      findings.incomparable(
          fmt::format("the runs had different inputs: {} ({})", label_of(record), difference()));
      break;
    case Status::bridged:
      findings.evidence.coverage.unmatched.push_back(
          fmt::format("{} ({} in a span whose ends agree)", label_of(record), difference()));
      break;
    case Status::downstream:
      ++findings.evidence.downstream;
      break;
    case Status::fault:
      break;
  }
}

void judge(std::span<const Measurement> stream, const CompareOptions& options,
           TraceComparison& comparison, Findings& findings) {
  const DType arithmetic = options.precision.value_or(arithmetic_of(stream));
  const std::vector<PairResult> judgements = judge_stream(stream, options.precision);
  Evidence& evidence = findings.evidence;
  const Measurement* last_agreeing = nullptr;
  for (std::size_t i = 0; i < stream.size(); ++i) {
    note_pair(stream[i], judgements[i], findings);
    if (stream[i].fit != Fit::none) ++evidence.coverage.compared;
    if (judgements[i].rounding > 0) findings.precisions.insert(precision_name(arithmetic));
    if (judgements[i].status == Status::agrees) last_agreeing = &stream[i];
    if (judgements[i].status != Status::fault) continue;
    if (i == 0 && is_unrelated(stream)) {
      findings.incomparable(
          "the runs differ grossly from the first tensor on; check that inputs and weights match");
    } else {
      evidence.faults.push_back(describe_jump(stream[i], judgements[i], last_agreeing, arithmetic));
    }
  }
  comparison.results.insert(comparison.results.end(), judgements.begin(), judgements.end());
}

bool has_streams(const Trace& trace) {
  return std::ranges::any_of(trace.records, [](const Record& r) { return !r.stream.empty(); });
}

void check_coverage(const Trace& reference, const Trace& candidate, const Pairing& pairing,
                    Findings& findings) {
  const bool leftovers = !pairing.reference_only.empty() || !pairing.candidate_only.empty();
  const bool substance = std::ranges::any_of(pairing.pairs, [&](const RecordPair& pair) {
    return pair.reference->tensor.size() > 0 && !(leftovers && is_input(*pair.reference));
  });
  if (pairing.pairs.empty() && has_streams(reference) != has_streams(candidate)) {
    findings.incomparable(fmt::format(
        "only the {} is split into streams; name the folder of one, such as its target/",
        has_streams(reference) ? "reference" : "candidate"));
  } else if (!substance) {
    findings.incomparable("the runs have no computed values in common");
  }
  if (pairing.loose_end != nullptr) {
    findings.evidence.doubt(
        Cause::unaligned,
        fmt::format("nothing pairs from {} on, though both runs continue; a fault may start there",
                    label_of(*pairing.loose_end)));
  }
  for (const Record* record : pairing.reference_only) {
    if (record->role != Role::output) continue;
    findings.evidence.doubt(Cause::unaligned,
                            fmt::format("the candidate lacks output {}", label_of(*record)));
  }
  const std::set<std::string> unread(reference.skipped.begin(), reference.skipped.end());
  for (const std::string& entry : candidate.skipped) {
    if (unread.contains(entry))
      findings.evidence.doubt(Cause::unaligned, "neither side can be read for " + entry);
  }
}

void list_unmatched(const Trace& trace, const std::vector<const Record*>& records,
                    std::string_view side, Evidence& evidence) {
  for (const Record* record : records) {
    evidence.coverage.unmatched.push_back(
        fmt::format("{} (only in the {})", label_of(*record), side));
  }
  for (const std::string& entry : trace.skipped) evidence.coverage.unmatched.push_back(entry);
}

// There are no operations to count, so two headlines are worded here.
Report conclude(const Findings& findings) {
  Evidence evidence = findings.evidence;
  if (evidence.stopped() != nullptr) evidence.faults.clear();
  Report report = decide(evidence, {}, "compare");
  const std::string agreeing = counted(*evidence.tensors, "tensor");
  if (report.verdict == Verdict::fail) {
    report.headline = fmt::format("{}; {} in agreement before, {} downstream not judged",
                                  counted(std::ssize(report.faults), "fault"), agreeing,
                                  counted(evidence.downstream, "tensor"));
  } else if (report.verdict == Verdict::pass) {
    report.headline =
        findings.largest_error == 0
            ? agreeing + " compared; no difference"
            : fmt::format("{} compared; rounding explains every difference (the largest is {})",
                          agreeing, scientific(findings.largest_error));
  }
  return report;
}

void add_notes(const Findings& findings, bool ordered, bool declared, TraceComparison& comparison) {
  Report& report = comparison.report;
  std::vector<std::string> nonfinite;
  for (const Measurement& measured : comparison.measurements) {
    if (measured.drift.nonfinite > measured.drift.disagreeing) {
      nonfinite.push_back(label_of(*measured.pair.reference));
    }
  }
  if (!nonfinite.empty()) {
    report.warnings.push_back("both runs hold NaN or infinity in " + listed(nonfinite, 2));
  }
  const auto bridged = std::ranges::count(comparison.results, Status::bridged, &PairResult::status);
  if (bridged > 0 && report.verdict == Verdict::pass) {
    report.warnings.push_back(fmt::format(
        "the runs differ in {} inside spans whose ends agree; --all marks each as bridged",
        counted(bridged, "tensor")));
  }
  if (findings.evidence.stopped() != nullptr) return;
  if (!ordered && report.verdict != Verdict::pass && comparison.measurements.size() > 1) {
    report.notes.emplace_back("neither dump keeps execution order; it was guessed from the names");
  }
  if (report.verdict == Verdict::pass && findings.largest_error > 0) {
    const std::vector<std::string> names(findings.precisions.begin(), findings.precisions.end());
    report.notes.push_back(
        fmt::format("judged as {} arithmetic ({}); a fault below {} could go unseen", listed(names),
                    declared ? "declared" : "inferred", scientific(findings.largest_explained)));
  }
  report.notes.emplace_back(
      "this is weaker evidence than `driftline check`, which replays each operation");
}

}  // namespace

TraceComparison compare_traces(const Trace& reference, const Trace& candidate,
                               const CompareOptions& options) {
  const Pairing pairing = pair_records(reference, candidate);
  TraceComparison comparison{.measurements = measure_pairs(pairing.pairs, options.threads)};
  Findings findings;
  for (std::span<const Measurement> rest = comparison.measurements; !rest.empty();) {
    const auto end = std::ranges::find_if(rest, [&](const Measurement& measured) {
      return measured.pair.reference->stream != rest.front().pair.reference->stream;
    });
    judge({rest.begin(), end}, options, comparison, findings);
    rest = {end, rest.end()};
  }
  check_coverage(reference, candidate, pairing, findings);
  list_unmatched(reference, pairing.reference_only, "reference", findings.evidence);
  list_unmatched(candidate, pairing.candidate_only, "candidate", findings.evidence);
  comparison.report = conclude(findings);
  add_notes(findings, reference.ordered || candidate.ordered, options.precision.has_value(),
            comparison);
  return comparison;
}

}  // namespace driftline
