// The JSON type, declared only: headers include this, sources include <nlohmann/json.hpp> too.
#pragma once
#include <nlohmann/json_fwd.hpp>

namespace driftline {

// Keeps keys in the order written, so reports read top down. Look-ups are linear.
using Json = nlohmann::ordered_json;

}  // namespace driftline
