// Writes safetensors files. Their reader is declared in readers.h.
#pragma once
#include <filesystem>
#include <span>

#include "driftline/tensor.h"

namespace driftline {

// Writes atomically, widest types first so that every tensor is aligned. The names must be
// distinct, valid UTF-8, and not "__metadata__".
void write_safetensors(const std::filesystem::path& path, std::span<const NamedTensor> tensors);

}  // namespace driftline
