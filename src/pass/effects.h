// Measures how far each fault alone moves the outputs, by adding its error to the reference's own
// run. The reference takes on a difference that is allowed in the same way.
#pragma once
#include <map>
#include <span>

#include "diagnose/diagnose.h"

namespace driftline {

// The values of the recorded pass that a fault's effect is read from.
struct Ends {
  std::vector<ValueId> outputs;
  std::vector<ValueId> states;  // of the cache, for a fault that reaches nothing else
  std::optional<double> error;  // the outputs' largest, if the candidate computes in fp32
};

// Sets `effect` where it can be known. A fault and its repeats in other layers have one effect.
void measure_effects(Reference& reference, const Ends& ends, std::span<Diagnosis* const> findings);

// Whether a finding is only a kernel that is less exact than the reference's.
bool is_less_exact(const Finding& fault);

// For each finding, whether it is allowed, alone or as the one fault that the report would show.
std::vector<bool> allowed_among(const std::vector<Diagnosis>& findings,
                                std::span<const std::string> allowances,
                                const ReferenceGraph& graph);

// The ends of a reference that has those errors too. Empty if that cannot run.
std::map<ValueId, Tensor> take_on(Reference& reference, const Ends& ends,
                                  const std::vector<Diagnosis>& findings);

}  // namespace driftline
