// zeros: part of a tensor was never written, or was cleared.
#include <fmt/format.h>

#include "diagnose/inquiry.h"

namespace driftline {

void suspect_zeros(Inquiry& inquiry, const Propose& propose) {
  std::vector<float> cleared = inquiry.expected.copy();
  std::int64_t lost = 0;
  for (std::int64_t i = 0; i < inquiry.expected.size(); ++i) {
    if (inquiry.actual[i] != 0 || cleared[i] == 0) continue;
    cleared[i] = 0;
    ++lost;
  }
  if (lost == 0) return;
  const double share = static_cast<double>(lost) / static_cast<double>(inquiry.expected.size());
  propose({Inquiry::replacing(inquiry.target, inquiry.shape, std::move(cleared)),
           fmt::format("{:.3g}% of the values are zero", 100 * share),
           "every other value is right",
           "those values cleared",
           {{"share", {share}}}});
}

}  // namespace driftline
