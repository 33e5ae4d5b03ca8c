// A fault in how the graph is computed, found on the candidate's side alone.
#pragma once
#include <optional>
#include <string>

#include "check/reproducer.h"

namespace driftline {

struct EngineFinding {
  Fault fault;         // its module is filled in once the graph is aligned with the reference
  std::string tensor;  // where it shows
  std::optional<Reproduction> reproduction;
};

}  // namespace driftline
