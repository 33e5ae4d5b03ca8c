#include "support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include "driftline/error.h"
#include "support/cleanup.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

std::string reason(int code) { return std::generic_category().message(code); }

void write_stream(const fs::path& path, const fs::path& shown, std::ios::openmode mode,
                  const std::function<void(std::ostream&)>& write) {
  std::ofstream stream(path, std::ios::binary | mode);
  if (stream) write(stream);
  stream.close();
  if (!stream) {
    throw Error("cannot write the output")
        .at(shown)
        .note(reason(errno))
        .help("check that its folder exists, is writable and has room");
  }
}

}  // namespace

MappedFile::MappedFile(fs::path path) : path_(std::move(path)) {
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const int code = errno;
    if (code == ENOENT) throw Error("no such file").at(path_).help("check the path");
    throw Error("cannot open the file")
        .at(path_)
        .note(reason(code))
        .help("check the path and its permissions");
  }
  struct stat status{};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const auto size = static_cast<std::size_t>(status.st_size);
  void* address =
      regular && size > 0 ? mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0) : nullptr;
  const int code = errno;
  close(descriptor);
  if (!regular) {
    throw Error(S_ISDIR(status.st_mode) ? "expected a file, found a folder" : "not a regular file")
        .at(path_)
        .help("give the path of a file on disk");
  }
  if (address == MAP_FAILED) {
    throw Error("cannot map the file").at(path_).note(reason(code)).help("copy it to a local disk");
  }
  bytes_ = {static_cast<const std::byte*>(address), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

std::string_view MappedFile::text() const {
  return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()};
}

void MappedFile::evict() const {
  if (!bytes_.empty()) madvise(const_cast<std::byte*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

std::shared_ptr<const MappedFile> map_file(const fs::path& path) {
  return std::make_shared<const MappedFile>(path);
}

void write_file(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  std::error_code ignored;
  if (fs::is_other(path, ignored) || path.parent_path() == "/dev") {
    write_stream(path, path, std::ios::app, write);
    return;
  }
  const TemporaryPath part = TemporaryPath::beside(path);
  write_stream(part.path(), path, std::ios::trunc, write);
  part.move_to(path);
}

void write_text(const fs::path& path, std::string_view text) {
  write_file(path, [text](std::ostream& out) { out << text; });
}

void require_writable(const fs::path& output, std::span<const fs::path> inputs) {
  std::error_code ignored;
  for (const fs::path& input : inputs) {
    if (fs::equivalent(output, input, ignored)) {
      throw Error("the output would overwrite an input").at(output).help("choose another path");
    }
  }
  if (fs::is_other(output, ignored) || output.parent_path() == "/dev") return;
  const fs::path named =
      fs::absolute(output.has_filename() ? output : output.parent_path(), ignored);
  if (access(named.parent_path().c_str(), W_OK) != 0) {
    throw Error("cannot write the output")
        .at(output)
        .note(reason(errno))
        .help("create its folder first, or choose another path");
  }
}

}  // namespace driftline
