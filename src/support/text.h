// Small text helpers for messages and reports.
#pragma once
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace driftline {

// Spells out control characters and invalid UTF-8, so that text from a file cannot drive a
// terminal.
std::string printable(std::string_view text);

bool is_utf8(std::string_view text);

// "1 fault", "2,002 tensors".
std::string counted(std::int64_t count, std::string_view noun);

// "3.1e-1": an error, to two digits.
std::string scientific(double value);

// "651 MB".
std::string byte_size(std::int64_t bytes);

// "12.3 ms", from seconds.
std::string duration(double seconds);

// "a, b, c and 4 more".
std::string listed(std::span<const std::string> items, std::size_t most = 4);

// Makes the names of two layers, or two messages with other figures, equal.
std::string without_digits(std::string text);

std::string lower_case(std::string_view text);

// Whether `inner` is the module `outer` or one inside it. False if `outer` is empty.
bool is_within(std::string_view inner, std::string_view outer);

// Whether the pattern names that module or one around it, that node or weight, or (as digits
// alone) the number of its layer. `*`, `?` and `[...]` work as in file names.
bool pattern_matches(const std::string& pattern, const std::string& name);

}  // namespace driftline
