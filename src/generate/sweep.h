// Tries a text model on many small inputs, smallest first, and stops at the first that fails.
#pragma once
#include "generate/generation.h"

namespace driftline {

inline constexpr int kSweepSteps = 12;  // the most that a sweep decodes after one prompt

// Adds to the generation's evidence. If that already has faults, this finds the smallest input that
// shows them. `sources` made `first`, the inputs of the first pass.
void sweep(Generation& generation, const InputSources& sources, const PreparedInputs& first);

// The least sweep: one prompt for each remainder of 8, since devices pick kernels by alignment. It
// does nothing after a fault, or where lengths are fixed.
void sweep_remainders(Generation& generation, const InputSources& sources,
                      const PreparedInputs& first);

}  // namespace driftline
