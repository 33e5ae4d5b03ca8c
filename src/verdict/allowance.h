// Differences that the user says are meant. Each is written CAUSE[:MODULE_GLOB].
#pragma once
#include <span>

#include "verdict/finding.h"

namespace driftline {

// Throws Error unless the text names a cause that can be allowed.
void require_allowance(const std::string& text);

// Whether the finding is proven, and an allowance with its cause covers each of its modules.
bool is_allowed(std::span<const std::string> allowances, const Finding& finding);

// A warning for each allowance that covers none of the modules of those findings.
std::vector<std::string> unused_allowances(std::span<const std::string> allowances,
                                           std::span<const Finding> allowed);

}  // namespace driftline
