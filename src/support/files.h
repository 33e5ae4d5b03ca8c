// Reading files by mapping them, and writing them whole or not at all.
#pragma once
#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <ostream>
#include <span>
#include <string_view>

#include "support/non_copyable.h"

namespace driftline {

// A read-only mapping of a whole regular file.
class MappedFile : NonCopyable {
 public:
  // Throws Error if the file is missing, unreadable or not a regular file.
  explicit MappedFile(std::filesystem::path path);
  ~MappedFile();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  [[nodiscard]] std::string_view text() const;

  // Takes the pages out of this process's resident memory. They stay readable.
  void evict() const;

 private:
  std::filesystem::path path_;
  std::span<const std::byte> bytes_;
};

std::shared_ptr<const MappedFile> map_file(const std::filesystem::path& path);

// Notes that `bytes` have been read. Whenever 16 MB of a MappedFile or several have been, those
// pages leave resident memory and stay readable. Other memory is left alone. Thread-safe.
void done_reading(std::span<const std::byte> bytes);

// Calls `write` on a temporary file, then renames that to `path`. Devices and pipes, such as
// /dev/stdout, are written directly.
void write_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);
void write_text(const std::filesystem::path& path, std::string_view text);

// Throws Error unless `output` can be created and is none of `inputs`. Commands call it before
// they start work.
void require_writable(const std::filesystem::path& output,
                      std::span<const std::filesystem::path> inputs);

// A folder under the user's cache, made if need be; empty if there is nowhere to keep files.
std::filesystem::path cache_folder(const std::filesystem::path& inner = {});

}  // namespace driftline
