// Puts what a check found into a report, and reaches the verdict.
#pragma once
#include "check/port.h"
#include "check/probe.h"

namespace driftline {

struct Evidence {
  const ReferenceGraph& graph;
  const onnx::Model& candidate;  // the graph whose names `port` and `probe` use
  const WeightMap& weights;
  const PortResult& port;
  const Probe& probe;
};

// Whether most of the reference's matrices are missing from the candidate.
bool is_another_checkpoint(const WeightMap& weights);
void report_another_checkpoint(const ReferenceGraph& graph, const WeightMap& weights,
                               Report& report);
// For when no pass could be run. The candidate may be a small part, so one faithful weight will do.
bool report_if_no_weight_is_held(Reference& reference, const onnx::Model& model,
                                 const std::vector<onnx::StoredWeight>& stored, Report& report);

// Says why, if the reference's pass is unfit to be compared; empty if it is fit.
std::string why_not_judged(Reference& reference, const Outputs& outputs);

// Adds one pass's faults, costs and coverage. Faults that are in `blamed` are left out.
void conclude(const Evidence& evidence, Blamed& blamed, Judged& judged);

// Appends the lists of `more`, less what `report` already has.
void merge_into(Report& report, const Report& more);

// Sets the verdict, and the headline unless there is one.
void decide(Judged& judged, const Gate& gate);

// Whether a config key is a length at which a model starts to behave otherwise.
bool is_length_switch(std::string_view key);

// The limits in the config that `tokens` do not reach.
std::vector<std::string> unreached_limits(const std::map<std::string, double>& config,
                                          const PreparedInputs& inputs, std::int64_t tokens);

}  // namespace driftline
