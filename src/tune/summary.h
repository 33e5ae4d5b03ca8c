// The forms of a search's result.
#pragma once
#include <string>

#include "report/document.h"
#include "tune/tune.h"

namespace driftline {

// The attempts, the frontier and the targets not run. Unless `all`, probes share a row, and the
// baseline's record is left out.
std::string summary_terminal(const TuneResult& result, bool all);

Document summary_document(const TuneResult& result);

// Every attempt in plain numbers: bytes, seconds or items a second.
Table summary_numbers(const TuneResult& result);

// Adds its keys to a report's.
void add_summary(const TuneResult& result, Json& json);

}  // namespace driftline
