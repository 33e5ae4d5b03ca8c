// Terminal forms that are not part of the library's public face.
#pragma once
#include <span>
#include <string>

#include "driftline/error.h"
#include "driftline/report.h"

namespace driftline {

std::string render_error(const Error& error, bool colour);

// Where the nodes ran: a few lines for each graph, escaped.
std::string render_placements(std::span<const Placement> placements);

// Whether that descriptor is a terminal, and NO_COLOR and TERM allow colour.
bool wants_colour(int descriptor);

}  // namespace driftline
