#include "backends/genai/runnable.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace driftline {
namespace {

namespace fs = std::filesystem;

constexpr auto kReachOutside = std::to_array<std::string_view>(
    {"library", "path", "file", "dir", "profiling", "ep.context", "dump"});

void confine(Json& options, const OrtSettings& settings) {
  for (auto entry = options.begin(); entry != options.end();) {
    const bool reaches = std::ranges::any_of(kReachOutside, [&](std::string_view word) {
      return entry.key().find(word) != std::string::npos;
    });
    entry = reaches ? options.erase(entry) : std::next(entry);
  }
  if (!settings.custom_ops.empty()) options["custom_ops_library"] = settings.custom_ops[0];
  if (!settings.provider.is_cpu()) {
    options["provider_options"] =
        Json::array({{{settings.provider.key, settings.provider.options}}});
  } else if (options.contains("provider_options")) {
    options["provider_options"] = Json::array();
  }
}

// The depth is bounded by the reader of the config.
void confine_all(Json& entry, const OrtSettings& settings) {
  if (!entry.is_structured()) return;
  for (const auto& [key, item] : entry.items()) {
    if (key == "session_options" && item.is_object()) {
      confine(item, settings);
    } else if (key == "run_options" && item.is_object()) {
      confine(item, {});
    } else {
      confine_all(item, settings);
    }
  }
}

}  // namespace

fs::path runnable_folder(const Folder& folder, const OrtSettings& settings,
                         const fs::path& scratch) {
  Json config = *folder.config;
  if (!settings.provider.is_cpu())
    config["model"]["decoder"].emplace("session_options", Json::object());
  confine_all(config, settings);
  // The runtime's parser takes no byte order mark.
  if (config == *folder.config && MappedFile(folder.path / kGenaiConfig).text().starts_with('{'))
    return fs::absolute(folder.path);
  for (const auto& entry : fs::directory_iterator(fs::absolute(folder.path))) {
    if (entry.path().filename() != kGenaiConfig)
      fs::create_symlink(entry.path(), scratch / entry.path().filename());
  }
  write_text(scratch / kGenaiConfig, config.dump(1));
  return scratch;
}

}  // namespace driftline
