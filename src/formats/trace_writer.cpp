#include "formats/trace_writer.h"

#include <fmt/format.h>

#include <algorithm>

#include "formats/readers.h"
#include "formats/safetensors.h"
#include "support/files.h"
#include "support/json.h"
#include "support/text.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kPendingBytes = 16 << 20;
constexpr std::size_t kPendingTensors = 10'000;
constexpr std::string_view kFilePrefix = "tensors-";

std::string file_name(int index) { return fmt::format("{}{:05}.safetensors", kFilePrefix, index); }

bool is_part_of_trace(const fs::directory_entry& entry) {
  const fs::path name = entry.path().filename();
  return entry.is_regular_file() &&
         (name == kManifestName ||
          (name.native().starts_with(kFilePrefix) && name.extension() == ".safetensors"));
}

// Returns the path with links and dots resolved.
fs::path require_replaceable(const fs::path& path) {
  if (path.empty()) throw Error("the path for the trace is empty").help("name a new folder");
  require_writable(path, {});
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path));
  const bool replaceable =
      !fs::exists(resolved) ||
      (fs::is_directory(resolved) &&
       (fs::is_empty(resolved) ||
        (is_trace_folder(resolved) &&
         std::ranges::all_of(fs::directory_iterator(resolved), is_part_of_trace))));
  if (!replaceable) {
    throw Error("the output exists and is not just a trace")
        .at(path)
        .help("a trace is a folder of its own; choose a new path, or remove this one");
  }
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

std::string manifest_line(const Record& record, const std::string& file, const std::string& key) {
  std::string line = "{\"name\": " + json_text(record.name);
  const auto add_text = [&](std::string_view field, std::string_view text) {
    if (!text.empty()) line += fmt::format(", \"{}\": {}", field, json_text(text));
  };
  add_text("role", role_name(record.role));
  add_text("module", record.module);
  add_text("operation", record.operation);
  add_text("node", record.node);
  add_text("stream", record.stream);
  line += fmt::format(R"(, "step": {}, "rank": {})", record.step, record.rank);
  add_text("file", file);
  if (key != record.name) add_text("key", key);
  return line + "}";
}

}  // namespace

TraceWriter::TraceWriter(const fs::path& path, Metadata metadata)
    : path_(require_replaceable(path)),
      metadata_(std::move(metadata)),
      folder_(TemporaryPath::beside(path_)) {
  fs::create_directory(folder_.path());
}

void TraceWriter::add(const Record& record) {
  const std::int64_t bytes = record.tensor.bytes();
  if (pending_bytes_ + bytes > kPendingBytes || pending_.size() == kPendingTensors) write_pending();
  std::string key = printable(record.name);
  while (key == "__metadata__" || !pending_keys_.insert(key).second) {
    key += fmt::format("#{}", pending_.size());
  }
  lines_.push_back(manifest_line(record, file_name(files_), key));
  if (bytes > kPendingBytes) {
    pending_.push_back({key, record.tensor});
    write_pending();
    return;
  }
  auto [copy, data] = allocate_tensor(record.tensor.dtype, record.tensor.shape);
  copy_elements(record.tensor, data);
  done_reading(memory_of(record.tensor));
  pending_.push_back({key, copy});
  pending_bytes_ += bytes;
}

void TraceWriter::write_pending() {
  if (pending_.empty()) return;
  write_safetensors(folder_.path() / file_name(files_++), pending_);
  pending_.clear();
  pending_keys_.clear();
  pending_bytes_ = 0;
}

void TraceWriter::finish() {
  write_pending();
  std::string text =
      fmt::format("{{\n  \"format\": \"{}\",\n  \"version\": {},\n  \"metadata\": {{", kTraceFormat,
                  kTraceVersion);
  for (const auto& [key, value] : metadata_) {
    text +=
        fmt::format("{}{}: {}", text.back() == '{' ? "" : ", ", json_text(key), json_text(value));
  }
  text += "},\n  \"tensors\": [";
  for (const std::string& line : lines_) text += (text.back() == '[' ? "\n    " : ",\n    ") + line;
  write_text(folder_.path() / kManifestName, text + "\n  ]\n}\n");

  // A folder can replace only an empty one, so an earlier trace steps aside first.
  require_replaceable(path_);
  const TemporaryPath earlier = TemporaryPath::beside(path_);
  if (fs::exists(path_)) fs::rename(path_, earlier.path());
  folder_.move_to(path_);
}

}  // namespace driftline
