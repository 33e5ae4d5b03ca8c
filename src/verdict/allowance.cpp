#include "verdict/allowance.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "driftline/error.h"
#include "support/text.h"

namespace driftline {
namespace {

// The others are found outside a pass, where the reference cannot take them on.
bool can_be_allowed(Cause cause) { return cause >= Cause::scale && cause <= Cause::stale; }

Cause cause_of(const std::string& text) {
  return cause_named(lower_case(text.substr(0, text.find(':'))));
}

bool covers(const std::string& text, Cause cause, const std::string& module) {
  const std::size_t colon = text.find(':');
  return cause_of(text) == cause &&
         (colon == std::string::npos || pattern_matches(text.substr(colon + 1), module));
}

}  // namespace

void require_allowance(const std::string& text) {
  if (can_be_allowed(cause_of(text)) && !text.ends_with(':')) return;
  std::vector<std::string_view> names;
  for (int cause = static_cast<int>(Cause::scale); can_be_allowed(Cause(cause)); ++cause)
    names.push_back(cause_name(Cause(cause)));
  throw Error(fmt::format("`{}` cannot be allowed", text))
      .note(fmt::format("the causes are {}", fmt::join(names, ", ")))
      .help("give CAUSE or CAUSE:MODULE_GLOB, as in activation or epsilon:encoder.layer.*");
}

bool is_allowed(std::span<const std::string> allowances, const Finding& finding) {
  return finding.proven &&
         std::ranges::all_of(finding.site.modules, [&](const std::string& module) {
           return std::ranges::any_of(allowances, [&](const std::string& text) {
             return covers(text, finding.cause, module);
           });
         });
}

std::vector<std::string> unused_allowances(std::span<const std::string> allowances,
                                           std::span<const Finding> allowed) {
  std::vector<std::string> warnings;
  for (const std::string& text : allowances) {
    const auto uses = [&](const Finding& finding) {
      return std::ranges::any_of(finding.site.modules, [&](const std::string& module) {
        return covers(text, finding.cause, module);
      });
    };
    if (std::ranges::none_of(allowed, uses))
      warnings.push_back("the allowance `" + text + "` matched no proven difference");
  }
  return warnings;
}

}  // namespace driftline
