// A GGUF file in the user's llama.cpp.
#pragma once

#include "engine/table.h"

namespace driftline {

std::unique_ptr<Engine> open_llama_cpp(const Launch& launch);

}  // namespace driftline
