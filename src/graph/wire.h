// The protobuf wire format, as much as ONNX needs. Reading copies nothing, so weights stay
// mapped and a file may pass 2 GB.
#pragma once
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.h"

namespace driftline::wire {

// Walks the fields of one message. Every read is checked; errors give the file and offset.
class Reader {
 public:
  // Borrows `file`; `message` lies inside it.
  Reader(const MappedFile& file, std::string_view message) : file_(&file), rest_(message) {}

  // Moves to the next field; false at the end.
  bool next();
  [[nodiscard]] int field() const { return field_; }

  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] float real() const;
  [[nodiscard]] std::string_view bytes() const;
  [[nodiscard]] std::string text() const { return std::string(bytes()); }
  [[nodiscard]] Reader message() const { return {*file_, bytes()}; }

  // Repeated numbers, packed or not. Fixed-width ones are appended as their bytes.
  void append_integers(std::vector<std::int64_t>& to) const;
  void append_fixed(std::string& to) const;

  // The whole field, tag included, for keeping what we do not understand.
  [[nodiscard]] std::string_view verbatim() const { return whole_; }

  [[noreturn]] void fail(const std::string& note) const;

 private:
  std::uint64_t take_varint();
  std::string_view take(std::uint64_t count);
  void expect(int kind) const;

  const MappedFile* file_;
  std::string_view rest_;
  std::string_view whole_;
  std::string_view payload_;
  std::uint64_t number_ = 0;
  int field_ = 0;
  int kind_ = 0;
};

// Each appends one field to a message.
void put_integer(std::string& message, int field, std::int64_t value);
void put_real(std::string& message, int field, float value);
void put_bytes(std::string& message, int field, std::string_view value);
// The start of such a field, whose bytes the caller supplies.
void put_length(std::string& message, int field, std::size_t length);

}  // namespace driftline::wire
