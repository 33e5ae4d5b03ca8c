// Writes a failing subgraph as ONNX test data, with a script that needs no driftline.
#pragma once
#include <filesystem>
#include <string>

#include "backends/onnxruntime/crash.h"
#include "engine/stepper.h"
#include "verdict/evidence.h"

namespace driftline {

// Throws Error unless `folder` is absent or empty, or holds an earlier reproducer and nothing else.
void require_reproducer_folder(const std::filesystem::path& folder);

// Both are atomic, and return a note that says what was written. The script uses the provider and
// the custom operators of `engine`, and fails while the error is above `tolerance` (relative L2).
std::string write_reproducer(const Reproduction& reproduction, const Finding& fault,
                             double tolerance, bool optimize, const Ort& engine,
                             const std::filesystem::path& folder);

// This script fails while the engine crashes, hangs or gives an error. `crash` has an excerpt.
std::string write_reproducer(const Crash& crash, const Ort& engine,
                             const std::filesystem::path& folder);

}  // namespace driftline
