#include "generate/sweep.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "support/progress.h"
#include "support/text.h"

namespace driftline {
namespace {

// Every remainder of 8 twice, and each side of the sizes that kernels work in.
constexpr std::int64_t kEveryLengthUpTo = 17;
constexpr std::array<std::int64_t, 9> kBlockEdges{31, 32, 33, 63, 64, 65, 127, 128, 129};
constexpr std::int64_t kLongest = 4200;  // eager attention needs memory in the square of it
// A server caches prefixes by blocks of up to 128 tokens, and a sweep has it prefill 256 at a time.
constexpr std::array<std::int64_t, 5> kServedLengths{1, 2, 17, 64, 129};
constexpr std::int64_t kPastOneBlock = 140;
constexpr std::int64_t kPastOneChunk = 270;

struct Trial {
  Shape lengths;
  bool left = false;
  bool alone = false;  // each row must give what it would give unpadded
  int steps = 0;
  int count = 1;  // tokens a step
  Arrival arrival = Arrival::together;
  bool requests = false;  // its rows are sent to a server, which pads nothing

  [[nodiscard]] std::int64_t size() const {
    return (std::ranges::max(lengths) + (static_cast<std::int64_t>(steps) * count)) *
           std::ssize(lengths);
  }

  [[nodiscard]] std::string describe(int step) const {
    std::string text = lengths.size() == 1
                           ? counted(lengths[0], "token")
                           : fmt::format("a batch of {} tokens", fmt::join(lengths, " and "));
    if (arrival == Arrival::after_prefix) text += ", most of them in the prefix cache";
    if (arrival == Arrival::staggered) text += ", the later ones sent while the first decodes";
    const bool chunked = requests && lengths[0] == kPastOneChunk;
    if (chunked) text += ", in chunks";
    if (chunked || arrival == Arrival::after_prefix) --step;  // the prompt takes two passes
    if (lengths.front() != lengths.back() && !requests)
      text += left ? ", padded on the left" : ", padded on the right";
    if (alone) text += ", against each row alone";
    if (step > 0)
      text +=
          ", then " + counted(step, "step") + (count > 1 ? " of " + counted(count, "token") : "");
    return text;
  }
};

class Sweep {
 public:
  Sweep(Generation& generation, InputSources sources, const PreparedInputs& first)
      : generation_(generation),
        evidence_(generation.session().evidence),
        reference_(generation.session().reference),
        engine_(generation.session().engine),
        sources_(std::move(sources)),
        cached_(engine_.has_cache(first)),
        masked_(!first.token_masks.empty()) {
    sources_.tensors.clear();
    sources_.request.prompts.clear();
  }

  void run(const std::vector<Trial>& all) {
    std::vector<Finding> known = std::exchange(evidence_.faults, {});
    const std::int64_t blamed = evidence_.blamed;
    generation_.forget_blame();
    std::int64_t passing = 0;  // the longest single prompt so far
    for (std::size_t i = 0; i < all.size() && evidence_.faults.empty(); ++i) {
      show_progress("sweeping", static_cast<double>(i) / static_cast<double>(all.size()));
      const bool plain = all[i].lengths.size() == 1 && all[i].steps == 0;
      if (!attempt(all[i]) || !plain) continue;
      if (!evidence_.faults.empty()) bisect(passing, all[i].lengths[0]);
      passing = all[i].lengths[0];
    }
    engine_.arrange(Arrival::together);
    if (const auto fault = evidence_.faults.empty() && evidence_.coverage.trials > 0
                               ? engine_.compare_with_fresh_session()
                               : std::nullopt)
      evidence_.faults.push_back(*fault);
    if (skipped_ > 0)
      evidence_.coverage.unexercised.push_back(counted(skipped_, "input") +
                                               " of the sweep that one side has no room for");
    if (known.empty()) return;
    for (const Finding& found : std::exchange(evidence_.faults, {})) {
      const auto same = std::ranges::find_if(
          known, [&](const Finding& fault) { return is_same_fault(fault, found); });
      (same != known.end() ? *same : known.emplace_back(found)).site.input = found.site.input;
    }
    evidence_.faults = std::move(known);
    evidence_.blamed = blamed;
  }

  [[nodiscard]] std::vector<Trial> trials() const {
    std::set<std::int64_t> lengths(kBlockEdges.begin(), kBlockEdges.end());
    for (std::int64_t length = 1; length <= kEveryLengthUpTo; ++length) lengths.insert(length);
    if (engine_.traits().serves) lengths = {kServedLengths.begin(), kServedLengths.end()};
    std::vector<Trial> all;
    std::int64_t longest = kLongest;
    for (const auto& [key, value] : reference_.config()) {
      const auto limit = static_cast<std::int64_t>(std::min(value, 1e9));
      const bool ends = key == "n_positions" || key.ends_with("max_target_positions") ||
                        key.ends_with("max_position_embeddings");
      if (is_length_switch(key) && limit > 2) {
        lengths.insert({limit - 1, limit, limit + 1, limit + 2});
        if (cached_) all.push_back({.lengths = {limit - 2}, .steps = 5});
      } else if (ends && limit > 0) {
        longest = std::min(longest, limit - 2);
      }
    }
    for (const std::int64_t length : lengths) all.push_back({{length}});
    const int steps = cached_ ? 3 : 0;
    all.push_back({.lengths = {3, 3, 3}, .steps = steps});
    if (engine_.traits().serves) {
      add_requests(all);
    } else if (masked_) {
      add_padded({2, 1}, steps, all);
      add_padded({5, 11}, steps, all);
    }
    if (cached_) all.push_back({.lengths = {1}, .steps = kSweepSteps});
    if (cached_ && engine_.traits().takes_chunks)
      all.push_back({.lengths = {4}, .steps = 2, .count = 3});
    std::erase_if(all, [&](const Trial& trial) {
      return trial.size() > longest * std::ssize(trial.lengths);
    });
    std::ranges::stable_sort(all, {}, &Trial::size);
    return all;
  }

 private:
  // What only a scheduler does.
  static void add_requests(std::vector<Trial>& all) {
    const auto add = [&](const Shape& lengths, int steps, Arrival arrival) {
      all.push_back(
          {.lengths = lengths, .left = true, .steps = steps, .arrival = arrival, .requests = true});
    };
    add({63}, 3, Arrival::together);  // a decode step starts a new block of the cache
    add({127}, 3, Arrival::together);
    add({5, 11}, 3, Arrival::together);
    add({6, 13, 2}, kSweepSteps, Arrival::staggered);
    add({kPastOneBlock}, 2, Arrival::after_prefix);
    add({kPastOneChunk}, 2, Arrival::together);
  }

  // A recording is always held against each row alone.
  void add_padded(const Shape& rows, int steps, std::vector<Trial>& all) const {
    const Traits& traits = engine_.traits();
    all.push_back({.lengths = rows, .steps = steps});
    if (traits.convention.compacts) return;  // it takes padding to be on the right
    all.push_back({.lengths = rows, .left = true, .steps = steps});
    if (reference_.is_causal() && !traits.records)
      all.push_back({.lengths = rows, .left = true, .alone = true});
  }

  // Returns false if the trial does not fit one side.
  bool attempt(const Trial& trial) {
    sources_.lengths = trial.lengths;
    sources_.left = trial.left;
    Convention convention = engine_.traits().convention;
    convention.counts |= trial.alone;
    const auto taken = generation_.rehearse(sources_, convention);
    if (!taken) {
      ++skipped_;
      return false;
    }
    const PreparedInputs& inputs = *taken;
    try {
      engine_.arrange(trial.arrival);
      engine_.run(inputs, Phase::prefill, true);
      generation_.judge(inputs, {.steps = trial.steps,
                                 .tokens_per_step = trial.count,
                                 .outputs_only = trial.alone,
                                 .rehearsed = true,
                                 .input = trial.describe(0)});
    } catch (const WorkerLost& lost) {
      evidence_.faults.push_back(engine_.explain_crash(lost));
      evidence_.faults.back().site.step = reference_.steps_taken();
    } catch (const Error& error) {
      if (!engine_.signature().declared) {
        evidence_.doubt(Cause::not_run, fmt::format("{} ({})", trial.describe(0), error.reason()));
        return false;
      }
      evidence_.faults.push_back(engine_.explain_refusal(error));
    }
    for (Finding& fault : evidence_.faults) fault.site.input = trial.describe(fault.site.step);
    ++evidence_.coverage.trials;
    return true;
  }

  // Between a length that passes and one that fails.
  void bisect(std::int64_t passing, std::int64_t failing) {
    while (failing - passing > 1 && passing > 0) {
      const std::int64_t middle = std::midpoint(passing, failing);
      std::vector<Finding> before = std::exchange(evidence_.faults, {});
      generation_.forget_blame();
      attempt({{middle}});
      (evidence_.faults.empty() ? passing : failing) = middle;
      if (evidence_.faults.empty()) evidence_.faults = std::move(before);
    }
  }

  Generation& generation_;
  Evidence& evidence_;
  Reference& reference_;
  Engine& engine_;
  InputSources sources_;
  bool cached_;
  bool masked_;
  std::int64_t skipped_ = 0;
};

}  // namespace

void sweep(Generation& generation, const InputSources& sources, const PreparedInputs& first) {
  Sweep all(generation, sources, first);
  if (first.added > 0) return all.run(all.trials());
  generation.session().evidence.notes.emplace_back(
      "nothing was swept: this graph takes no tokens, and declares no dynamic axis");
}

void sweep_remainders(Generation& generation, const InputSources& sources,
                      const PreparedInputs& first) {
  const Session& session = generation.session();
  const auto has_open_length = [](const Port& input) {
    return !input.shape || (input.shape->size() > 1 && (*input.shape)[1].size < 0);
  };
  if (first.added == 0 || !session.evidence.faults.empty() ||
      std::ranges::none_of(session.engine.signature().inputs, has_open_length))
    return;
  std::vector<Trial> trials;
  for (std::int64_t length = 9; length <= 16; ++length) trials.push_back({{length}});
  Sweep(generation, sources, first).run(trials);
}

}  // namespace driftline
