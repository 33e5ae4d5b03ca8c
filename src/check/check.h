#pragma once

#include "driftline/check.h"
#include "verdict/evidence.h"

namespace driftline {

// All of check() but the verdict, and the memory limit.
Evidence gather_evidence(const CheckRequest& request);

}  // namespace driftline
