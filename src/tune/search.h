// The search: every precision alone, then mixes of one that passes with a cheaper one that fails.
#pragma once
#include "tune/trials.h"

namespace driftline {

struct SearchOutcome {
  const Attempt* winner = nullptr;
  const Attempt* qualification = nullptr;  // its run on unseen inputs; null if none were left
  Facts not_run;
  bool out_of_time = false;
};

// `baseline` has passed, and wins unless something cheaper beyond noise passes with a margin and
// then passes on inputs that the search never saw.
SearchOutcome search(const TuneRequest& request, Builder& builder, Trials& trials,
                     const Attempt& baseline);

}  // namespace driftline
