// How a graph carries a cache from one pass to the next, read from the graph alone.
#pragma once
#include <map>
#include <string>

#include "graph/flow.h"

namespace driftline::onnx {

// For each input of `step` that may be a cache, the output that would be fed back to it. Ports
// pair by name ("past.0.key" with "present.0.key"), else by the shortest path between them, else
// by order. A name may also pair with an output of `prefill`, which is often the same graph.
std::map<std::string, std::string> link_cache(const Flow& step, const Graph& prefill);

// Whether the name is one that exporters give to a cache that comes out.
bool is_named_as_present(const std::string& output);

struct MaskUse {
  bool counts = false;    // positions are counted along the mask, so padding does not move them
  bool compacts = false;  // only each row's length is taken from it, as GroupQueryAttention does
};
MaskUse mask_use(const Flow& flow);

}  // namespace driftline::onnx
