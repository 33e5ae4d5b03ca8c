// One model of a run, whichever engine or format it came from.
#pragma once
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "driftline/tensor.h"

namespace driftline {

enum class Role : std::uint8_t { input, intermediate, output };

// "input", "intermediate" or "output".
std::string_view role_name(Role role);

// One tensor of a run. Text is empty where the source does not say.
struct Record {
  std::string name;  // the writer's own; repeats if a module runs twice in a step
  Tensor tensor;
  Role role = Role::intermediate;
  std::string module;     // the innermost reference module that made it: "model.layers.2.mlp"
  std::string operation;  // "MatMul", or a module's class
  std::string node;       // the graph node that made it
  std::string stream;     // the part of a model with several: "target", "draft", "vision"
  int step = 0;           // 0 is prefill, or the first iteration
  int rank = 0;           // the process, in a run with several
  std::string origin;     // the file that holds it; set by readers
};

// Facts about a whole run, such as {"model", "gpt2"} or {"engine", "onnxruntime 1.24.2"}.
using Metadata = std::map<std::string, std::string>;

struct Trace {
  std::filesystem::path path;
  std::string format;  // "trace", "safetensors", "npz", ...
  std::vector<Record> records;
  // Whether the records of each stream, step and rank are in execution order. Some writers sort
  // tensors by name instead.
  bool ordered = true;
  Metadata metadata;
  std::vector<std::string> skipped;  // "name (why)" for each entry that gave no record
};

// Whether each stream, step and rank is in order of name, which then says nothing of the run.
// False if none has two records.
bool is_sorted_by_name(const std::vector<Record>& records);

}  // namespace driftline
