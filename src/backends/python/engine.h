// The adapter for engines that are driven from Python, in a process of their own.
// python/driftline/engines/adapter.py is the other end, with a file beside it for each engine.
#pragma once

#include "engine/table.h"

namespace driftline {

// `module` is that file's name, without its ending.
std::unique_ptr<Engine> open_python(const Launch& launch, const std::string& module);

}  // namespace driftline
