// Puts what a check found into a report, and reaches the verdict.
#pragma once
#include "check/port.h"
#include "check/probe.h"

namespace driftline {

struct Evidence {
  const ReferenceGraph& graph;
  const onnx::Model& candidate;  // the graph whose names `port` and `probe` use
  const WeightMap& weights;
  const Outputs& outputs;
  const PortResult& port;
  const Probe& probe;
};

// Whether most of the reference's matrices are missing from the candidate.
bool is_another_checkpoint(const WeightMap& weights);
void report_another_checkpoint(const ReferenceGraph& graph, const WeightMap& weights,
                               Report& report);

// Adds faults, costs and coverage. `report` may already list things that could not be judged.
void conclude(const Evidence& evidence, const Gate& gate, Report& report);

// The limits in the config that inputs of this length do not reach.
std::vector<std::string> unreached_limits(const std::map<std::string, double>& config,
                                          const PreparedInputs& inputs);

}  // namespace driftline
