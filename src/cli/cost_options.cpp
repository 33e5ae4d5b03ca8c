#include "cli/cost_options.h"

namespace driftline {

void add_schedule_options(std::vector<Option>& options, Schedule& schedule) {
  options.insert(
      options.end(),
      {{"--warmup", &schedule.warmup, "N", "Runs before timing starts (default: 3)"},
       {"--iterations", &schedule.iterations, "N", "Timed runs of each model (default: 10)"},
       {"--tokens", &schedule.tokens, "N",
        "Decode steps after prefill, for a decoder with a cache (default: 16)"}});
}

void require_in_range(const Schedule& schedule) {
  const auto require = [](const std::string& flag, int value, int least, int most) {
    if (value >= least && value <= most) return;
    throw Error(flag + " is out of range")
        .help("give a number from " + std::to_string(least) + " to " + std::to_string(most));
  };
  require("--warmup", schedule.warmup, 0, 1'000'000);
  require("--iterations", schedule.iterations, 1, 1'000'000);
  require("--tokens", schedule.tokens, 0, 8192);
}

void add_convert_options(std::vector<Option>& options, ConvertOptions& convert) {
  options.insert(
      options.end(),
      {{"--keep-fp32", &convert.keep_fp32, "GLOB",
        "Leave a module, a layer number or a node as it is; may be repeated"},
       {"--block-size", &convert.block_size, "N", "Weights that share a scale (default: 32)"}});
}

void add_preprocessor_option(std::vector<Option>& options, ReferenceSource& reference) {
  options.push_back({"--reference", &reference.name, "REFERENCE",
                     "The model whose tokenizer or processor makes the inputs"});
}

void require_model_writable(const std::filesystem::path& output, const CommonOptions& common,
                            std::span<const std::filesystem::path> inputs) {
  namespace fs = std::filesystem;
  if (std::error_code ignored; !output.has_filename() || (fs::exists(output, ignored) &&
                                                          !fs::is_regular_file(output, ignored)))
    throw Error("the output is not the path of a file")
        .at(output)
        .help("give one such as small.onnx");
  if (!common.json.empty() &&
      fs::weakly_canonical(fs::absolute(common.json)) == fs::weakly_canonical(fs::absolute(output)))
    throw Error("--json would overwrite the output").at(output).help("choose another path");
  require_writable(output, inputs);
  require_writable(onnx::data_path(output), inputs);
}

}  // namespace driftline
