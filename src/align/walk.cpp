#include "align/walk.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <utility>

#include "graph/operators.h"
#include "support/progress.h"

namespace driftline {
namespace {

// Fused attention hides three matmuls; one more unconfirmed matmul means a fault.
constexpr int kPatience = 4;
// The tensors that an unconfirmed value was made from are kept for this many levels.
constexpr int kMemory = 12;
constexpr std::size_t kMostFollowers = 4;
constexpr std::size_t kMostStandIns = 8;
constexpr std::size_t kMostEarlierValues = 8;

class Walk {
 public:
  Walk(Alignment& alignment, std::span<const OutputPair> outputs, const DivergenceHandler& handler,
       ChartRecorder* recorder)
      : at_(alignment),
        graph_(alignment.graph),
        outputs_(outputs),
        handler_(handler),
        recorder_(recorder),
        done_(graph_.operations.size()) {
    at_.provenance.assign(graph_.values.size(), {});
    for (const OutputPair& output : outputs) compared_.insert(output.value);
  }

  // A recording keeps the sizes that its values gave, such as the tokens that a router picked for
  // each expert. Going on from the candidate's tensors may give others.
  WalkSummary run(const std::function<void()>& end_of_level) {
    try {
      walk_levels(end_of_level);
    } catch (const ReplayFailure& failure) {
      summary_.broken.emplace(latest_, failure.reason());
      summary_.operations = std::ranges::count_if(graph_.live, [&](int index) {
        const Operation& operation = graph_.operations[index];
        return done_[index] && !operation.is_data_movement() &&
               !at_.provenance[operation.outputs[0]].unconfirmed;
      });
    }
    return summary_;
  }

 private:
  void walk_levels(const std::function<void()>& end_of_level) {
    std::map<int, std::vector<int>> levels;
    for (const int index : graph_.live) {
      const Operation& operation = graph_.operations[index];
      if (!graph_.is_activation(operation.outputs[0])) continue;
      levels[graph_.values[operation.outputs[0]].level].push_back(index);
      summary_.operations += operation.is_data_movement() ? 0 : 1;
    }
    start_from_inputs();
    for (const auto& [level, operations] : levels) {
      show_progress("replaying the reference", level / (levels.rbegin()->first + 1.0));
      for (const int index : operations) {
        step(index);
        while (std::exchange(realigned_, false)) step_again();
      }
      while (stalled(level) && recover()) {
      }
      end_of_level();
      release(level);
    }
    judge_outputs();
  }

  void start_from_inputs() {
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
      if (graph_.values[value].kind != Value::Kind::input || !graph_.is_activation(value)) continue;
      const Tensor expected = at_.replay.evaluate(value);
      at_.replay.pin(value, expected);
      open_.insert(value);
      if (const auto match = at_.matcher.find(value, expected, 0);
          match && match->agreement.agrees())
        at_.window.mark_matched(match->pair.name, value);
    }
  }

  // `rows[order]`, where the order does not depend on the signal as a router's does.
  void note_reordering(const Operation& operation) {
    if (!operation.is({"index", "index_select"}) || operation.inputs.size() != 2) return;
    const auto source = operation.value("self");
    const ValueId order = operation.inputs[operation.inputs[0] == source ? 1 : 0];
    if (!source || graph_.is_activation(order) || graph_.values[order].dtype != DType::i64) return;
    const Shape& shape = graph_.values[*source].shape;
    if (shape.size() > 1 && graph_.values[order].shape == Shape{shape[0]})
      at_.matcher.note_order(at_.replay.evaluate(order), shape.size() > 2 ? shape[1] : 1);
  }

  void step(int index) {
    const Operation& operation = graph_.operations[index];
    done_[index] = true;
    latest_ = index;
    note_reordering(operation);
    Provenance state{.origin = index};
    for (const ValueId input : operation.inputs) {
      const Provenance& before = at_.provenance[input];
      state.level = std::max(state.level, before.level);
      if (before.unconfirmed && (!state.unconfirmed || before.depth > state.depth))
        state = {true, before.depth, state.level, before.origin};
    }
    state.unconfirmed |= !operation.is_data_movement();
    state.level += operation.is_matmul() ? 1 : 0;
    state.depth += operation.is_matmul() ? 1 : 0;
    std::vector<ValueId> wanted;
    for (const ValueId value : operation.outputs) {
      if (at_.replay.is_pinned(value) ||
          (graph_.values[value].consumers.empty() && !compared_.contains(value)))
        continue;
      at_.replay.drop(value);
      near_.erase(value);
      at_.provenance[value] = state;
      open_.insert(value);
      if (state.unconfirmed && !at_.patterns.inner.contains(value)) wanted.push_back(value);
    }
    if (wanted.empty()) return;
    at_.window.advance_to(state.level + 1);
    const std::vector<Tensor> results = at_.replay.evaluate(wanted);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      at_.replay.hold(wanted[i], results[i]);
      const auto match = at_.matcher.find(wanted[i], results[i], state.level);
      if (match && match->agreement.agrees()) {
        accept(*match, results[i]);
      } else if (match && !at_.window.is_matched(at_.window.source_of(match->pair.name))) {
        near_[wanted[i]] = *match;
      }
    }
  }

  // A slight fault can sink below the floor of a later point. It shows in that the candidate's
  // own tensor explains that point much better than the reference's does.
  void explain_faint(const Match& match) {
    const ValueId value = match.pair.value;
    Localizer localizer(at_, handler_);
    for (const int index : at_.replay.span(value)) {
      for (const ValueId input : graph_.operations[index].inputs) {
        const auto near = near_.extract(input);
        const double error = match.agreement.error;
        // A large difference that leaves only rounding is a rewrite, such as a bias under a
        // softmax.
        if (!near || error < 2 * match.agreement.floor ||
            near.mapped().agreement.error > kMostDilution * error)
          continue;
        const auto result =
            at_.replay.attempt(value, Change().with(input, near.mapped().pair.tensor));
        if (result && at_.judge.distance(value, *result, match.pair.tensor) < 0.5 * error)
          localizer.explain(near.mapped().pair, index, true);
      }
    }
    for (const auto& [paired, pair] : localizer.paired()) align(pair, pair.tensor);
    realigned_ |= !localizer.paired().empty();
  }

  void accept(const Match& match, const Tensor& expected) {
    const ValueId value = match.pair.value;
    if (!near_.empty()) explain_faint(match);
    survey(match, expected);
    align(match.pair, continuation(match, expected));
    summary_.confirmed.insert(graph_.values[value].producer);
    if (match.agreement.vacuous && summary_.vacuous < 0) summary_.vacuous = value;
  }

  void survey(const Match& match, const Tensor& expected) {
    if (recorder_ == nullptr) return;
    recorder_->note({match.pair.value, match.pair.name, expected, match.pair.tensor,
                     Standing::agrees, match.agreement.floor, match.agreement.excess,
                     at_.judge.padded(match.pair.value, expected.shape)});
  }

  // The tensor to continue from: the candidate's, except at padded tokens where the two disagree.
  // Keeping the reference's there lets any effect on real tokens show later. But a padded token
  // may have no key to attend to, and any finite result of that is as good as another.
  [[nodiscard]] Tensor continuation(const Match& match, const Tensor& expected) const {
    const bool masked = graph_.values[match.pair.value].feeds_softmax;
    if (!match.agreement.only_padding && !masked) return match.pair.tensor;
    const std::vector<std::uint8_t> padded = at_.judge.padded(match.pair.value, expected.shape);
    if (padded.empty()) return match.pair.tensor;
    if (!is_float(expected.dtype)) return expected;
    const bool attends = std::ranges::any_of(at_.replay.span(match.pair.value), [&](int index) {
      return graph_.operations[index].is({"softmax", "safe_softmax"});
    });
    std::vector<float> merged = Floats(match.pair.tensor).copy();
    const Floats ref(expected);
    for (std::int64_t i = 0; i < ref.size(); ++i) {
      if (padded[i] == 0) continue;
      if (attends) {
        merged[i] = std::isfinite(merged[i]) ? merged[i] : 0;
      } else if (match.agreement.only_padding || ref[i] <= kMaskFill) {
        merged[i] =
            ref[i];  // a row of minus infinity would give NaN, and the reference's fill does not
      }
    }
    return make_tensor(expected.shape, std::move(merged));
  }

  void align(const Pair& pair, const Tensor& tensor) {
    at_.replay.pin(pair.value, tensor);
    at_.window.mark_matched(pair.name, pair.value);
    summary_.matched.emplace(pair.name, Pair{pair.value, pair.name, pair.layout});
    Provenance& state = at_.provenance[pair.value];
    // A few integers can agree by chance, so their level in the candidate is not trusted.
    const bool telling = is_float(tensor.dtype) && tensor.size() >= kTellingValues;
    state = {.level = telling ? at_.window.flow().value(pair.name).level : state.level};
  }

  // A value is open until every operation that reads it has run.
  void close_finished() {
    std::erase_if(open_, [&](ValueId value) {
      return !compared_.contains(value) &&
             std::ranges::all_of(graph_.values[value].consumers,
                                 [&](int index) { return done_[index]; });
    });
  }

  // Whether some value has gone unconfirmed for kPatience matmuls, on its own path or while it
  // waited for another branch of the model.
  bool stalled(int level) {
    close_finished();
    return std::ranges::any_of(open_, [&](ValueId value) {
      const Provenance& state = at_.provenance[value];
      return state.unconfirmed && state.depth > 0 &&
             std::max(state.depth, level - graph_.values[value].level) >= kPatience;
    });
  }

  // The operations between the open values and the pinned ones, in order.
  [[nodiscard]] std::set<int> pending() const {
    std::set<int> operations;
    for (const ValueId value : open_) {
      for (const int index : at_.replay.span(value)) {
        if (graph_.is_activation(graph_.operations[index].outputs[0])) operations.insert(index);
      }
    }
    return operations;
  }

  bool recover() {
    const std::set<int> operations = pending();
    for (const bool earlier : {false, true}) {
      for (const int index : operations) {
        if (!graph_.weight_of(graph_.operations[index]) ||
            !anchors_tried_.emplace(index, earlier).second)
          continue;
        if (!recover_at(index, operations, earlier)) continue;
        anchors_tried_.clear();
        step_again();
        return true;
      }
    }
    return false;
  }

  void step_again() {
    close_finished();
    for (const int index : pending()) step(index);
  }

  // The anchor's result, and what follows before the next matmul: the candidate may have folded
  // a norm or fused an activation into it.
  [[nodiscard]] std::vector<ValueId> followers(int anchor, const std::set<int>& operations) const {
    std::vector<ValueId> found{graph_.operations[anchor].outputs[0]};
    std::set<ValueId> reached(found.begin(), found.end());
    for (const int index : operations) {
      const Operation& operation = graph_.operations[index];
      const ValueId result = operation.outputs[0];
      if (operation.is_matmul() || std::ranges::none_of(operation.inputs, [&](ValueId input) {
            return reached.contains(input);
          }))
        continue;
      reached.insert(operation.outputs.begin(), operation.outputs.end());
      if (!operation.is_data_movement() && !at_.patterns.inner.contains(result) &&
          found.size() < kMostFollowers)
        found.push_back(result);
    }
    return found;
  }

  // Tries stand-ins for the anchor's input, or with `earlier` for the values just before that,
  // since the candidate may have folded those steps into the anchor's weights.
  bool recover_at(int anchor, const std::set<int>& operations, bool earlier) {
    const Operation& operation = graph_.operations[anchor];
    const int level = at_.provenance[operation.outputs[0]].level;
    at_.window.advance_to(level + 2);
    std::vector<ValueId> inputs{*std::ranges::find_if(
        operation.inputs, [&](ValueId input) { return graph_.is_activation(input); })};
    if (earlier) {
      const ValueId direct = inputs[0];
      inputs.clear();
      const std::vector<int> span = at_.replay.span(direct);
      for (const int index : std::views::reverse(span)) {
        const ValueId value = graph_.operations[index].outputs[0];
        const bool near = graph_.is_activation(value) &&
                          graph_.values[value].level == graph_.values[direct].level;
        if (near && value != direct && !graph_.operations[index].is_data_movement() &&
            inputs.size() < kMostEarlierValues)
          inputs.push_back(value);
      }
    }
    const std::vector<std::string> names = stand_ins(level, earlier);
    const std::vector<ValueId> targets = followers(anchor, operations);
    for (const ValueId input : inputs) {
      const Tensor expected = at_.replay.evaluate(input);
      const std::vector<Guess> guesses = at_.matcher.guesses(input, expected, names, false);
      for (const Guess& guess : std::views::take(guesses, kMostStandIns)) {
        if (confirm(at_.matcher.pair(input, expected, guess), anchor, targets, level)) return true;
      }
    }
    return false;
  }

  // The candidate's activations that unaligned matmuls read, or with `any` all of them; those
  // nearest the level first.
  [[nodiscard]] std::vector<std::string> stand_ins(int level, bool any) const {
    const onnx::Flow& flow = at_.window.flow();
    std::vector<std::string> names;
    std::ranges::copy_if(
        at_.window.activations(), std::back_inserter(names), [&](const std::string& name) {
          return any || std::ranges::any_of(flow.value(name).consumers, [&](int index) {
                   const onnx::Node& node = flow.node(index);
                   const bool reads_codes =
                       node.op == "Sub" && !node.origin.empty();  // a lowered integer matmul
                   return reads_codes ||
                          (onnx::matmul_count(node) > 0 && !at_.window.is_matched(node.outputs[0]));
                 });
        });
    std::ranges::stable_sort(names, {}, [&](const std::string& name) {
      return std::abs(flow.value(name).level + 1 - level);
    });
    return names;
  }

  bool confirm(const Pair& stand_in, int anchor, const std::vector<ValueId>& targets, int level) {
    const Change change = Change().with(stand_in.value, stand_in.tensor);
    std::vector<Tensor> results;
    try {
      results = at_.replay.evaluate(targets, change);
    } catch (const Error&) {
      return false;  // its values are not even valid here, such as indices out of range
    }
    for (std::size_t i = 0; i < targets.size(); ++i) {
      const auto match = at_.matcher.find(targets[i], results[i], level, &stand_in);
      if (!match || !match->agreement.agrees() || at_.window.is_matched(match->pair.name)) continue;
      const onnx::Flow& flow = at_.window.flow();
      if (flow.value(match->pair.name).level <= flow.value(stand_in.name).level) continue;
      Localizer localizer(at_, handler_);
      localizer.explain(stand_in, anchor);
      for (const auto& [value, pair] : localizer.paired()) align(pair, pair.tensor);
      survey(*match, results[i]);
      align(match->pair, continuation(*match, results[i]));
      return true;
    }
    return false;
  }

  void release(int level) {
    close_finished();
    for (const int index : pending()) {
      for (const ValueId value : graph_.operations[index].outputs) {
        const bool old = graph_.values[value].level < level - kMemory && !compared_.contains(value);
        if (old && at_.replay.is_held(value)) at_.replay.pin(value, at_.replay.evaluate(value));
      }
    }
    std::set<ValueId> kept = open_;
    int lowest = std::numeric_limits<int>::max();
    for (const int index : pending()) {
      const Operation& operation = graph_.operations[index];
      kept.insert(operation.inputs.begin(), operation.inputs.end());
      const ValueId result = operation.outputs[0];
      if (at_.provenance[result].unconfirmed && !compared_.contains(result))
        lowest = std::min(lowest, at_.provenance[result].level);
    }
    for (const ValueId value : open_) {
      if (graph_.values[value].level == level)
        lowest = std::min(lowest, at_.provenance[value].level);
    }
    if (recorder_ != nullptr) recorder_->keep_only(kept);
    at_.replay.keep_only(kept);
    std::erase_if(near_, [&](const auto& item) { return !kept.contains(item.first); });
    if (lowest != std::numeric_limits<int>::max()) at_.window.release_below(lowest);
  }

  void judge_outputs() {
    at_.window.advance_to(std::numeric_limits<int>::max());
    while (stalled(std::numeric_limits<int>::max()) && recover()) {
    }
    const OutputPair* current = nullptr;
    const DivergenceHandler handler = [&](Divergence divergence) {
      divergence.only_in_cache = static_cast<bool>(current->read);
      if (divergence.end.name == current->name) divergence.read = current->read;
      handler_(divergence);
    };
    Localizer localizer(at_, handler);
    for (const OutputPair& output : outputs_) {
      const Tensor& tensor = *at_.window.stepper().find(output.name);
      const Layout flat{{tensor.size()}, {1}};
      current = &output;
      const Tensor read = output.read ? output.read(tensor, at_.replay.evaluate(output.value))
                                      : flat.apply(tensor, graph_.values[output.value].shape);
      localizer.explain({output.value, output.name, flat, read}, -1);
    }
  }

  Alignment& at_;
  const ReferenceGraph& graph_;
  std::span<const OutputPair> outputs_;
  const DivergenceHandler& handler_;
  ChartRecorder* recorder_;
  std::vector<bool> done_;
  std::set<ValueId> compared_;
  std::set<ValueId> open_;  // made, and still to be read
  std::map<ValueId, Match>
      near_;  // unconfirmed values with a candidate tensor just beyond rounding
  std::set<std::pair<int, bool>> anchors_tried_;
  bool realigned_ = false;  // so unconfirmed values made from the old tensors are stale
  int latest_ = 0;          // the operation of the last step
  WalkSummary summary_;
};

}  // namespace

WalkSummary walk(Alignment& alignment, std::span<const OutputPair> outputs,
                 const DivergenceHandler& handler, const std::function<void()>& end_of_level,
                 ChartRecorder* recorder) {
  return Walk(alignment, outputs, handler, recorder).run(end_of_level);
}

}  // namespace driftline
