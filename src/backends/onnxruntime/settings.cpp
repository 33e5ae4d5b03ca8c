// ort_settings of ort.h.
#include <nlohmann/json.hpp>

#include "backends/onnxruntime/ort.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

fs::path library_in_package(const fs::path& package) {
  if (package.empty()) {
    throw Error("ONNX Runtime is needed to run the candidate, and is not installed")
        .help("install it beside driftline: pip install onnxruntime; or pass --ort-library FILE");
  }
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(package / "capi", ignored)) {
    if (entry.path().filename().string().starts_with("libonnxruntime.")) return entry.path();
  }
  throw Error("the onnxruntime package has no shared library")
      .at(package)
      .help("install release 1.20 or later, or pass --ort-library FILE");
}

// A library that is not a file here is left for the system's loader to find.
fs::path lasting_path(const fs::path& library) {
  std::error_code ignored;
  return fs::exists(library, ignored) ? fs::absolute(library) : library;
}

}  // namespace

OrtSettings ort_settings(const EngineRequest& request, const std::function<Reference&()>& python) {
  OrtSettings settings{
      request.library.empty() ? library_in_package(python().locate("onnxruntime"))
                              : lasting_path(request.library),
      request.threads,
      request.timeout,
      {provider_key(request.provider), parse_provider_options(request.provider_options),
       lasting_path(request.provider_library)}};
  for (const std::string& library : request.custom_ops)
    settings.custom_ops.push_back(lasting_path(library));
  Provider& provider = settings.provider;
  if (provider.is_cpu() && (!provider.options.empty() || !provider.plugin.empty()))
    throw Error("the cpu provider takes no options or library")
        .help("name another with --provider");
  if (provider.is_cpu() || !provider.plugin.empty()) return settings;
  provider.plugin_is_spare = true;
  try {
    provider.plugin = python()
                          .call({{"call", "plugin"}, {"provider", provider.key}})
                          .at("library")
                          .get<std::string>();
  } catch (const Error&) {
    if (request.library.empty()) throw;  // otherwise, no Python is needed
  }
  return settings;
}

}  // namespace driftline
