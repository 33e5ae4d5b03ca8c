// The folder as the real runtime is given it.
#pragma once
#include "backends/onnxruntime/ort.h"
#include "pipeline/folder.h"

namespace driftline {

// A folder is untrusted, and its config can make the runtime load a library or write a file. So
// the runtime gets a config without those options, with every part on the provider of `settings`.
// If that differs from the folder's own, it is written to `scratch`, among links to the other
// files.
std::filesystem::path runnable_folder(const Folder& folder, const OrtSettings& settings,
                                      const std::filesystem::path& scratch);

}  // namespace driftline
