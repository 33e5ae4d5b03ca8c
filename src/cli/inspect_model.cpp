// driftline inspect, for an ONNX file.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "graph/read.h"
#include "report/json_report.h"
#include "support/text.h"

namespace driftline {
namespace {

struct Contents {
  std::map<std::string, std::int64_t> operators;
  std::map<std::string, std::int64_t> weight_bytes;  // by element type
  std::int64_t nodes = 0;
};

void count(const onnx::Graph& graph, Contents& contents) {
  for (const auto& [name, constant] : graph.constants)
    contents.weight_bytes[onnx::element_name(constant.type)] += std::ssize(constant.data);
  for (const onnx::Node& node : graph.nodes) {
    ++contents.nodes;
    ++contents.operators[node.domain.empty() ? node.op : node.domain + "." + node.op];
    for (const onnx::Attribute& attribute : node.attributes) {
      if (attribute.graph) count(*attribute.graph, contents);
    }
  }
}

template <typename Show>
std::vector<std::string> largest_first(const std::map<std::string, std::int64_t>& counts,
                                       const Show& show) {
  std::vector<std::pair<std::string, std::int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted, std::greater<>(), &std::pair<std::string, std::int64_t>::second);
  std::vector<std::string> items;
  items.reserve(sorted.size());
  for (const auto& [name, number] : sorted) items.push_back(name + " " + show(number));
  return items;
}

}  // namespace

int inspect_model(const std::filesystem::path& path, bool all, const CommonOptions& options) {
  const onnx::Model model = onnx::read_model(path);
  Contents contents;
  count(model.graph, contents);
  Json json{{"schema", kJsonSchema},
            {"command", "inspect"},
            {"format", "onnx"},
            {"producer", model.producer},
            {"opsets", model.opsets},
            {"nodes", contents.nodes},
            {"operators", contents.operators},
            {"weight_bytes", contents.weight_bytes}};
  std::string text =
      printable(fmt::format("{}: ONNX, {}", path.string(), counted(contents.nodes, "node"))) + "\n";
  const auto add_line = [&](std::string_view label, const std::vector<std::string>& items) {
    if (!items.empty())
      text += fmt::format("  {}: {}\n", label, printable(listed(items, all ? items.size() : 8)));
  };
  std::vector<std::string> items;
  if (!model.producer.empty()) add_line("producer", {model.producer});
  for (const auto& [domain, version] : model.opsets)
    items.push_back(fmt::format("{} {}", domain.empty() ? "ai.onnx" : domain, version));
  add_line("opsets", std::exchange(items, {}));
  for (const auto& [key, ports] :
       {std::pair("inputs", &model.graph.inputs), std::pair("outputs", &model.graph.outputs)}) {
    json[key] = Json::array();
    for (const onnx::Port& port : *ports) {
      items.push_back(port.name + " " + port.describe());
      json[key].push_back({{"name", port.name}, {"type", port.describe()}});
    }
    add_line(key, std::exchange(items, {}));
  }
  add_line("weights", largest_first(contents.weight_bytes, byte_size));
  for (const auto& file : std::span(model.files).subspan(1))
    items.push_back(file->path().filename().string());
  add_line("external data", items);
  json["external_data"] = items;
  add_line("operators", largest_first(contents.operators,
                                      [](std::int64_t number) { return std::to_string(number); }));
  print(text, options);
  if (!options.json.empty()) write_json(options.json, json);
  return 0;
}

}  // namespace driftline
