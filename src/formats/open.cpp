#include "formats/open.h"

#include <algorithm>
#include <array>

#include "formats/readers.h"
#include "formats/trace_layout.h"
#include "support/text.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

struct FileFormat {
  const char* name;
  bool (*matches)(const ByteReader&);
  Trace (*read)(const ByteReader&);
};

struct FolderFormat {
  const char* name;
  bool (*matches)(const fs::path&);
  Trace (*read)(const fs::path&);
};

// The first match wins.
constexpr auto kFileFormats = std::to_array<FileFormat>({
    {"npy", is_npy, read_npy},
    {"npz", is_npz, read_npz},
    {"safetensors", is_safetensors, read_safetensors},
    {"polygraphy", is_polygraphy, read_polygraphy},
});

constexpr auto kFolderFormats = std::to_array<FolderFormat>({
    {"trace", is_trace_folder, read_trace_folder},
    {"folder", is_tensor_folder, read_tensor_folder},
});

template <typename Table, typename Source>
bool read_with(const Table& formats, const Source& source, Trace& trace) {
  const auto* format =
      std::ranges::find_if(formats, [&](const auto& row) { return row.matches(source); });
  if (format == formats.end()) return false;
  trace = format->read(source);
  trace.format = format->name;
  return true;
}

std::string advice_for(const ByteReader& file) {
  const std::string_view bytes = file.rest();
  if (bytes.empty()) return "the file is empty; check that its writer finished";
  if (bytes.starts_with("version https://git-lfs")) {
    return "this is a Git LFS pointer; run `git lfs pull` to get the file";
  }
  if (bytes.starts_with("\x1f\x8b")) return "the file is gzipped; unpack it first";
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    return "the file is UTF-16 text; save it as UTF-8";
  }
  if (bytes.starts_with("\x80")) return "pickles are never loaded; save safetensors or npz";
  if (file.origin().ends_with(".onnx")) {
    return "a model holds no run; use `driftline check`, or `driftline capture` to record one";
  }
  return "give a driftline trace, safetensors, npy, npz or Polygraphy JSON";
}

Trace read_any(const fs::path& path) {
  Trace trace;
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    if (read_with(kFolderFormats, path, trace)) return trace;
    throw Error("the folder holds no trace and no tensor files")
        .at(path)
        .help("give a folder from `driftline capture`, or one of npy, npz or safetensors files");
  }
  const ByteReader file = ByteReader::open(path);
  if (read_with(kFileFormats, file, trace)) return trace;
  throw Error("the file is in no known tensor format").at(path).help(advice_for(file));
}

Error unreadable_entries(const Trace& trace) {
  return Error("cannot read " + listed(trace.skipped))
      .at(trace.path)
      .help("save plain arrays of floats, integers or booleans");
}

}  // namespace

fs::path run_path(const fs::path& path) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  return path.filename() == kManifestName && is_trace_folder(folder) ? folder : path;
}

Trace open_trace(const fs::path& path) {
  Trace trace = read_any(run_path(path));
  trace.path = path;
  if (trace.records.empty() && !trace.skipped.empty()) throw unreadable_entries(trace);
  return trace;
}

std::vector<NamedTensor> read_tensors(const fs::path& path) {
  const Trace trace = open_trace(path);
  if (!trace.skipped.empty()) throw unreadable_entries(trace);
  const auto is_input = [](const Record& record) { return record.role == Role::input; };
  const bool marks_inputs = std::ranges::any_of(trace.records, is_input);
  std::vector<NamedTensor> tensors;
  for (const Record& record : trace.records) {
    const Record& first = trace.records.front();
    if (record.step != first.step || record.rank != first.rank) continue;
    if (record.stream == first.stream && (is_input(record) || !marks_inputs)) {
      tensors.push_back({record.name, record.tensor});
    }
  }
  return tensors;
}

}  // namespace driftline
