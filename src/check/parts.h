// The graphs that a candidate is made of: a file, or the folder that an exporter wrote.
#pragma once
#include <filesystem>
#include <string>
#include <vector>

namespace driftline {

struct Part {
  std::filesystem::path file;
  std::filesystem::path step_file;  // if passes that start from a cache have a graph of their own
  std::string stream;               // "encoder" or "decoder"; empty if it is the only part
  bool shares_buffers = false;      // the runtime gives past and present one buffer
  bool whole_folder = false;        // the files beside it were named too
};

// Whether the folder holds an onnxruntime-genai model or an export of Optimum's.
bool is_model_folder(const std::filesystem::path& path);

// In the order in which they run. Throws Error for a folder with parts that cannot be checked.
std::vector<Part> parts_of(const std::filesystem::path& candidate);

}  // namespace driftline
