// Says where in a tensor an error sits.
#pragma once
#include <string>

#include "diagnose/inquiry.h"

namespace driftline {

// "in [2, 4, 37, 16]: heads 1 and 3; tokens 8 to 36", naming each axis on which a minority of
// the indices holds nearly all of the error.
std::string describe_evidence(const Inquiry& inquiry);

}  // namespace driftline
