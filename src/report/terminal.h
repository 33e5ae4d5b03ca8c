// Terminal forms that are not part of the library's public face.
#pragma once
#include <string>

#include "driftline/error.h"

namespace driftline {

std::string render_error(const Error& error, bool colour);

// Whether that descriptor is a terminal, and NO_COLOR and TERM allow colour.
bool wants_colour(int descriptor);

}  // namespace driftline
