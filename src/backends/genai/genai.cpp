#include "backends/genai/genai.h"

#include <nlohmann/json.hpp>

#include "worker/python.h"

namespace driftline {

void Genai::load() {
  if (worker_) return;
  Json plugins = Json::object();
  if (!settings_.provider.plugin.empty())
    plugins[settings_.provider.key] = settings_.provider.plugin;
  std::unique_ptr<Worker> worker = start_python(arena_);
  const Json request{{"call", "load_genai"}, {"folder", folder_}, {"plugins", plugins}};
  version_ = worker->call(request, settings_.timeout).at("version");
  worker_ = std::move(worker);
}

Json Genai::call(const Json& request) {
  load();
  try {
    return worker_->call(request, settings_.timeout);
  } catch (const WorkerLost&) {
    close();
    throw;
  }
}

TensorMap Genai::collect(const Json& reply) { return collect_named(*worker_, reply); }

std::vector<Shape> Genai::tokenize(const std::vector<std::string>& texts, bool special) {
  return call({{"call", "tokenize"}, {"texts", texts}, {"special", special}}).at("ids");
}

std::string Genai::render(const Json& messages) {
  return call({{"call", "render"}, {"messages", messages}}).at("text");
}

TensorMap Genai::process(const std::string& text, const std::string& modality,
                         const std::string& file) {
  return collect(
      call({{"call", "process"}, {"text", text}, {"modality", modality}, {"file", file}}));
}

TensorMap Genai::start(const TensorMap& inputs, std::int64_t longest, const Json& search,
                       const std::vector<std::string>& watch) {
  const SharedTensors shared(arena_, inputs);
  return collect(call({{"call", "start"},
                       {"tensors", shared.locations()},
                       {"longest", longest},
                       {"search", search},
                       {"watch", watch}}));
}

TensorMap Genai::force(std::int64_t token, const std::vector<std::string>& watch) {
  return collect(call({{"call", "force"}, {"token", token}, {"watch", watch}}));
}

Shape Genai::sample(const Tensor& scores) {
  const Tensor shared = arena_.share(scores);
  return call({{"call", "sample"}, {"scores", arena_.locate(shared)}}).at("tokens");
}

}  // namespace driftline
