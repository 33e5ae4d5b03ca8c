// A candidate may be named by its hub id, as OWNER/NAME or OWNER/NAME:path/in/repository.
#pragma once
#include <filesystem>

namespace driftline {

// Fetches such a candidate, and gives its place in the hub's cache. Any other is given back.
std::filesystem::path local_candidate(const std::filesystem::path& candidate);

}  // namespace driftline
