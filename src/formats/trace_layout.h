// What the reader and the writer of our own trace agree on. docs/formats.md describes it.
#pragma once
#include <string_view>

namespace driftline {

inline constexpr std::string_view kManifestName = "manifest.json";
inline constexpr std::string_view kFirstTensorFile = "tensors-00000.safetensors";
inline constexpr std::string_view kTraceFormat = "driftline-trace";
// Rises only when an older reader would misread a trace; new keys leave it alone.
inline constexpr int kTraceVersion = 1;

}  // namespace driftline
