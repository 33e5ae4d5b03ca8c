// The JSON type, declared only: headers include this, sources include <nlohmann/json.hpp> too.
#pragma once
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace driftline {

// Keeps keys in the order written, so reports read top down. Look-ups are linear.
using Json = nlohmann::ordered_json;

// `text` as a JSON string, quotes included. Invalid UTF-8 becomes U+FFFD.
std::string json_text(std::string_view text);

inline constexpr std::size_t kMaxJsonFileBytes = 64'000'000;
inline constexpr int kMaxJsonFileDepth = 64;

// Reads a small file that a user may have edited. Throws Error if it holds anything but an object,
// or is past those limits.
Json read_json_file(const std::filesystem::path& path);

}  // namespace driftline
