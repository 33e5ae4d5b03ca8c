// An npz file is a zip archive of npy files, in the order that they were saved.
#include "formats/readers.h"
#include "formats/zip.h"

namespace driftline {

bool is_npz(const ByteReader& file) { return is_zip(file); }

Trace read_npz(const ByteReader& file) {
  constexpr std::string_view kSuffix = ".npy";
  Trace trace;
  for (auto& [name, content] : read_zip(file)) {
    if (name.ends_with("/data.pkl")) {
      throw Error("this is a torch.save file, which is not read")
          .at(file.origin())
          .help("save the tensors with safetensors.torch.save_file or numpy.savez");
    }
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
