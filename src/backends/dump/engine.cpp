#include "backends/openers.h"
#include "formats/listing.h"
#include "formats/open.h"
#include "graph/read.h"
#include "pass/edge_llm.h"
#include "support/text.h"

namespace driftline {
namespace {

class DumpEngine final : public Engine {
 public:
  explicit DumpEngine(const Launch& launch) : recording_{open_trace(launch.part.file)} {
    traits_ = {.name = "the dump", .records = true, .plays_back = true};
    if (recording_.trace.format == "edge-llm" && launch.request.reference.layers == 0)
      find_layers(launch.request.inputs.file);
  }

  void load() override {}
  void run(const PreparedInputs& /*inputs*/, Phase /*phase*/, bool /*more*/) override {}
  Observed observe() override { return std::move(recording_); }

  void describe(Evidence& evidence) override {
    if (traits_.layers > 0)
      evidence.notes.push_back("the reference was cut to " + counted(traits_.layers, "layer"));
  }

 private:
  // Both sides of Edge-LLM's few-layer validation run a model that is cut short. The inputs may be
  // the other side's dump, which says so.
  void find_layers(const std::string& inputs) {
    Metadata stated = recording_.trace.metadata;
    if (!inputs.empty() && holds_run(inputs)) stated.merge(open_trace(inputs).metadata);
    std::string_view count = stated["num_layers"];
    traits_.layers = take_number(count, "").value_or(0);
    if (traits_.layers > 0) return;
    traits_.layers = layers_in(recording_.trace);
    recording_.guessed_layers = traits_.layers;
  }

  Recording recording_;
};

}  // namespace

bool is_dump(const std::filesystem::path& candidate) {
  return !onnx::looks_like_model(candidate) && holds_run(candidate);
}

std::unique_ptr<Engine> open_dump(const Launch& launch) {
  return std::make_unique<DumpEngine>(launch);
}

}  // namespace driftline
