// Replays the reference against a graph's structure, and names what is wrong with it.
#pragma once

#include "diagnose/diagnose.h"
#include "pass/graph_pass.h"

namespace driftline {

struct GraphWalk {
  std::vector<Diagnosis> findings;
  std::set<std::string> plain;  // the nodes of those whose span has only plain operators
  std::optional<Reproduction> reproduction;       // of the first finding
  Evidence evidence;                              // its doubts, coverage and charts
  TensorMap outputs;                              // of the structure
  std::unordered_map<std::string, Pair> matched;  // by the candidate's names
};

GraphWalk walk_graph(const GraphPass& pass, WeightMap& weights, const KnownConstants& constants);

}  // namespace driftline
