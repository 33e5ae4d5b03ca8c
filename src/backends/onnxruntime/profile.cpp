#include "backends/onnxruntime/profile.h"

#include <nlohmann/json.hpp>

#include "graph/operators.h"

namespace driftline {
namespace {

constexpr std::string_view kSuffix = "_kernel_time";

std::string arithmetic_of(const onnx::Node& node, const nlohmann::json& inputs) {
  if (onnx::matmul_count(node) > 0 && onnx::quantizes_activations(node)) return "int8";
  if (!inputs.is_array() || inputs.empty() || !inputs[0].is_object() || inputs[0].empty())
    return "";
  static const std::map<std::string, std::string> kNames{{"float", "fp32"},
                                                         {"float16", "fp16"},
                                                         {"bfloat16", "bf16"},
                                                         {"double", "fp64"},
                                                         {"uint8", "int8"}};
  const std::string& type = inputs[0].begin().key();
  return kNames.contains(type) ? kNames.at(type) : type;
}

}  // namespace

std::vector<Kernel> take_profile(const std::filesystem::path& file) {
  const auto events = nlohmann::json::parse(MappedFile(file).text(), nullptr, false);
  std::filesystem::remove(file);
  // The engine does not escape names, so a profile may not be JSON.
  if (!events.is_array()) return {};
  std::vector<Kernel> kernels;
  std::unordered_map<std::string, std::size_t> places;
  for (const nlohmann::json& event : events) {
    std::string name = event.value("name", "");
    if (!name.ends_with(kSuffix) || !event.contains("args")) continue;
    name.resize(name.size() - kSuffix.size());
    const nlohmann::json& details = event["args"];
    const onnx::Node node{.op = details.value("op_name", "")};
    const auto [place, fresh] = places.emplace(name, kernels.size());
    if (fresh) {
      kernels.push_back({name, node.op,
                         arithmetic_of(node, details.value("input_type_shape", nlohmann::json())),
                         onnx::matmul_count(node) > 0, 0, details.value("provider", "")});
    }
    kernels[place->second].seconds = event.value("dur", 0.0) / 1e6;
  }
  return kernels;
}

}  // namespace driftline
