#include "backends/onnxruntime/reproducer.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include "graph/write.h"
#include "reproducer_script.h"
#include "support/cleanup.h"
#include "support/text.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

bool is_ours(const fs::path& path) {
  const std::string name = path.filename().string();
  const auto is_call = [](const fs::path& folder) {
    return folder.filename().string().starts_with("test_data_set_");
  };
  return (is_call(path.parent_path()) && path.extension() == ".pb") || is_call(path) ||
         name == "model.onnx" || name == "model.onnx.data" || name == "case.json" ||
         name == "reproduce.py";
}

Json describe_case(const Finding& fault, const Ort& engine, bool on_provider, bool optimize) {
  const Provider provider = on_provider ? engine.settings().provider : Provider();
  return {{"schema", 1},
          {"summary", fault.summary},
          {"cause", cause_name(fault.cause)},
          {"explanation", fault.explanation},
          {"node", fault.site.node},
          {"onnxruntime", engine.version()},
          {"provider", provider.is_cpu() ? "CPUExecutionProvider" : engine.provider()},
          {"provider_options", provider.options},
          {"provider_library", provider.plugin},
          {"custom_ops", engine.settings().custom_ops},
          {"needs_optimizer", optimize}};
}

std::string write_case(const Excerpt& excerpt, const Tensor* expected, const Json& description,
                       const fs::path& folder) {
  const TemporaryPath part = TemporaryPath::beside(folder);
  const onnx::Graph& graph = excerpt.model.graph;
  for (std::size_t call = 0; call < excerpt.calls.size(); ++call) {
    const fs::path data = part.path() / fmt::format("test_data_set_{}", call);
    fs::create_directories(data);
    for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
      const std::string& name = graph.inputs[i].name;
      write_text(data / fmt::format("input_{}.pb", i),
                 onnx::encode_tensor(name, excerpt.calls[call].at(name)));
    }
    if (expected != nullptr)
      write_text(data / "output_0.pb", onnx::encode_tensor(graph.outputs[0].name, *expected));
  }
  onnx::write_model(excerpt.model, part.path() / "model.onnx");
  write_text(part.path() / "case.json",
             description.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  // Whatever comes from the model is in case.json, so none of it is ever read as code.
  write_text(part.path() / "reproduce.py", kReproducerScript);
  require_reproducer_folder(folder);
  fs::remove_all(folder);
  part.move_to(folder);
  return "wrote a reproducer of " + counted(std::ssize(graph.nodes), "node") + " to " +
         folder.string();
}

}  // namespace

void require_reproducer_folder(const fs::path& folder) {
  require_writable(folder, {});
  if (!fs::exists(folder) || (fs::is_directory(folder) && fs::is_empty(folder))) return;
  const auto foreign = [](const fs::directory_entry& entry) { return !is_ours(entry.path()); };
  if (!fs::exists(folder / "reproduce.py") ||
      std::ranges::any_of(fs::recursive_directory_iterator(folder), foreign)) {
    throw Error("the reproducer's folder holds other files")
        .at(folder)
        .help("name a new or empty folder");
  }
}

std::string write_reproducer(const Reproduction& reproduction, const Finding& fault,
                             double tolerance, bool optimize, const Ort& engine,
                             const fs::path& folder) {
  Json description = describe_case(fault, engine, true, optimize);
  description["tolerance"] = tolerance;
  return write_case({reproduction.model, {reproduction.inputs}}, &reproduction.expected,
                    description, folder);
}

std::string write_reproducer(const Crash& crash, const Ort& engine, const fs::path& folder) {
  Json description = describe_case(crash.fault, engine, crash.on_provider, crash.optimize);
  description["shared_buffers"] = crash.aliases;
  description["timeout"] = engine.settings().timeout;
  return write_case(crash.excerpt.value(), nullptr, description, folder);
}

}  // namespace driftline
