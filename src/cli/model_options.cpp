#include "cli/model_options.h"

#include "driftline/error.h"
#include "engine/provider.h"
#include "graph/read.h"
#include "pipeline/folder.h"
#include "report/document.h"

namespace driftline {

void add_model_options(std::vector<Option>& options, ReferenceSource& reference,
                       InputRequest& inputs, EngineRequest& engine) {
  options.insert(
      options.end(),
      {{"--inputs", &inputs.file, "FILE",
        "npz, safetensors, Polygraphy JSON or a trace, keyed by argument name; or text, one prompt "
        "a line"},
       {"--prompt", &inputs.prompts, "TEXT", "A prompt; repeat it for a padded batch"},
       {"--image", &inputs.images, "FILE", "A picture, for the reference's image processor"},
       {"--audio", &inputs.sounds, "FILE", "A sound, for the reference's feature extractor"},
       {"--seed", &inputs.seed, "N", "The seed of inputs that are made up (default: 0)"},
       {"--revision", &reference.revision, "REV",
        "The branch, tag or commit of a Hugging Face reference"},
       {"--device", &reference.device, "NAME",
        "Where PyTorch applies the reference's weights, such as cuda (default: cpu)"},
       {"--trust-remote-code", &reference.trust_remote_code, "",
        "Run code that comes with a Hugging Face reference"},
       {"--timeout", &engine.timeout, "SECONDS",
        "How long the engine may be silent before it counts as hung (default: 600)"}});
  add_engine_options(options, engine);
}

Option llama_cpp_option(std::string& prefix) {
  return {"--llama-cpp", &prefix, "PREFIX",
          "The llama.cpp that runs a GGUF file (default: the one on PATH)"};
}

void add_engine_options(std::vector<Option>& options, EngineRequest& engine) {
  options.insert(
      options.end(),
      {{"--provider", &engine.provider, "NAME",
        "An ONNX model's execution provider: cpu (default), cuda, tensorrt, openvino, webgpu, ..."},
       {"--provider-option", &engine.provider_options, "KEY=VALUE",
        "An option of that provider; repeat it for more"},
       {"--provider-library", &engine.provider_library, "FILE",
        "The library of a plugin provider (default: the one in its Python package)"},
       {"--custom-ops", &engine.custom_ops, "FILE", "A library of custom operators to load"},
       {"--ort-library", &engine.library, "FILE",
        "The library that runs an ONNX model (default: the one in your Python package)"}});
}

void finish_engine_options(EngineRequest& engine, const CommonOptions& common) {
  engine.threads = common.threads;
  if (!(engine.timeout > 0)) throw Error("--timeout must be above 0").help("give it in seconds");
  parse_provider_options(engine.provider_options);
  if (provider_key(engine.provider).empty())
    throw Error("--provider needs a name").help("give one such as cpu, cuda or openvino");
}

std::vector<std::filesystem::path> files_read(const std::vector<std::string>& models,
                                              const InputRequest& inputs) {
  std::vector<std::filesystem::path> paths{inputs.file};
  paths.insert(paths.end(), inputs.images.begin(), inputs.images.end());
  paths.insert(paths.end(), inputs.sounds.begin(), inputs.sounds.end());
  for (const std::string& model : models) {
    paths.insert(paths.end(), {model, model.substr(0, model.rfind(':'))});
    if (std::error_code ignored; is_model_folder(model)) {
      for (const auto& entry : std::filesystem::recursive_directory_iterator(model, ignored)) {
        if (!is_report(entry.path())) paths.push_back(entry.path());
      }
    }
    if (!onnx::looks_like_model(model)) continue;
    try {
      for (const auto& file : onnx::read_model(model).files) paths.push_back(file->path());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the command itself reports it
    }
  }
  return paths;
}

}  // namespace driftline
