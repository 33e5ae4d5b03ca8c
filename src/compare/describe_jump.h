// Puts a jump into words, with the cause that its statistics suggest.
#pragma once
#include <string>

#include "compare/first_jump.h"
#include "verdict/evidence.h"

namespace driftline {

// "fp32", "bf16", ...
std::string precision_name(DType dtype);

// How the pair differs, in a few words: "3 of 128 integers differ".
std::string describe_difference(const Measurement& measured);

// `last_agreeing` is null or earlier in the same array. Nothing is rerun, so the cause is never
// proven.
Finding describe_jump(const Measurement& measured, const PairResult& result,
                      const Measurement* last_agreeing, DType arithmetic);

}  // namespace driftline
