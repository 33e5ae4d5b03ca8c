// What a check concludes from where the nodes ran.
#pragma once
#include <functional>
#include <string>

#include "verdict/evidence.h"

namespace driftline {

// Adds the placement to the evidence, with a fault if the provider took no node, and warnings of
// fallbacks that are likely to hurt. With `strict`, every fallback that works on data is a fault.
// `module_of` gives a node's module.
void judge_placement(const Placement& placement, bool strict,
                     const std::function<std::string(const std::string&)>& module_of,
                     Evidence& evidence);

}  // namespace driftline
