// Checks an engine by what it dumped, or a PyTorch port by a recording of it. See docs/dumps.md.
#pragma once
#include "driftline/check.h"

namespace driftline {

// Whether the candidate is file.py:function or a stored run, rather than a model that we run.
// Throws Error if it is not, and the request has options that only those take.
bool is_dump_or_port(const CheckRequest& request);

Report check_dump(const CheckRequest& request);

}  // namespace driftline
