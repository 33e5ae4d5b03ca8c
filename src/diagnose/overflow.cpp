// overflow: finite inputs give infinity or NaN. Overflow of a narrow type is found apart from
// the replay, which computes in fp32: see backends/onnxruntime/precision.h.
#include <cmath>

#include "diagnose/inquiry.h"
#include "support/text.h"

namespace driftline {

void suspect_overflow(Inquiry& inquiry, const Propose& propose) {
  std::vector<float> spoiled = inquiry.expected.copy();
  std::int64_t count = 0;
  for (std::int64_t i = 0; i < inquiry.expected.size(); ++i) {
    if (std::isfinite(inquiry.actual[i]) || !std::isfinite(spoiled[i])) continue;
    spoiled[i] = inquiry.actual[i];
    ++count;
  }
  if (count == 0) return;
  propose({.change = Inquiry::replacing(inquiry.target, inquiry.shape, std::move(spoiled)),
           .summary = "infinity or NaN appears in " + counted(count, "value"),
           .explanation = "the inputs are finite, and so is the reference's result",
           .untested = true});
}

}  // namespace driftline
