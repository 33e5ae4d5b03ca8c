// A folder of npy, npz, safetensors and pt files. An npy file's tensor takes the file's name, and
// so does a key that several files share, as "file/key". Subfolders are not entered.
#include <algorithm>
#include <unordered_map>

#include "formats/listing.h"
#include "formats/open.h"
#include "formats/readers.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

// A damaged file counts by its name, so that it is reported rather than passed over.
bool holds_tensors(const fs::directory_entry& entry) {
  if (entry.is_directory() || entry.path().filename().native().starts_with('.')) return false;
  const fs::path extension = entry.path().extension();
  for (const char* known : {".npy", ".npz", ".safetensors", ".pt"}) {
    if (extension == known) return true;
  }
  if (!entry.is_regular_file()) return false;
  const ByteReader file = ByteReader::open(entry.path());
  return is_npy(file) || is_safetensors(file);
}

}  // namespace

bool is_tensor_folder(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), holds_tensors);
}

Trace read_tensor_folder(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (holds_tensors(entry)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  Trace trace;
  std::unordered_map<std::string, int> uses;
  for (const fs::path& file : files) {
    Trace part = open_trace(file);
    trace.ordered = files.size() == 1 && part.ordered;
    for (const Record& record : part.records) ++uses[record.name];
    absorb(trace, std::move(part));
  }
  for (Record& record : trace.records) {
    if (uses[record.name] > 1) record.name = fs::path(record.origin).stem() / record.name;
  }
  return trace;
}

}  // namespace driftline
