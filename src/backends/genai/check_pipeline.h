// Checks a folder of several graphs, or one that onnxruntime-genai runs.
#pragma once

#include "engine/table.h"

namespace driftline {

bool is_pipeline_folder(const std::filesystem::path& candidate);
Evidence check_pipeline(const CheckRequest& request, Reference& reference);

}  // namespace driftline
