#include "driftline/trace.h"

namespace driftline {

std::string_view role_name(Role role) {
  if (role == Role::input) return "input";
  return role == Role::output ? "output" : "intermediate";
}

bool is_sorted_by_name(const std::vector<Record>& records) {
  bool any = false;
  for (std::size_t i = 1; i < records.size(); ++i) {
    const Record& before = records[i - 1];
    const Record& after = records[i];
    if (before.stream != after.stream || before.step != after.step || before.rank != after.rank) {
      continue;
    }
    if (after.name < before.name) return false;
    any = true;
  }
  return any;
}

}  // namespace driftline
