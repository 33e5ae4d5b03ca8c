#include "tune/oracle.h"

#include <algorithm>

#include "graph/cache_ports.h"
#include "judge/profile.h"
#include "support/progress.h"

namespace driftline {
namespace {

constexpr std::size_t kBatchRows = 4;
constexpr std::size_t kProbeShare = 4;  // probes see a quarter of the search's batches

constexpr double kSameCache = 0.1;

bool gives_cache(const onnx::Graph& graph) { return graph.outputs.size() > 2; }

}  // namespace

Oracle::Oracle(Reference& reference, const onnx::Model& model, SampleSet samples,
               const std::function<TensorMap(const TensorMap&)>& baseline)
    : reference_(reference),
      graph_(model.graph),
      convention_(convention_of(model)),
      samples_(std::move(samples)),
      sets_(samples_.deal()) {
  const PreparedInputs inputs = prepare(samples_.batches(sets_[0], 2).at(0));
  const TensorMap results = baseline(inputs.feeds);
  const std::vector<NamedTensor> options = reference_.forward(gives_cache(graph_), nullptr);
  for (const onnx::Port& port : graph_.outputs) {
    const auto result = results.find(port.name);
    std::optional<std::pair<double, std::size_t>> best;
    for (std::size_t place = 0; result != results.end() && place < options.size(); ++place) {
      const Tensor& own = options[place].tensor;
      if (own.size() != result->second.size()) continue;
      const std::vector<std::uint8_t> padded = padded_entries(own.shape, inputs.token_masks);
      const double error = profile_error(own, result->second, {.padded = padded}).error();
      if (!best || error < best->first) best = {error, place};
    }
    // A cache may be laid out in the port's own way; what it does to the other outputs still
    // counts.
    if (onnx::is_named_as_present(port.name) && !(best && best->first < kSameCache)) continue;
    if (!best) {
      throw Error("the model's output `" + port.name + "` matches none of the reference's")
          .help("export the model with the outputs that the reference returns");
    }
    places_.push_back(best->second);
    names_.push_back(port.name);
  }
}

Batch Oracle::make_batch(const InputSources& inputs) {
  const PreparedInputs prepared = prepare(inputs);
  Batch batch{prepared.feeds};
  for (const auto& [own_name, tensor] : reference_.forward(gives_cache(graph_), &places_)) {
    const std::string& name = names_[batch.outputs.size()];
    const bool logits = (own_name.ends_with("logits") || name.ends_with("logits")) &&
                        tensor.shape.size() >= 2 && tensor.shape.back() > 1;
    batch.outputs.push_back(
        {name, tensor, logits, padded_entries(tensor.shape, prepared.token_masks)});
  }
  return batch;
}

const std::vector<Batch>& Oracle::search_batches() {
  if (!search_.empty()) return search_;
  std::int64_t held = 0;
  const std::vector<InputSources> batches =
      samples_.batches(sets_[0], std::clamp<std::size_t>(sets_[0].size() / 2, 1, kBatchRows));
  for (const InputSources& inputs : batches) {
    cut_short_ = held > kMostHeldBytes;
    if (cut_short_) break;
    show_progress("running the reference",
                  static_cast<double>(search_.size()) / static_cast<double>(batches.size()));
    for (const Expected& output : search_.emplace_back(make_batch(inputs)).outputs)
      held += output.tensor.bytes();
  }
  return search_;
}

void Oracle::for_each_batch(int set, const std::function<void(const Batch&)>& visit) {
  if (set > kSearchSet) {
    for (const InputSources& inputs : samples_.batches(sets_.at(set), kBatchRows))
      visit(make_batch(inputs));
    return;
  }
  const std::size_t count = search_batches().size();
  std::ranges::for_each(
      std::span(search_).first(set == kProbeSet ? (count + kProbeShare - 1) / kProbeShare : count),
      visit);
}

TensorMap Oracle::first_feeds(std::size_t rows) {
  return prepare(samples_.batches(sets_[0], rows).at(0)).feeds;
}

}  // namespace driftline
