// Compares two stored runs. With no live reference nothing can be replayed, so this finds only the
// first fault of each stream, and only one that stands out from the error flowing in.
#pragma once
#include <optional>
#include <vector>

#include "compare/first_jump.h"
#include "driftline/report.h"
#include "driftline/trace.h"

namespace driftline {

struct CompareOptions {
  std::optional<DType> precision;  // the coarser run's arithmetic; inferred if absent
  int threads = 1;
};

// Points into both traces.
struct TraceComparison {
  Report report;
  std::vector<Measurement> measurements;  // by stream, then in execution order
  std::vector<PairResult> results;        // one for each measurement
};

TraceComparison compare_traces(const Trace& reference, const Trace& candidate,
                               const CompareOptions& options);

// Fills the charts of its report. Reads the tensors of a few pairs again.
void chart_comparison(TraceComparison& comparison);

}  // namespace driftline
