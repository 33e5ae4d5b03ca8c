#include "tune/oracle.h"

#include <algorithm>

#include "graph/cache_ports.h"
#include "pass/outputs.h"
#include "support/progress.h"
#include "verdict/decide.h"

namespace driftline {
namespace {

constexpr std::size_t kBatchRows = 4;
constexpr std::size_t kProbeShare = 4;  // probes see a quarter of the search's batches

}  // namespace

Oracle::Oracle(Reference& reference, Engine& baseline, SampleSet samples, const Gate& gate)
    : reference_(reference),
      signature_(baseline.signature()),
      convention_(baseline.traits().convention),
      samples_(std::move(samples)),
      sets_(samples_.split()) {
  baseline.run(prepare(samples_.batches(sets_[0], 2).at(0)), Phase::prefill, false);
  reference.record(gives_cache());
  const ReferenceGraph& graph = reference.graph();
  const Outputs outputs = pair_outputs(reference, signature_.outputs, baseline.results().outputs);
  reference.forget_outputs();
  require_gate_applies(gate, outputs.errors);
  for (const Port& port : signature_.outputs) {
    const auto pair = std::ranges::find(outputs.pairs, port.name, &OutputPair::name);
    const bool paired = pair != outputs.pairs.end();
    // A cache may be laid out in the port's own way; what it does to the other outputs still
    // counts.
    if (onnx::is_named_as_present(port.name) &&
        !(paired && outputs.errors[pair - outputs.pairs.begin()].error() < kUnmistakable))
      continue;
    if (!paired) {
      throw Error("the model's output `" + port.name + "` matches none of the reference's")
          .help("export the model with the outputs that the reference returns");
    }
    const auto own = std::ranges::find(graph.outputs, pair->value, &ReferenceOutput::value);
    wanted_.emplace_back(own->module, own->name);
    paired_.emplace_back(port.name, graph.values[pair->value].axes);
  }
}

Batch Oracle::make_batch(const InputSources& inputs) {
  const PreparedInputs prepared = prepare(inputs);
  const std::vector<TokenMask>& masks = prepared.token_masks;
  const std::vector<Tensor> tensors = reference_.step(Lane::free, gives_cache(), wanted_);
  Batch batch{prepared.feeds};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, axes] = paired_[i];
    const Shape& shape = tensors[i].shape;
    batch.outputs.push_back({name, tensors[i], are_logits(name, wanted_[i].second, shape),
                             padded_entries(shape, resized(axes, shape, masks), masks)});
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
