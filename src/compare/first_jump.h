// Finds where error first jumps beyond what incoming error and rounding explain.
//
// A dump has no graph, so any earlier tensor may feed a later one: the incoming error is the
// largest so far. In an fp16 run, where a rounding step is 4.9e-4:
//
//   tensor     error    explained = 3 x incoming + 4 steps
//   layers.0   6.0e-4   2.0e-3    agrees
//   layers.1   9.0e-4   3.8e-3    agrees
//   layers.2   2.1e-1   4.7e-3    over 3 times that: the fault
//   layers.3   3.4e-1             downstream, not judged
//
// Between 1 and 3 times the explained error, a jump is only a doubt.
#pragma once
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "compare/measure.h"

namespace driftline {

enum class Status : std::uint8_t {
  agrees,
  bridged,     // differs, but the span around it agrees: a rewrite, or a wrong pairing
  doubtful,    // neither explained nor clearly wrong
  fault,       // the first clear jump
  downstream,  // follows the fault, or a differing input
  other_input,
};

std::string_view status_name(Status status);

struct PairResult {
  Status status = Status::downstream;
  double incoming = 0;
  double rounding = 0;     // the part of `explained` that is new rounding
  double explained = 0;    // 0 for integers
  std::string_view doubt;  // why it is doubtful
};

// The precision that a stream computed in: the coarsest of its tensors', fp8 aside, which engines
// store but do not add in.
DType arithmetic_of(std::span<const Measurement> stream);

// One result for each measurement of a stream, which must be in execution order. `declared`
// replaces arithmetic_of().
std::vector<PairResult> judge_stream(std::span<const Measurement> stream,
                                     std::optional<DType> declared);

}  // namespace driftline
