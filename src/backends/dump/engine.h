// An engine that plays back what another one dumped. See docs/dumps.md.
#pragma once

#include "engine/table.h"

namespace driftline {

bool is_dump(const std::filesystem::path& candidate);
std::unique_ptr<Engine> open_dump(const Launch& launch);

}  // namespace driftline
