// Pairs the tensors that names leave over, by module and by value.
#pragma once
#include <cstddef>
#include <optional>
#include <vector>

#include "compare/pairing.h"

namespace driftline {

struct RecordMatch {
  std::size_t index = 0;  // in Pass::candidate
  PairedBy basis = PairedBy::name;
};

// One stream, step and rank of both runs, each in execution order.
struct Pass {
  std::vector<const Record*> reference;
  std::vector<const Record*> candidate;
  std::vector<std::optional<RecordMatch>> matches;  // one for each reference record
};

// Fills in what it can of the missing matches. One candidate may serve several references, as a
// block's output is also that of its last part.
void match_values(Pass& pass);

}  // namespace driftline
