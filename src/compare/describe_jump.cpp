#include "compare/describe_jump.h"

#include <fmt/format.h>

#include <cmath>

#include "support/text.h"

namespace driftline {
namespace {

void name_cause(const Measurement& measured, double explained, Finding& fault) {
  const Drift& drift = measured.drift;
  if (drift.disagreeing > 0) {
    const Tensor& reference = measured.pair.reference->tensor;
    if (measure_drift(reference, reference).nonfinite == 0) {
      fault.cause = Cause::overflow;
      fault.explanation = "the reference is finite throughout";
    }
    return;
  }
  if (measured.integers || drift.reference_norm == 0) return;
  if (drift.candidate_norm == 0) {
    fault.cause = Cause::zeros;
    fault.summary = "the candidate is all zeros";
    return;
  }
  if (measured.masked && drift.max_abs > 5e3) {
    fault.cause = Cause::mask;
    fault.summary = "other entries are masked";
    return;
  }
  const double sine = drift.sine();
  constexpr std::int64_t kFewestForAPattern = 8;
  if (drift.count < kFewestForAPattern) return;
  if (sine <= std::min(explained, measured.error / 4) && drift.unequal >= kFewestForAPattern) {
    const double factor = drift.norm_ratio() * drift.cosine();
    fault.cause = Cause::scale;
    fault.summary = fmt::format("values are {:.5g} times the reference's", factor);
    fault.explanation = "one factor explains the whole difference";
    fault.parameters.push_back({"factor", {factor}});
  } else if (sine > 0.5 && std::abs(drift.norm_ratio() - 1) <= std::min(explained, 1e-4)) {
    fault.cause = Cause::layout;
    fault.explanation = "the norm is right, as if the values were permuted or rotated";
  }
}

// A gross fault leaves nothing to pair by value, so the first pair that differs lies downstream of
// it. Returns the reference tensor where matching stopped, or null if the pair itself is the
// likelier place: it was paired by more than value, or is merely scaled.
const Record* unmatched_origin(const Measurement& measured, const Measurement* last_agreeing) {
  const bool own_signature = measured.drift.sine() < measured.error / 4;
  const bool adjacent = last_agreeing != nullptr && last_agreeing + 1 == &measured;
  return measured.pair.basis == PairedBy::value && adjacent && !own_signature
             ? measured.pair.first_unpaired
             : nullptr;
}

}  // namespace

std::string precision_name(DType dtype) {
  const std::string name(dtype_name(dtype));
  return name.starts_with('f') ? "fp" + name.substr(1) : name;
}

std::string describe_difference(const Measurement& measured) {
  const Drift& drift = measured.drift;
  if (measured.fit != Fit::same_shape && measured.pair.basis == PairedBy::name) {
    return describe(measured.pair.reference->tensor) + " against " +
           describe(measured.pair.candidate->tensor);
  }
  if (drift.disagreeing > 0) {
    return fmt::format("NaN or infinity on one side, in {} of {}", drift.disagreeing,
                       counted(drift.count, "element"));
  }
  if (measured.integers) {
    return fmt::format("{} of {} changed", drift.unequal, counted(drift.count, "integer"));
  }
  return "error " + scientific(measured.error);
}

Finding describe_jump(const Measurement& measured, const PairResult& result,
                      const Measurement* last_agreeing, DType arithmetic) {
  const Record& reference = *measured.pair.reference;
  const Record& candidate = *measured.pair.candidate;
  Finding fault;
  const std::string& module = reference.module.empty() ? candidate.module : reference.module;
  fault.site.modules = {module.empty() ? reference.name : module};
  fault.site.node = candidate.name;
  fault.site.nodes = {candidate.node.empty() ? candidate.name : candidate.node};
  fault.site.operation = reference.operation;
  fault.site.step = reference.step;
  if (!reference.stream.empty()) fault.site.stream = reference.stream;
  if (reference.rank != 0) fault.parameters.push_back({"rank", {1.0 * reference.rank}});
  fault.arithmetic =
      (result.incoming > 0 ? "incoming error plus " : "") + precision_name(arithmetic);
  fault.summary = describe_difference(measured);
  if (!measured.integers && std::isfinite(measured.error)) {
    fault.summary = fmt::format("error jumps from {} to {}", scientific(result.incoming),
                                scientific(measured.error));
    fault.error = measured.error;
    fault.floor = result.explained;
  }
  fault.evidence = last_agreeing == nullptr ? "at or before this tensor, the first one compared"
                                            : fmt::format("after {}, the last to agree",
                                                          label_of(*last_agreeing->pair.reference));
  if (const Record* unpaired = unmatched_origin(measured, last_agreeing)) {
    fault.site.modules = {unpaired->module.empty() ? unpaired->name : unpaired->module};
    fault.site.operation = unpaired->operation;
    fault.summary = "values stop matching";
    fault.evidence = fmt::format("from {}, which nothing resembles, to {}, which differs",
                                 label_of(*unpaired), label_of(reference));
  } else {
    name_cause(measured, result.explained, fault);
  }
  if (measured.pair.basis == PairedBy::value && fault.cause == Cause::unknown) {
    fault.evidence += "; paired by value, so an earlier unmatched tensor may hold it";
  }
  if (reference.rank != 0) fault.evidence += fmt::format("; on rank {}", reference.rank);
  return fault;
}

}  // namespace driftline
