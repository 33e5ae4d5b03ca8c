// Forms of an operator that only a GPU's kernel takes, or that hide the cache from a check.
#pragma once
#include <string>
#include <vector>

#include "graph/model.h"

namespace driftline::onnx {

// Whether the CPU has no kernel for one of its nodes, or would misread its weights.
bool has_device_forms(const Model& model);

// Rewrites those into nodes that it has, with the same results. Returns a
// phrase for each kind that it found. Throws Error if a prepacked weight's layout is not known.
std::vector<std::string> lower_device_forms(Model& model);

// Has each attention whose cache holds only its window keep every row instead; it still attends to
// the window alone. False if there was none.
bool keep_whole_caches(Model& model);

}  // namespace driftline::onnx
