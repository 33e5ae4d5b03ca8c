#include "driftline/trace.h"

namespace driftline {

std::string_view role_name(Role role) {
  if (role == Role::input) return "input";
  return role == Role::output ? "output" : "intermediate";
}

}  // namespace driftline
