// An npz file is a zip archive of npy files, in the order that they were saved.
#include "formats/readers.h"
#include "formats/zip.h"

namespace driftline {

bool is_npz(const ByteReader& file) { return is_zip(file); }

Trace read_npz(const ByteReader& file) {
  constexpr std::string_view kSuffix = ".npy";
  Trace trace;
  for (auto& [name, content] : read_zip(file)) {
    if (name.ends_with("/data.pkl")) return read_torch(file);  // packed again, in another order
    if (name.ends_with(kSuffix)) {
      name.resize(name.size() - kSuffix.size());
    } else if (!is_npy(content)) {
      trace.skipped.push_back(name + " (not an npy array)");
      continue;
    }
    add_npy_array(std::move(content), {.name = name, .origin = file.origin()}, trace);
  }
  trace.ordered = !is_sorted_by_name(trace.records);
  return trace;
}

}  // namespace driftline
