#include "support/text.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>

namespace driftline {
namespace {

struct Character {
  std::size_t length = 0;  // 0 if the bytes are not UTF-8
  std::uint32_t code = 0;
};

Character first_character(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  if (first < 0x80) return {1, first};
  const auto length = static_cast<std::size_t>(std::countl_one(first));
  if (length < 2 || length > 4 || length > text.size()) return {};
  std::uint32_t code = first & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0U) != 0x80) return {};
    code = (code << 6U) | (next & 0x3fU);
  }
  const bool overlong =
      code < 0x80 || (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  if (overlong || (code >= 0xd800 && code <= 0xdfff) || code > 0x10ffff) return {};
  return {length, code};
}

// Control characters, and those that reorder the text around them.
bool drives_terminal(std::uint32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x202a && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [length, code] = first_character(text);
    const bool harmless = length > 0 && !drives_terminal(code);
    result += harmless ? std::string(text.substr(0, length))
                       : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(harmless ? length : 1);
  }
  return result;
}

bool is_utf8(std::string_view text) {
  while (!text.empty() && first_character(text).length > 0)
    text.remove_prefix(first_character(text).length);
  return text.empty();
}

std::string counted(std::int64_t count, std::string_view noun) {
  std::string digits = std::to_string(count);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return fmt::format("{} {}{}", digits, noun, count == 1 ? "" : "s");
}

std::string scientific(double value) {
  if (value == 0 || !std::isfinite(value)) return fmt::format("{}", value);
  const std::string text = fmt::format("{:.1e}", value);
  const std::size_t mark = text.find('e') + 1;
  return text.substr(0, mark) + std::to_string(std::stoi(text.substr(mark)));
}

std::string byte_size(std::int64_t bytes) {
  if (bytes < 1000) return counted(bytes, "byte");
  auto value = static_cast<double>(bytes) / 1000;
  std::string_view prefixes = "kMGTPE";
  for (; value >= 999.5; value /= 1000) prefixes.remove_prefix(1);
  return fmt::format("{:.3g} {}B", value, prefixes[0]);
}

std::string duration(double seconds) {
  if (seconds >= 99.95) return fmt::format("{:.0f} s", seconds);
  if (seconds >= 0.9995) return fmt::format("{:.3g} s", seconds);
  return seconds >= 0.9995e-3 ? fmt::format("{:.3g} ms", seconds * 1e3)
                              : fmt::format("{:.3g} us", seconds * 1e6);
}

std::string listed(std::span<const std::string> items, std::size_t most) {
  std::string text;
  for (std::size_t i = 0; i < std::min(items.size(), most); ++i) {
    if (i > 0) text += i + 1 == items.size() ? " and " : ", ";
    text += items[i];
  }
  if (items.size() > most) text += fmt::format(" and {} more", items.size() - most);
  return text;
}

std::string without_digits(std::string text) {
  std::erase_if(text, [](char c) { return c >= '0' && c <= '9'; });
  return text;
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

bool is_within(std::string_view inner, std::string_view outer) {
  return !outer.empty() && inner.starts_with(outer) &&
         (inner.size() == outer.size() || inner[outer.size()] == '.');
}

bool pattern_matches(const std::string& pattern, const std::string& name) {
  if (name.empty() || pattern.empty()) return false;
  if (pattern == name) return true;
  const auto is_number = [](std::string_view text) {
    return !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
  };
  // A module's path may lack or add outer wrappers, so a pattern may start at any of its parts.
  for (std::size_t start = 0; start <= name.size();) {
    const std::size_t end = std::min(name.find_first_of("./", start), name.size());
    if (is_number(pattern)) {
      const std::string part = name.substr(start, end - start);
      if (is_number(part)) return part == pattern;
    } else {
      for (const char* inside : {"", "[./#]*"}) {
        if (fnmatch((pattern + inside).c_str(), &name[start], 0) == 0) return true;
      }
    }
    start = end + 1;
  }
  return false;
}

}  // namespace driftline
