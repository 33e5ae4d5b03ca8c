// What ONNX Runtime really executed, from its own profile.
#pragma once
#include <filesystem>
#include <vector>

#include "engine/execution.h"

namespace driftline {

// In the order of their first run; a node that ran again has the time of its last run. Removes
// the file.
std::vector<Kernel> take_profile(const std::filesystem::path& file);

}  // namespace driftline
