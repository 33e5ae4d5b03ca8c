// Opens any stored run. The format is told from the content, never from the file's name.
#pragma once
#include <filesystem>
#include <vector>

#include "driftline/trace.h"

namespace driftline {

// Tensors stay mapped where the format allows, and keep their file open. Runs no code from the
// file. Throws Error if it is missing, damaged or of no known format.
Trace open_trace(const std::filesystem::path& path);

// Whether open_trace is the one to read `path`: it is a dump, though perhaps a damaged one.
bool holds_run(const std::filesystem::path& path);

// What open_trace reads for `path`: the whole folder if it is a trace's manifest, else `path`.
std::filesystem::path run_path(const std::filesystem::path& path);

// The tensors of one run of a model, in stored order: the first step of the file, and only its
// inputs if it marks any. Throws Error as open_trace does, and if an entry is no tensor.
std::vector<NamedTensor> read_tensors(const std::filesystem::path& path);

}  // namespace driftline
