// Recovers execution order for dumps whose writer sorted the tensors by name.
#pragma once
#include <vector>

#include "driftline/trace.h"

namespace driftline {

// Whether the record is marked as an input, or has a name that only model inputs have.
bool is_input(const Record& record);

// The trace's records with inputs first. If the trace is not ordered, the rest follow a guess from
// their names: embeddings, then numbered layers (attention before MLP, parts before the whole),
// then heads.
std::vector<const Record*> in_execution_order(const Trace& trace);

}  // namespace driftline
