// Walks the reference and the candidate side by side, one level at a time.
//
// Each reference operation runs on the candidate's own inputs. If a candidate tensor agrees with
// the result, the two are aligned and the replay goes on from that tensor. If none does, the
// value is unconfirmed: the candidate may have fused or rewritten it, and then a later value
// agrees. When several matmuls in a row stay unconfirmed, there is a fault. We then look for a
// candidate tensor that, fed to a later matmul with weights, reproduces another candidate tensor.
// That cannot happen by chance, so it restores the alignment however gross the fault, and gives the
// Localizer a pair to back up from.
//
// Names and metadata play no part, and neither does a guess: a pass means that a chain of
// reference operations, each within rounding, leads from the inputs to the candidate's outputs.
#pragma once
#include <span>

#include "align/localize.h"
#include "judge/chart_recorder.h"

namespace driftline {

struct OutputPair {
  std::string name;  // the candidate's
  ValueId value = -1;
  // For a cache: gives the candidate's tensor in the form of the reference's, which is the second.
  std::function<Tensor(const Tensor&, const Tensor&)> read;
  int token_axis = -1;  // of a cache, in the candidate
};

struct WalkSummary {
  std::int64_t operations = 0;  // the reference's arithmetic on activations
  std::set<int> confirmed;      // the operations whose own result a candidate tensor agreed with
  ValueId vacuous = -1;         // the first value that is all NaN on both sides
  std::unordered_map<std::string, Pair> matched;  // by name, without their tensors
  std::optional<std::pair<int, std::string>>
      broken;  // the operation it could not get past, and why
};

// Calls `end_of_level` each time tensors are about to be released. A `recorder`, if there is one,
// is shown each pair that agrees.
WalkSummary walk(Alignment& alignment, std::span<const OutputPair> outputs,
                 const DivergenceHandler& handler, const std::function<void()>& end_of_level,
                 ChartRecorder* recorder);

}  // namespace driftline
