// Tries the runtime's sampler on seeded scores as wide as the whole vocabulary.
#pragma once
#include "backends/genai/genai.h"
#include "driftline/report.h"

namespace driftline {

// Adds a fault if it crashes, refuses its options, or picks a token that they rule out. Where the
// config does not search that way, a wrong pick is a warning. `inputs` start a generation,
// and the `special` tokens must not follow them.
void check_sampler(Genai& runtime, const TensorMap& inputs, const Json& config,
                   std::int64_t vocabulary, Shape special, int seed, Evidence& evidence);

}  // namespace driftline
