// Reaches the verdict.
//
// A fault or a missed gate fails. A pass is not what is left: it needs finite values judged in
// every output, every gate applied, every pass that was asked for judged, and no doubt.
#pragma once

#include "driftline/check.h"
#include "verdict/evidence.h"

namespace driftline {

// `command` is the report's.
Report decide(Evidence evidence, const Gate& gate, std::string command = "check");

// Everything but the verdict and its headline.
Report describe(const Evidence& evidence);

// Throws Error if the gate is about logits and none of the outputs is, or there is no output. Call
// it before the work starts.
void require_gate_applies(const Gate& gate, std::span<const OutputError> outputs);

// The first limit that an output misses, in words; empty if the gate refuses none.
std::optional<std::string> missed_limit(const Gate& gate,
                                        const std::vector<OutputAgreement>& outputs);

inline bool has_limits(const Gate& gate) { return gate.max_error || gate.max_kl || gate.min_top1; }

}  // namespace driftline
