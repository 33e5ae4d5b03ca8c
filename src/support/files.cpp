#include "support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <fstream>
#include <map>
#include <mutex>
#include <system_error>
#include <vector>

#include "driftline/error.h"
#include "support/cleanup.h"
#include "support/memory.h"
#include "support/process.h"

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

// Which parts of the live mappings have been read since their pages were last dropped.
class Residency {
 public:
  void add(std::span<const std::byte> file) {
    const std::scoped_lock lock(mutex_);
    mappings_[file.data()] = {.size = file.size()};
  }

  void remove(std::span<const std::byte> file) {
    const std::scoped_lock lock(mutex_);
    mappings_.erase(file.data());
    std::erase(touched_, file.data());
  }

  void drop_all() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [base, mapping] : mappings_)
      madvise(const_cast<std::byte*>(base), mapping.size, MADV_DONTNEED);
  }

  void note_read(std::span<const std::byte> bytes) {
    const std::scoped_lock lock(mutex_);
    const auto after = mappings_.upper_bound(bytes.data());
    if (after == mappings_.begin()) return;
    auto& [base, mapping] = *std::prev(after);
    const std::size_t start =
        reinterpret_cast<std::uintptr_t>(bytes.data()) - reinterpret_cast<std::uintptr_t>(base);
    if (start >= mapping.size) return;
    const std::size_t end = start + bytes.size();
    const bool first = mapping.high == 0;
    if (first) touched_.push_back(base);
    const std::size_t jump = std::max(start, mapping.last) - std::min(start, mapping.last);
    resident_ += bytes.size() + std::min(jump, kFaultAround);
    mapping.low = first ? start : std::min(mapping.low, start);
    mapping.high = std::max(mapping.high, end);
    mapping.last = end;
    if (resident_ >= kBudget) drop_pages();
  }

 private:
  static constexpr std::size_t kBudget = 16 << 20;
  static constexpr std::size_t kFaultAround = 64 << 10;  // what one page fault maps, as a rule
  static constexpr std::size_t kHugePage = 2 << 20;      // and at most

  struct Mapping {
    std::size_t size = 0;
    std::size_t low = 0;  // offsets that enclose what has been read; `high` is 0 if nothing has
    std::size_t high = 0;
    std::size_t last = 0;  // where the latest read ended
  };

  void drop_pages() {
    for (const std::byte* base : touched_) {
      Mapping& mapping = mappings_.at(base);
      const std::size_t low = mapping.low / kHugePage * kHugePage;
      const std::size_t high = (mapping.high + kHugePage - 1) / kHugePage * kHugePage;
      madvise(const_cast<std::byte*>(base + low), std::min(high, mapping.size) - low,
              MADV_DONTNEED);
      mapping.high = 0;
    }
    touched_.clear();
    resident_ = 0;
  }

  std::mutex mutex_;
  std::map<const std::byte*, Mapping> mappings_;
  std::vector<const std::byte*> touched_;
  std::size_t resident_ = 0;
};

// Never destroyed, so that it outlives every mapping.
Residency& residency() {
  static auto* const instance = new Residency;
  return *instance;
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
  if (!bytes_.empty()) residency().add(bytes_);
}

MappedFile::~MappedFile() {
  if (bytes_.empty()) return;
  residency().remove(bytes_);
  munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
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

void done_reading(std::span<const std::byte> bytes) {
  if (!bytes.empty()) residency().note_read(bytes);
}

void evict_mapped_files() { residency().drop_all(); }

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

fs::path cache_folder(const fs::path& inner) {
  const fs::path home = environment_variable("HOME");
  fs::path base = environment_variable("XDG_CACHE_HOME");
  if (base.empty() && !home.empty()) base = home / ".cache";
  std::error_code failed;
  if (!base.empty()) fs::create_directories(base / "driftline" / inner, failed);
  return base.empty() || failed ? fs::path() : base / "driftline" / inner;
}

}  // namespace driftline
