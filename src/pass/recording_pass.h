// Judges passes that were observed as named tensors: a dump, or a live engine's recording.
//
// Each stream's passes are gathered into runs. The reference is recorded on each run, the tensors
// are matched with its values, and a walk goes through them. See docs/dumps.md.
#pragma once

#include "engine/observed.h"
#include "reference/reference.h"

namespace driftline {

// The reference is loaded. `sources` stand in where the recording lacks its inputs. Throws Error if
// the request's gate has no output to apply to.
Evidence judge_recording(Reference& reference, const Recording& recording,
                         const CheckRequest& request, const InputSources& sources);

}  // namespace driftline
