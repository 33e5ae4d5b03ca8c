// The one checked reader that every format is parsed through. No read passes the end, and every
// error names the file and the offset.
#pragma once
#include <bit>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "driftline/error.h"
#include "driftline/tensor.h"

namespace driftline {

static_assert(std::endian::native == std::endian::little, "stored tensors are used in place");

// A cursor over bytes that it keeps alive. Copies are cheap and move independently.
class ByteReader {
 public:
  // `origin` says where the bytes came from, for messages.
  ByteReader(std::string_view bytes, std::shared_ptr<const void> owner, std::string origin);
  static ByteReader open(const std::filesystem::path& path);

  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] std::uint64_t size() const { return bytes_.size(); }
  [[nodiscard]] std::uint64_t offset() const { return offset_; }
  [[nodiscard]] std::string_view rest() const { return bytes_.substr(offset_); }

  // Each throws Error if the bytes end too soon; `what` names what they should have held.
  void seek(std::uint64_t offset, std::string_view what);
  std::string_view take(std::uint64_t count, std::string_view what);
  // The next bytes as a reader of their own, whose errors still give offsets in the whole.
  ByteReader part(std::uint64_t count, std::string_view what);
  // A row-major view of the next bytes. Also throws if the shape is impossible.
  Tensor tensor(std::string_view name, DType dtype, Shape shape);

  template <typename Integer>
  Integer little_endian(std::string_view what) {
    Integer value = 0;
    std::memcpy(&value, take(sizeof value, what).data(), sizeof value);
    return value;
  }

  // The same bytes, with offsets counted from their start and another origin.
  [[nodiscard]] ByteReader renamed(std::string origin) const;

  // An error at the cursor, for the caller to throw.
  [[nodiscard]] Error damaged(const std::string& what) const;

 private:
  std::string_view bytes_;
  std::shared_ptr<const void> owner_;
  std::string origin_;
  std::uint64_t base_ = 0;  // of `bytes_` in the origin
  std::uint64_t offset_ = 0;
};

// Tells done_reading() of bytes that a reader has handed out.
void done_reading(std::string_view bytes);

// Text from a file in backquotes, cut short if it is long.
std::string quote(std::string_view text);

}  // namespace driftline
