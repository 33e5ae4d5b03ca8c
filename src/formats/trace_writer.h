// Writes our own trace: a folder of safetensors files and a manifest. See docs/formats.md.
#pragma once
#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "driftline/trace.h"
#include "support/cleanup.h"

namespace driftline {

// Nothing appears at `path` until finish(), and a writer destroyed before that leaves nothing.
// It holds at most 16 MB of tensors, however many are added.
class TraceWriter {
 public:
  // Throws Error at once if `path` cannot be written, or is anything but absent, an empty folder
  // or a folder that holds a trace and nothing else.
  explicit TraceWriter(const std::filesystem::path& path, Metadata metadata = {});

  // Call it in execution order. The tensor is copied or written before it returns.
  void add(const Record& record);

  // Writes the manifest and moves the trace into place. Call it once, last.
  void finish();

 private:
  void write_pending();

  std::filesystem::path path_;
  Metadata metadata_;
  TemporaryPath folder_;
  std::vector<std::string> lines_;    // of the manifest, one for each record
  std::vector<NamedTensor> pending_;  // the next file's tensors, by key
  std::set<std::string> pending_keys_;
  std::int64_t pending_bytes_ = 0;
  int files_ = 0;
};

}  // namespace driftline
