// The JSON type, declared only: headers include this, sources include <nlohmann/json.hpp> too.
#pragma once
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace driftline {

// Keeps keys in the order written, so reports read top down. Look-ups are linear.
using Json = nlohmann::ordered_json;

// `text` as a JSON string, quotes included. Invalid UTF-8 becomes U+FFFD.
std::string json_text(std::string_view text);

}  // namespace driftline
