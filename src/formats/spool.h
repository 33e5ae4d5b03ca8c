// Holds bytes that had to be decoded (inflated, byte-swapped, base64) without filling memory.
#pragma once
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "formats/byte_reader.h"
#include "support/non_copyable.h"

namespace driftline {

// Keeps up to 16 MB in memory. More goes to a scratch file under TMPDIR, which is mapped and then
// unlinked.
class Spool : NonCopyable {
 public:
  Spool();
  ~Spool();

  // Throws Error if the disk is full.
  void append(std::string_view bytes);
  [[nodiscard]] std::uint64_t size() const { return size_; }

  // Everything appended. Call it once, last.
  ByteReader finish(std::string origin);

 private:
  struct Overflow;

  std::string buffer_;
  std::unique_ptr<Overflow> overflow_;
  std::uint64_t size_ = 0;
};

}  // namespace driftline
