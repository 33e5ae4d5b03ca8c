// How a provider rounds, beyond what a graph's types say.
//
// It is measured, and yet the provider cannot set its own floor. A product with a permutation
// matrix must give its operand back, rounded to one of a few known formats; any other result
// counts as fp32, so a wrong kernel gets no room.
#pragma once
#include <string>

#include "backends/onnxruntime/ort.h"
#include "judge/floor.h"

namespace driftline {

// For a report. Empty if it adds nothing to what a graph that `rounds` says itself.
std::string describe(const Arithmetic& arithmetic, bool rounds);

// The coarser of what small products show, and what the provider's options declare. With `halves`,
// the sums of fp16 products are looked at too.
Arithmetic measure_arithmetic(Ort& engine, bool halves);

}  // namespace driftline
