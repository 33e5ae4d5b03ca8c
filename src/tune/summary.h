// The forms of a search's result.
#pragma once
#include <string>
#include <vector>

#include "tune/tune.h"

namespace driftline {

// The attempts that no other beats on both cost and error, the costliest first.
std::vector<const Attempt*> frontier(const TuneResult& result);

// The attempts, the frontier and the targets not run. Unless `all`, probes share a row, and the
// baseline's record is left out.
std::string summary_terminal(const TuneResult& result, bool all);

std::string summary_markdown(const TuneResult& result);
std::string summary_csv(const TuneResult& result);
std::string summary_html(const TuneResult& result);

// Adds its keys to a report's.
void add_summary(const TuneResult& result, Json& json);

}  // namespace driftline
