// Makes two dumps of one model pair up although their runs were arranged differently.
#pragma once
#include <string>
#include <vector>

#include "driftline/trace.h"

namespace driftline {

// Renumbers the candidate's steps by the tokens that they were fed, joins ranks if the two runs
// have different numbers of them, and drops Edge-LLM rounds that follow different tokens. Returns
// a line for each thing that it did.
std::vector<std::string> reconcile(Trace& reference, Trace& candidate);

}  // namespace driftline
