// A folder of graphs that make one model: what onnxruntime-genai's config declares, or what
// Optimum's file names mean.
#pragma once
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "support/json.h"

namespace driftline {

inline constexpr const char* kGenaiConfig = "genai_config.json";

// One ONNX file.
struct FolderGraph {
  std::filesystem::path file;
  std::string stage;                    // its name, if the part is a chain of several
  std::optional<std::string> provider;  // its key, if it has session options of its own
  bool on_prompt = true;
  bool on_steps = true;
  std::vector<std::string> inputs;  // as a stage lists them
  std::vector<std::string> outputs;
  std::map<std::string, std::string> forwards;  // outputs that later stages read by another name
};

// What the graph calls each role, such as "past_key_names". In a name, %d stands for any layer.
class Roles {
 public:
  void set(const std::string& role, const std::string& name, bool stated);

  [[nodiscard]] const std::map<std::string, std::string>& names() const { return names_; }
  [[nodiscard]] bool is_stated(const std::string& role) const { return stated_.contains(role); }
  [[nodiscard]] std::string name(const std::string& role) const;  // empty if it has no such role

  struct Match {
    std::string role;  // empty if the port has none
    int layer = -1;
  };
  [[nodiscard]] Match find(const std::string& port) const;

 private:
  std::map<std::string, std::string> names_;
  std::set<std::string> stated_;  // by the config; the others are the runtime's defaults
};

struct FolderPart {
  std::string name;  // "vision", "speech", "encoder", "embedding", "decoder", or any other
  std::vector<FolderGraph> graphs;  // in the order in which they run
  Roles inputs;
  Roles outputs;
  std::map<std::string, std::int64_t> sizes;  // such as hidden_size

  [[nodiscard]] std::int64_t size(const std::string& key) const;  // 0 if it is not stated
};

struct Folder {
  std::filesystem::path path;
  std::vector<FolderPart> parts;       // in the order in which they run
  std::shared_ptr<const Json> config;  // onnxruntime-genai's; null for Optimum's files
  std::map<std::string, std::int64_t> sizes;
  bool shares_buffers = false;  // the runtime gives past and present one buffer

  [[nodiscard]] const FolderPart* part(std::string_view name) const;
  // Whether it is more than Optimum's encoder and decoder, which can be checked each on its own.
  [[nodiscard]] bool is_pipeline() const { return config || part("embedding") != nullptr; }
};

// Whether the path is a folder that holds an onnxruntime-genai model or an export of Optimum's.
bool is_model_folder(const std::filesystem::path& path);

// Opens no graph. Throws Error for a config that cannot be read, or that names a file outside.
Folder read_folder(const std::filesystem::path& path);

// Those directly in the folder, by name; none if it cannot be read.
std::vector<std::filesystem::path> onnx_files(const std::filesystem::path& folder);

// Optimum writes decoder_model.onnx for the prefill and decoder_with_past_model.onnx for the rest,
// each perhaps with a suffix such as _fp16. Gives both if `file` is the second, else just `file`.
std::vector<FolderGraph> with_prefill_graph(const std::filesystem::path& file);

// Whether two ports are the two ends of an interface between parts.
bool feeds(const FolderPart& maker, const std::string& output, const FolderPart& reader,
           const std::string& input);

}  // namespace driftline
