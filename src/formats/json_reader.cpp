#include "formats/json_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

namespace driftline {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

template <typename Number, typename... Base>
bool parse_whole(std::string_view text, Number& number, Base... base) {
  const char* end = text.data() + text.size();
  const auto [stop, code] = std::from_chars(text.data(), end, number, base...);
  return stop == end && code == std::errc();
}

// Searches window by window, so that a long string does not stay resident.
std::size_t find_quote(std::string_view text, std::size_t from) {
  constexpr std::size_t kWindow = 1 << 20;
  for (; from < text.size(); from += kWindow) {
    const std::string_view window = text.substr(from, kWindow);
    const std::size_t found = window.find('"');
    if (found != std::string_view::npos) return from + found;
    done_reading(window);
  }
  return std::string_view::npos;
}

void append_utf8(std::uint32_t code, std::string& to) {
  const unsigned trailing =
      (code >= 0x80 ? 1 : 0) + (code >= 0x800 ? 1 : 0) + (code >> 16U ? 1 : 0);
  const unsigned lead = trailing == 0 ? 0 : 0xff80U >> trailing;
  to += static_cast<char>(lead | (code >> (6 * trailing)));
  for (unsigned i = trailing; i-- > 0;) to += static_cast<char>(0x80U | ((code >> (6 * i)) & 63U));
}

}  // namespace

JsonReader::JsonReader(ByteReader bytes) : bytes_(std::move(bytes)) {
  if (bytes_.rest().starts_with(kByteOrderMark)) bytes_.take(kByteOrderMark.size(), "the JSON");
}

char JsonReader::peek() {
  const std::string_view rest = bytes_.rest();
  const auto* next = std::ranges::find_if_not(rest, is_space);
  if (next != rest.begin()) bytes_.take(next - rest.begin(), "the JSON");
  return next == rest.end() ? '\0' : *next;
}

bool JsonReader::accept(char wanted) {
  if (peek() != wanted) return false;
  bytes_.take(1, "the JSON");
  return true;
}

void JsonReader::expect(char wanted) {
  if (!accept(wanted)) throw unexpected(quote({&wanted, 1}));
}

Error JsonReader::unexpected(std::string_view wanted) const {
  const std::string_view next = bytes_.rest().substr(0, 16);
  return damaged(next.empty() ? "the JSON is truncated" : "the JSON is not as its format requires")
      .note(fmt::format("expected {}; found {}", wanted, next.empty() ? "the end" : quote(next)));
}

void JsonReader::sequence(char open, char close, const std::function<void()>& item) {
  expect(open);
  if (++depth_ > kMaxDepth) throw damaged(fmt::format("the JSON nests over {} deep", kMaxDepth));
  if (!accept(close)) {
    item();
    while (accept(',')) item();
    expect(close);
  }
  --depth_;
}

void JsonReader::object(const std::function<void(const std::string&)>& member) {
  sequence('{', '}', [&] {
    const std::string key = string();
    expect(':');
    member(key);
  });
}

void JsonReader::members(
    std::initializer_list<std::pair<std::string_view, std::function<void()>>> readers) {
  object([&](const std::string& key) {
    for (const auto& [wanted, read] : readers) {
      if (key == wanted) return read();
    }
    skip();
  });
}

void JsonReader::array(const std::function<void()>& element) { sequence('[', ']', element); }

std::string_view JsonReader::raw_string() {
  if (!accept('"')) throw unexpected("a string");
  const std::string_view rest = bytes_.rest();
  for (std::size_t end = find_quote(rest, 0); end != std::string_view::npos;
       end = find_quote(rest, end + 1)) {
    const std::string_view text = rest.substr(0, end);
    const std::size_t backslashes = end - (text.find_last_not_of('\\') + 1);
    if (backslashes % 2 != 0) continue;
    bytes_.take(end + 1, "a string");
    return text;
  }
  throw damaged("the JSON is truncated").note("a string never ends");
}

std::uint32_t JsonReader::code_unit(std::string_view& text) const {
  std::uint32_t unit = 0;
  if (text.size() < 6 || !text.starts_with("\\u") || !parse_whole(text.substr(2, 4), unit, 16)) {
    throw damaged("a JSON string has an invalid escape");
  }
  text.remove_prefix(6);
  return unit;
}

void JsonReader::unescape(std::string_view& text, std::string& to) const {
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  // raw_string() never ends on a lone backslash.
  if (const std::size_t index = kLetters.find(text[1]); index != std::string_view::npos) {
    to += kMeanings[index];
    text.remove_prefix(2);
    return;
  }
  std::uint32_t code = code_unit(text);
  if ((code & 0xfc00U) == 0xd800) {
    const std::uint32_t low = code_unit(text);
    if ((low & 0xfc00U) != 0xdc00) throw damaged("a JSON string has half a surrogate pair");
    code = 0x10000 + ((code & 0x3ffU) << 10U) + (low & 0x3ffU);
  }
  append_utf8(code, to);
}

std::string JsonReader::string() {
  std::string result;
  for (std::string_view text = raw_string(); !text.empty();) {
    const std::string_view plain = text.substr(0, text.find('\\'));
    result += plain;
    text.remove_prefix(plain.size());
    if (!text.empty()) unescape(text, result);
  }
  return result;
}

std::string_view JsonReader::word() {
  peek();
  const std::string_view rest = bytes_.rest();
  const auto* end = std::ranges::find_if_not(rest, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '+' || c == '.';
  });
  return {rest.begin(), end};
}

std::int64_t JsonReader::integer() {
  const std::string_view text = word();
  std::int64_t number = 0;
  if (!parse_whole(text, number)) throw unexpected("a 64-bit integer");
  bytes_.take(text.size(), "a number");
  return number;
}

double JsonReader::number() {
  const std::string_view text = word();
  double number = 0;
  if (!parse_whole(text, number)) throw unexpected("a number");
  bytes_.take(text.size(), "a number");
  return number;
}

bool JsonReader::boolean() {
  const std::string_view text = word();
  if (text != "true" && text != "false") throw unexpected("true or false");
  return bytes_.take(text.size(), "a boolean") == "true";
}

Shape JsonReader::integers() {
  Shape numbers;
  array([&] {
    if (numbers.size() == kMaxRank) throw damaged(fmt::format("more than {} axes", kMaxRank));
    numbers.push_back(integer());
  });
  return numbers;
}

void JsonReader::skip() {
  const char first = peek();
  if (first == '{') {
    object([this](const std::string&) { skip(); });
  } else if (first == '[') {
    array([this] { skip(); });
  } else if (first == '"') {
    raw_string();
  } else {
    const std::string_view text = word();
    double number = 0;
    if (text != "null" && text != "true" && text != "false" && !parse_whole(text, number)) {
      throw unexpected("a value");
    }
    bytes_.take(text.size(), "a value");
  }
}

void JsonReader::finish() {
  peek();
  if (!std::ranges::all_of(bytes_.rest(), [](char c) { return c == '\0' || is_space(c); })) {
    throw unexpected("the end");
  }
}

void read_metadata(JsonReader& json, Metadata& metadata) {
  if (json.peek() != '{') return json.skip();
  json.object([&](const std::string& key) {
    if (json.peek() != '"') return json.skip();
    metadata[key] = json.string();
  });
}

}  // namespace driftline
