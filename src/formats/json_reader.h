// Walks JSON in place. A dump can hold gigabytes in its strings, or 100,000 entries in its header,
// so no tree is built and no string is copied unless the caller asks for it.
#pragma once
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "driftline/trace.h"
#include "formats/byte_reader.h"

namespace driftline {

// Each call reads the next value, and throws Error if that is malformed or of another type.
class JsonReader {
 public:
  static constexpr int kMaxDepth = 64;

  // Skips a byte order mark.
  explicit JsonReader(ByteReader bytes);

  // The first character of the next value, or 0 at the end.
  char peek();

  // The callback must read or skip exactly one value.
  void object(const std::function<void(const std::string& key)>& member);
  void array(const std::function<void()>& element);
  // An object: calls the reader that is listed for each key, and skips the other members.
  void members(std::initializer_list<std::pair<std::string_view, std::function<void()>>> readers);

  std::string string();
  // What stands between the quotes, with escapes left as they are.
  std::string_view raw_string();
  std::int64_t integer();
  // Accepts NaN and infinities, as C and Python print them.
  double number();
  bool boolean();
  // An array of integers, of at most kMaxRank.
  Shape integers();
  // Any value. Accepts Python's NaN and Infinity.
  void skip();
  // Throws unless only white space or zero padding remains.
  void finish();

  [[nodiscard]] Error damaged(const std::string& what) const { return bytes_.damaged(what); }

 private:
  bool accept(char wanted);
  void expect(char wanted);
  [[nodiscard]] Error unexpected(std::string_view wanted) const;
  void sequence(char open, char close, const std::function<void()>& item);
  std::string_view word();
  std::uint32_t code_unit(std::string_view& text) const;
  void unescape(std::string_view& text, std::string& to) const;

  ByteReader bytes_;
  int depth_ = 0;
};

// Adds the members of the next value that are strings, if it is an object.
void read_metadata(JsonReader& json, Metadata& metadata);

}  // namespace driftline
