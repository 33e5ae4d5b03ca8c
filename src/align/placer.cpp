#include "align/placer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/lists.h"
#include "support/progress.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr std::size_t kNamedOptions = 6;
constexpr std::size_t kUnnamedOptions = 28;
constexpr std::size_t kPlaceWitnesses = 12;
constexpr int kProductsAhead = 20;
constexpr int kMostAnchors = 256;
constexpr int kMostFailures = 8;

// The distance between two tensors once both have unit norm, so that a wrong factor hides nothing.
double angle(std::vector<float> ref, const std::vector<float>& got) {
  const auto size = [](const std::vector<float>& values) {
    return std::transform_reduce(values.begin(), values.end(), 0.0, std::plus<>(),
                                 [](float x) { return std::isfinite(x) ? std::abs(x) : 0; });
  };
  const double factor = size(got) / size(ref);
  for (float& value : ref) value = static_cast<float>(value * factor);
  return sample_distance(ref, got);
}

class Placer {
 public:
  Placer(Reference& reference, const Replay::Substitute& substitute,
         const std::vector<Observation>& observations)
      : graph_(reference.graph()), replay_(reference, substitute) {
    for (const Observation& observation : observations) {
      for (const Assembly& reading : observation.readings) {
        std::vector<std::size_t>& sized = by_size_[element_count(reading.joining.shape)];
        if (sized.empty() || sized.back() != states_.size()) sized.push_back(states_.size());
      }
      states_.push_back({observation.named, {&observation}, {&observation}});
    }
  }

  double misfit() {
    for (State& state : states_) state.awaited = -1;
    sweep(0);
    double total = 0;
    for (const State& state : states_) total += state.best.distance;
    return total / static_cast<double>(std::max<std::size_t>(states_.size(), 1));
  }

  std::vector<TensorMatch> run() {
    sweep(0);
    int failures = 0;
    int anchors = 0;
    for (std::size_t i = 0; i < states_.size(); ++i) {
      if (failures == kMostFailures || anchors == kMostAnchors || !is_suspect(i)) continue;
      const bool anchored = recover(i);
      failures = anchored ? 0 : failures + 1;
      anchors += anchored ? 1 : 0;
    }
    std::vector<TensorMatch> matches;
    for (std::size_t i = 0; i < states_.size(); ++i) {
      const State& state = states_[i];
      if (is_placed(state)) {
        matches.push_back(state.best);
      } else if (state.scaled.distance < kUnmistakable && !is_covered(i)) {
        matches.push_back(state.scaled);
      }
    }
    std::ranges::stable_sort(matches, {}, [&](const TensorMatch& one) {
      return std::tuple(graph_.values[one.value].producer, one.value, !one.observation->firm,
                        one.distance);
    });
    return matches;
  }

 private:
  struct State {
    ValueId awaited = -1;  // by its name
    TensorMatch best;
    TensorMatch scaled;  // the best if a factor is allowed
    bool fixed = false;
  };

  struct View {
    Layout layout;
    std::vector<std::int64_t> positions;
  };

  // A value of the reference, with its samples cached for each set of positions that was asked for.
  struct Sampled {
    ValueId value;
    Tensor tensor;
    std::map<const View*, std::vector<float>> samples;
  };

  static bool is_placed(const State& state) {
    return state.fixed || state.best.distance < kResembles;
  }

  // A fused tensor is matched either whole or as its parts, never both.
  [[nodiscard]] bool is_covered(std::size_t index) const {
    const Observation& expected = *states_[index].best.observation;
    const auto covers = [&](const State& other) {
      const Observation& got = *other.best.observation;
      return got.source == expected.source && got.parts != expected.parts && is_placed(other);
    };
    return std::ranges::any_of(states_, covers);
  }

  const std::vector<View>& views(const Sampling& sampling, const Shape& shape) {
    const auto [found, is_new] = views_.try_emplace({&sampling, shape});
    if (!is_new) return found->second;
    for (const Layout& layout : layouts_for(sampling, shape)) {
      View& view = found->second.emplace_back(View{layout, sampling.positions});
      for (std::int64_t& position : view.positions) position = layout.position(position);
    }
    return found->second;
  }

  // Whoever reads an output of the reference's shape takes its axes to be the reference's.
  static bool is_read_as_is(const Observation& observation, const Assembly& reading,
                            const Sampled& expected) {
    const Record& record = *observation.source->record;
    return record.role == Role::output && !record.name.starts_with("present") &&
           !observation.source->by_token &&
           squeezed(reading.joining.shape) == squeezed(expected.tensor.shape);
  }

  // The best way to read an observation as this value. With `scaled` a common factor is ignored,
  // and the usual layout wins unless another is clearly closer.
  TensorMatch fit(const Observation& observation, Sampled& expected, bool scaled) {
    TensorMatch best{&observation};
    for (const Assembly& reading : observation.readings) {
      const std::vector<View>& all = views(*reading.sampling, expected.tensor.shape);
      for (const View& view :
           first_of(all, is_read_as_is(observation, reading, expected) ? 1 : all.size())) {
        std::vector<float>& samples = expected.samples[&view];
        for (std::size_t i = samples.size(); i < view.positions.size(); ++i)
          samples.push_back(static_cast<float>(expected.tensor.at(view.positions[i])));
        const double distance = scaled ? std::min(angle(samples, reading.samples), kUnrelated)
                                       : sample_distance(samples, reading.samples);
        // Partial sums come from matmuls. Elsewhere, ranks that differ should have been copies.
        const bool doubtful = reading.joining.kind == Joining::Kind::sum &&
                              (scaled || distance > kUnmistakable) &&
                              matmul_behind(graph_, expected.value) < 0;
        if (!doubtful && (best.value < 0 || distance < 0.9 * best.distance))
          best = {&observation, expected.value, &reading, view.layout, distance};
      }
    }
    return best;
  }

  [[nodiscard]] bool is_candidate(ValueId value) const {
    const Value& described = graph_.values[value];
    return graph_.is_activation(value) && is_float(described.dtype) &&
           by_size_.contains(element_count(described.shape));
  }

  void consider(Sampled& expected) {
    for (const std::size_t index : by_size_.at(expected.tensor.size())) {
      State& state = states_[index];
      if (state.fixed) continue;
      const TensorMatch plain = fit(*state.best.observation, expected, false);
      if (plain.distance < 0.98 * state.best.distance) state.best = plain;
      if (state.awaited >= 0 || state.best.distance < kResembles) continue;
      const TensorMatch scaled = fit(*state.best.observation, expected, true);
      if (scaled.distance < 0.9 * state.scaled.distance) state.scaled = scaled;
    }
  }

  // The values from `first` on that have the tensor's size and are made by arithmetic.
  [[nodiscard]] std::vector<ValueId> options_from(int first, const Observation& observation,
                                                  std::size_t most) const {
    std::vector<ValueId> options;
    for (auto at = std::ranges::lower_bound(graph_.live, first);
         at != graph_.live.end() && options.size() < most; ++at) {
      const Operation& operation = graph_.operations[*at];
      const ValueId value = operation.outputs[0];
      const auto fits = [&](const Assembly& reading) {
        return element_count(reading.joining.shape) == element_count(graph_.values[value].shape);
      };
      if (is_candidate(value) && !operation.is_data_movement() &&
          std::ranges::any_of(observation.readings, fits))
        options.push_back(value);
    }
    return options;
  }

  Tensor as_value(const TensorMatch& match, const Tensor& expected) const {
    return filled_from(expected, match.values(), match.unknown());
  }

  void fix(State& state, const TensorMatch& match, const Tensor& expected, bool by_name) {
    state.best = match;
    state.best.by_name = by_name;
    state.fixed = true;
    if (!replay_.is_pinned(match.value)) replay_.pin(match.value, as_value(match, expected));
  }

  // The next value that a name stands for, among those that depend on `value`.
  [[nodiscard]] const State* next_named(ValueId value) const {
    const State* next = nullptr;
    for (const State& state : states_) {
      if (state.fixed || state.awaited <= value ||
          (next != nullptr && next->awaited < state.awaited))
        continue;
      if (graph_.values[state.awaited].level > graph_.values[value].level + 2) continue;
      const std::vector<int> span = replay_.span(state.awaited);
      if (std::ranges::binary_search(span, graph_.values[value].producer)) next = &state;
    }
    return next;
  }

  // A tensor that is far from its name's value is wrong, or the name means a later value: SGLang's
  // `act_fn` includes the matmul with `up`. Returns that value if so.
  ValueId later_meaning(const State& state, const TensorMatch& named, Sampled& expected) {
    const Observation& observation = *named.observation;
    const std::vector<ValueId> options =
        options_from(graph_.values[expected.value].producer + 1, observation, kNamedOptions);
    const std::vector<Tensor> tensors =
        options.empty() ? std::vector<Tensor>() : replay_.evaluate(options);
    std::vector<Sampled> sampled;
    for (std::size_t i = 0; i < options.size(); ++i) {
      const double distance =
          fit(observation, sampled.emplace_back(Sampled{options[i], tensors[i]}), false).distance;
      // That later value's other operands are still the reference's, so a quantized run may be well
      // off.
      if (distance < std::min(kUnrelated, named.distance / 3)) return options[i];
    }
    const State* witness = next_named(state.awaited);
    if (witness == nullptr) return -1;
    const auto leaves = [&](Sampled& option) {
      const Tensor fed = as_value(fit(observation, option, true), option.tensor);
      Sampled result{witness->awaited,
                     replay_.evaluate(witness->awaited, Change().with(option.value, fed))};
      return fit(*witness->best.observation, result, false).distance;
    };
    const double as_named = leaves(expected);
    for (Sampled& option : sampled) {
      if (as_named > kUnmistakable && option.value < witness->awaited &&
          !is_awaited(option.value) && leaves(option) < as_named / 2)
        return option.value;
    }
    return -1;
  }

  [[nodiscard]] bool is_awaited(ValueId value) const {
    return contains(states_, value, &State::awaited);
  }

  void resolve(State& state, Sampled& expected) {
    const Observation& observation = *state.best.observation;
    const TensorMatch plain = fit(observation, expected, false);
    if (!observation.firm && state.best.distance < std::min(kUnmistakable, plain.distance / 4)) {
      state.fixed = true;  // an earlier value, as a block's result before the residual is added
      return;
    }
    if (!observation.firm && plain.distance > kUnmistakable && state.awaited == observation.named) {
      state.awaited = later_meaning(state, plain, expected);
      if (state.awaited >= 0) return;
    }
    TensorMatch chosen = plain.distance < kResembles ? plain : fit(observation, expected, true);
    chosen.distance = plain.distance;
    fix(state, chosen, expected.tensor, true);
  }

  [[nodiscard]] bool ends_span(const Operation& operation) const {
    return operation.is_matmul() ||
           std::ranges::any_of(operation.outputs, [&](ValueId value) { return is_awaited(value); });
  }

  void advance(std::span<const int> span) {
    const auto read_later = [&](ValueId value) {
      const std::vector<int>& readers = graph_.values[value].consumers;
      return !readers.empty() && readers.back() > span.back();
    };
    std::vector<ValueId> wanted;
    for (const int index : span) {
      std::ranges::copy_if(graph_.operations[index].outputs, std::back_inserter(wanted),
                           [&](ValueId value) {
                             return graph_.is_activation(value) && !replay_.is_pinned(value) &&
                                    (is_candidate(value) || read_later(value));
                           });
    }
    const std::vector<Tensor> tensors =
        wanted.empty() ? std::vector<Tensor>() : replay_.evaluate(wanted);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      replay_.hold(wanted[i], tensors[i]);
      held_.push_back(wanted[i]);
    }
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      Sampled expected{wanted[i], tensors[i]};
      if (!is_candidate(expected.value)) continue;
      consider(expected);
      for (State& state : states_) {
        if (!state.fixed && state.awaited == expected.value) resolve(state, expected);
      }
    }
    std::erase_if(held_, [&](ValueId value) {
      if (!read_later(value) && !replay_.is_pinned(value)) replay_.drop(value);
      return !read_later(value);
    });
  }

  void sweep(int first) {
    const std::span<const int> live(std::ranges::lower_bound(graph_.live, first),
                                    graph_.live.end());
    for (std::size_t start = 0, end = 0; end < live.size(); ++end) {
      if (end + 1 < live.size() && !ends_span(graph_.operations[live[end]])) continue;
      show_progress("aligning the dump",
                    static_cast<double>(end) / static_cast<double>(live.size()));
      advance(live.subspan(start, end + 1 - start));
      start = end + 1;
    }
  }

  // An unmatched tensor suggests a fault only if the match after it is clearly worse than the one
  // before.
  [[nodiscard]] bool is_suspect(std::size_t index) const {
    if (is_placed(states_[index]) || is_covered(index) || states_[index].best.value < 0)
      return false;
    const auto at = states_.begin() + static_cast<std::ptrdiff_t>(index);
    const auto next = std::find_if(at, states_.end(), is_placed);
    const auto before = std::find_if(std::make_reverse_iterator(at), states_.rend(), is_placed);
    const double incoming = before == states_.rend() || before->fixed ? 0 : before->best.distance;
    return next == states_.end() || next->best.distance > (2 * incoming) + 0.01;
  }

  // How much nearer the best of the next tensors comes to some value, when `option` is replaced.
  double gain_from(std::size_t index, ValueId option, const Tensor& fed) {
    std::set<ValueId> reached{option};
    std::vector<ValueId> wanted;
    int products = 0;
    for (auto at = std::ranges::upper_bound(graph_.live, graph_.values[option].producer);
         at != graph_.live.end() && products < kProductsAhead; ++at) {
      const Operation& operation = graph_.operations[*at];
      products += operation.is_matmul() ? 1 : 0;
      if (std::ranges::none_of(operation.inputs, [&](ValueId v) { return reached.contains(v); }))
        continue;
      for (const ValueId value : operation.outputs) {
        if (!replay_.is_pinned(value)) reached.insert(value);
        // Before the next matmul, any value resembles the tensor that was fed in, which proves
        // nothing.
        if (is_candidate(value) && !operation.is_data_movement() && !replay_.is_pinned(value) &&
            graph_.values[value].level > graph_.values[option].level)
          wanted.push_back(value);
      }
    }
    if (wanted.empty()) return 0;
    const std::vector<Tensor> tensors = replay_.evaluate(wanted, Change().with(option, fed));
    double gain = 0;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      Sampled expected{wanted[i], tensors[i]};
      for (const State& later : std::span(states_).subspan(index + 1).first(
               std::min(kPlaceWitnesses, states_.size() - index - 1))) {
        const double distance = fit(*later.best.observation, expected, false).distance;
        if (!later.fixed && distance < kResembles / 2)
          gain = std::max(gain, later.best.distance / std::max(distance, 1e-7));
      }
    }
    return gain;
  }

  // Makes the replay go on from the few matched tensors before `index`. Returns the first value
  // that this observation could be.
  int settle_before(std::size_t index) {
    std::vector<TensorMatch> earlier;
    for (State& state : std::span(states_).first(index)) {
      if (is_placed(state)) earlier.push_back(state.best);
      state.fixed = is_placed(state);
    }
    std::ranges::stable_sort(
        earlier, {}, [](const TensorMatch& one) { return std::pair(one.value, one.distance); });
    for (const TensorMatch& match : earlier) {
      if (!replay_.is_pinned(match.value))
        replay_.pin(match.value, as_value(match, replay_.evaluate(match.value)));
    }
    return earlier.empty()
               ? 0
               : graph_
                     .values[earlier[earlier.size() - std::min<std::size_t>(3, earlier.size())]
                                 .value]
                     .producer;
  }

  bool recover(std::size_t index) {
    constexpr double kTelling = 3;
    constexpr double kDecisive = 30;
    const Observation& observation = *states_[index].best.observation;
    std::vector<ValueId> options = options_from(settle_before(index), observation, kUnnamedOptions);
    const auto outside = [&](ValueId v) {
      return !is_within(graph_.producer(v)->module, observation.scope);
    };
    std::erase_if(options, [&](ValueId value) { return replay_.is_pinned(value); });
    if (!std::ranges::all_of(options, outside)) std::erase_if(options, outside);
    if (options.empty()) return false;
    const std::vector<Tensor> tensors = replay_.evaluate(options);
    std::vector<std::pair<TensorMatch, Tensor>> trials;
    for (std::size_t i = 0; i < options.size(); ++i) {
      Sampled expected{options[i], tensors[i]};
      trials.emplace_back(fit(observation, expected, true), tensors[i]);
    }
    std::ranges::stable_sort(trials, {}, [](const auto& trial) { return trial.first.distance; });
    const std::pair<TensorMatch, Tensor>* best = nullptr;
    double most = kTelling;
    for (const auto& trial : trials) {
      const double gain = gain_from(index, trial.first.value, as_value(trial.first, trial.second));
      if (gain > most) std::tie(best, most) = std::pair(&trial, gain);
      if (most > kDecisive) break;
    }
    if (best == nullptr) return false;
    // A matmul's result before its bias comes close too, and the next tensor then closer.
    TensorMatch chosen = best->first;
    Sampled expected{chosen.value, best->second};
    for (std::size_t next = index + 1, end = std::min(index + 3, states_.size()); next < end;
         ++next) {
      const TensorMatch rival = fit(*states_[next].best.observation, expected, true);
      if (is_placed(states_[next]) || rival.value < 0) continue;
      const double gain = gain_from(next, expected.value, as_value(rival, expected.tensor));
      if (gain > kTelling * most) std::tie(index, chosen, most) = std::tuple(next, rival, gain);
    }
    fix(states_[index], chosen, expected.tensor, false);
    for (State& state : std::span(states_).subspan(index)) {
      if (!state.fixed && state.best.value > best->first.value)
        state.best = state.scaled = {state.best.observation};
    }
    sweep(graph_.values[best->first.value].producer + 1);
    return true;
  }

  const ReferenceGraph& graph_;
  Replay replay_;
  std::vector<State> states_;  // in the dump's order
  std::map<std::int64_t, std::vector<std::size_t>> by_size_;
  std::map<std::pair<const Sampling*, Shape>, std::vector<View>> views_;
  std::vector<ValueId> held_;
};

}  // namespace

std::vector<TensorMatch> place(Reference& reference, const Replay::Substitute& substitute,
                               const std::vector<Observation>& observations) {
  return Placer(reference, substitute, observations).run();
}

double misfit(Reference& reference, const Replay::Substitute& substitute,
              const std::vector<Observation>& observations) {
  return Placer(reference, substitute, observations).misfit();
}

double distance_to(const TensorMatch& match, const Tensor& expected) {
  std::vector<float> samples;
  for (const std::int64_t position : match.reading->sampling->positions)
    samples.push_back(static_cast<float>(expected.at(match.layout.position(position))));
  return sample_distance(samples, match.reading->samples);
}

}  // namespace driftline
