// The options shared by `convert`, `bench` and `tune`.
#pragma once
#include "cli/model_options.h"
#include "convert/converter.h"
#include "timing/race.h"

namespace driftline {

void add_schedule_options(std::vector<Option>& options, Schedule& schedule);
void require_in_range(const Schedule& schedule);

void add_convert_options(std::vector<Option>& options, ConvertOptions& convert);

// --reference, for a command that needs one only to turn prompts, pictures and sound into tensors.
void add_preprocessor_option(std::vector<Option>& options, ReferenceSource& reference);

// Throws Error unless a model can be written there without replacing one of `inputs`.
void require_model_writable(const std::filesystem::path& output, const CommonOptions& common,
                            std::span<const std::filesystem::path> inputs);

}  // namespace driftline
