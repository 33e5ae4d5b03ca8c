// An execution provider of an engine, as the user names it.
#pragma once
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace driftline {

// One spelling for all of "CUDA", "cuda" and "CUDAExecutionProvider": the second.
std::string provider_key(std::string_view name);

// "CUDA", from "CUDAExecutionProvider".
std::string short_provider_name(std::string_view name);

// From words of the form KEY=VALUE. Throws Error for any other, or a key with two values.
std::map<std::string, std::string> parse_provider_options(const std::vector<std::string>& words);

inline bool is_cpu(std::string_view name) { return provider_key(name) == "cpu"; }

// Whether it is CUDA or a TensorRT. These have kernels for bf16, and use TF32 unless told not to.
bool is_nvidia(std::string_view key);

struct Provider {
  std::string key = "cpu";
  std::map<std::string, std::string> options;
  std::filesystem::path plugin;
  bool plugin_is_spare = false;  // it was found, not asked for, so a built-in provider comes first

  [[nodiscard]] bool is_cpu() const { return key == "cpu"; }
};

}  // namespace driftline
