#include "formats/spool.h"

#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "support/cleanup.h"

namespace driftline {

struct Spool::Overflow {
  TemporaryPath folder = TemporaryPath::scratch_folder();
  std::filesystem::path path = folder.path() / "decoded";
  std::ofstream file{path, std::ios::binary};

  void write(std::string_view bytes) {
    if (file << bytes << std::flush) return;
    throw Error("cannot write decoded tensors to a scratch file")
        .at(path)
        .note(std::generic_category().message(errno))
        .help("set TMPDIR to a folder with more room");
  }
};

Spool::Spool() = default;
Spool::~Spool() = default;

void Spool::append(std::string_view bytes) {
  constexpr std::uint64_t kMostInMemory = 16 << 20;
  size_ += bytes.size();
  if (size_ <= kMostInMemory) {
    buffer_ += bytes;
    return;
  }
  if (!overflow_) {
    overflow_ = std::make_unique<Overflow>();
    overflow_->write(std::exchange(buffer_, {}));
  }
  overflow_->write(bytes);
}

ByteReader Spool::finish(std::string origin) {
  if (overflow_) return ByteReader::open(overflow_->path).renamed(std::move(origin));
  const auto held = std::make_shared<const std::string>(std::move(buffer_));
  return {*held, held, std::move(origin)};
}

}  // namespace driftline
