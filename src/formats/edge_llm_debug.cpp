// TensorRT Edge-LLM's debug tensors, `step_000_prefill.safetensors`, and what its script captures
// from Hugging Face, `hf_step_000_prefill.safetensors`. Each engine counts its own steps, so the
// vision and audio engines are streams.
#include <algorithm>

#include "formats/listing.h"
#include "formats/readers.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

// A block's output goes by the script's label on both sides.
void name_record(Record& record) {
  record.name.erase(std::min(record.name.rfind(" [profile "), record.name.size()));
  std::string_view rest = record.name;
  if (const auto layer = take_number(rest, "/model/layers."); layer && rest == "/Add_1_output_0") {
    record.node = record.name;
    record.name = "layers." + std::to_string(*layer) + ".hidden_states";
  } else if (const auto block = take_number(rest, "/blocks."); block && rest == "/Add_1_output_0") {
    record.node = record.name;
    record.name = "vision.blocks." + std::to_string(*block) + ".hidden_states";
  }
  if (record.name.ends_with(".hidden_states")) {
    const std::size_t start = record.name.starts_with("vision.") ? record.name.find('.') + 1 : 0;
    record.module = record.name.substr(start, record.name.rfind('.') - start);
  }
  if (record.name == "logits") record.role = Role::output;
}

}  // namespace

bool is_edge_llm_step(const fs::path& entry) {
  const std::string name = entry.filename();
  const auto has = [&](const char* label) { return name.find(label) != std::string::npos; };
  return (name.starts_with("step_") || name.starts_with("hf_step_")) &&
         name.ends_with(".safetensors") &&
         (has("_prefill") || has("_decode") || has("_vision") || has("_audio"));
}

Trace read_edge_llm_debug(const fs::path& folder) {
  Trace trace;
  std::vector<fs::path> files = entries_of(folder, is_edge_llm_step);
  const auto engine_step = [](const fs::path& file) { return number_in_name(file, "step_"); };
  // The script may have saved its captures beside the engine's.
  if (std::ranges::any_of(files, [&](const fs::path& f) { return engine_step(f).has_value(); }))
    std::erase_if(files, [&](const fs::path& file) { return !engine_step(file); });
  std::ranges::sort(files);
  for (const fs::path& file : files) {
    const std::string name = file.filename();
    Trace step = read_safetensors(ByteReader::open(file));
    trace.ordered = trace.ordered && step.ordered;
    for (Record& record : step.records) {
      name_record(record);
      record.step = engine_step(file).value_or(number_in_name(file, "hf_step_").value_or(0));
      if (name.find("_vision") != std::string::npos) record.stream = "vision";
      if (name.find("_audio") != std::string::npos) record.stream = "speech";
    }
    absorb(trace, std::move(step));
  }
  return trace;
}

}  // namespace driftline
