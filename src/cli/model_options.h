// The options shared by the commands that run a model.
#pragma once
#include <filesystem>
#include <vector>

#include "cli/command.h"
#include "driftline/check.h"

namespace driftline {

// Adds the options that fill these three.
void add_model_options(std::vector<Option>& options, ReferenceSource& reference,
                       InputRequest& inputs, EngineRequest& engine);

// Adds those of them that choose the engine and its provider.
Option llama_cpp_option(std::string& prefix);

void add_engine_options(std::vector<Option>& options, EngineRequest& engine);

// Completes `engine` from the common options. Throws Error for values out of range.
void finish_engine_options(EngineRequest& engine, const CommonOptions& common);

// The files and folders that a run reads: `models`, their external data, and the inputs.
std::vector<std::filesystem::path> files_read(const std::vector<std::string>& models,
                                              const InputRequest& inputs);

// The half of `inspect` that audits a folder. An empty provider means those in its config.
int inspect_folder(const std::filesystem::path& path, const EngineRequest& engine,
                   const CommonOptions& common);

}  // namespace driftline
