// Tells the user, on standard error, what a long step is doing.
#pragma once
#include <string_view>

namespace driftline {

// Progress is off until this is called, so the library is silent by default.
void enable_progress();

// On a terminal, rewrites one status line. Elsewhere, prints a line at most every ten seconds.
// `fraction` is the share done, or negative when that is unknown.
void show_progress(std::string_view step, double fraction = -1);

// Erases the status line; call it before printing anything else.
void clear_progress();

}  // namespace driftline
