// Gives a stored weight the reference's values.
#pragma once
#include <optional>

#include "align/weights.h"
#include "engine/observed.h"
#include "repair/facts.h"
#include "verdict/repair.h"

namespace driftline {

// For a weight that is wrong where no pass showed it. Empty if it cannot be written.
std::optional<Repair> repair_weight(Reference& reference, const ObservedGraph& observed,
                                    const onnx::Flow& written, const WeightPair& pair);

// For a graph that cannot be run again, so only the next check tries these. Likeliest first.
// `end` is the candidate's tensor that is wrong.
std::vector<Repair> guess_weight_repairs(Facts& facts, const ObservedGraph& observed,
                                         const WeightMap& weights, const std::string& end,
                                         const Finding& fault);

}  // namespace driftline
