#include "tune/search.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "support/lists.h"
#include "support/text.h"
#include "tune/sensitivity.h"

namespace driftline {
namespace {

constexpr int kMostPairs = 3;
constexpr int kMostSteps = 7;   // of one pair's bisection
constexpr double kAim = 0.975;  // the load that a step aims at
constexpr double kCloseEnough = 0.94;
constexpr double kWorthTiming = 1.15;  // a short trial that is slower than this is no winner
constexpr double kRetreat = 1.15;      // after a failed qualification, beyond its own excess

// A precision that passes, and a cheaper one for some of its layers.
struct Pair {
  const Attempt* wide = nullptr;
  const Attempt* narrow = nullptr;
  std::vector<LayerFacts> layers;  // at the narrow precision
  std::vector<Offer> offers;       // savings are shares of the baseline's cost
  double expected = 0;             // cost of the best mix
};

// One end of a bisection.
struct End {
  double share = 0;
  const Attempt* attempt = nullptr;
  double saving = 0;
};

double saving_of(const std::vector<Offer>& offers) {
  double sum = 0;
  for (const Offer& offer : offers) sum += offer.saving;
  return sum;
}

class Search {
 public:
  Search(const TuneRequest& request, Builder& builder, Trials& trials, const Attempt& baseline)
      : request_(request),
        gate_(request.contract.gate),
        builder_(builder),
        trials_(trials),
        baseline_(baseline) {}

  SearchOutcome run() {
    for (int set = kSearchSet + 1;; ++set) {
      const bool has_unseen = set <= builder_.unseen_sets();
      if (!has_unseen && set > kSearchSet + 1) {
        outcome_.winner = &baseline_;
        return outcome_;
      }
      explore();
      const Attempt& winner = cheapest();
      outcome_.winner = &winner;
      if (!has_unseen) return outcome_;
      const Attempt& unseen =
          trials_.attempt(winner.plan, &winner, fmt::format("unseen inputs {}", set), set);
      if (unseen.passed() || &winner == &baseline_) {
        outcome_.qualification = &unseen;
        return outcome_;
      }
      rejected_.insert(&winner);
      const double excess = std::clamp(load_of(unseen.quality, gate_, false), 1.0, 4.0);
      if (loss(winner) > 0) ceiling_ = std::min(ceiling_, loss(winner) / (kRetreat * excess));
    }
  }

 private:
  [[nodiscard]] bool by_bytes() const { return request_.objective == Metric::size; }
  [[nodiscard]] double least_gain() const { return by_bytes() ? 0.005 : 0.03; }

  [[nodiscard]] double loss(const Attempt& attempt) const {
    return loss_of(attempt.quality, gate_,
                   uniform_.size() > 1 ? uniform_[1]->quality : attempt.quality);
  }

  // At most 1 for an attempt that may win.
  [[nodiscard]] double load(const Attempt& attempt) const {
    return std::max(load_of(attempt.quality, gate_, true), loss(attempt) / ceiling_);
  }

  [[nodiscard]] bool is_eligible(const Attempt& attempt) const {
    return &attempt == &baseline_ ||
           (attempt.passed() && load(attempt) <= 1 && !rejected_.contains(&attempt));
  }

  [[nodiscard]] static bool ran(const Attempt& attempt) {
    const Quality& quality = attempt.quality;
    return attempt.passed() || quality.error || quality.kl || quality.misses ||
           !attempt.mismatch.empty();
  }

  void explore() {
    trials_.watch_budget(true);
    try {
      if (uniform_.empty()) try_uniform();
      std::set<std::pair<const Attempt*, const Attempt*>> tried;
      for (int round = 0; round < kMostPairs; ++round) {
        std::optional<Pair> pair = best_pair(tried);
        if (pair && factors_.empty()) {
          probe(*pair);
          pair = best_pair(tried);
        }
        if (!pair) break;
        tried.emplace(pair->wide, pair->narrow);
        bisect(*pair);
        settle();
      }
    } catch (const OutOfTime&) {
      outcome_.out_of_time = true;
    }
    trials_.watch_budget(false);
    settle();
  }

  // Times the best attempt of the step that has just ended, if it may win.
  void settle() {
    if (pending_ != nullptr && trials_.rough_cost(*pending_) < kWorthTiming) {
      trials_.record_cost(*pending_);
      timed_.push_back(pending_);
    }
    pending_ = nullptr;
  }

  void try_uniform() {
    uniform_ = {&baseline_};
    const std::vector<Choice> choices = builder_.choices();
    for (const auto& [precision, reason] : choices) {
      outcome_.not_run.emplace_back(precision, reason.empty() ? "the budget ran out" : reason);
      if (reason.empty()) trials_.expect({precision});
    }
    for (const auto& [precision, reason] : choices) {
      if (!reason.empty()) continue;
      const Attempt& attempt = trials_.attempt({precision}, &baseline_, "precision " + precision);
      std::erase_if(outcome_.not_run,
                    [&](const auto& target) { return target.first == attempt.plan.precision; });
      if (attempt.same_as >= 0 || attempt.bytes == 0) continue;
      uniform_.push_back(&attempt);
      if (attempt.passed()) pending_ = &attempt;
      settle();
    }
  }

  // The cheapest that beats the baseline beyond noise; of those that tie with it, the most exact.
  [[nodiscard]] const Attempt& cheapest() const {
    const Outcome better =
        request_.objective == Metric::throughput ? Outcome::higher : Outcome::lower;
    std::vector<const Attempt*> contenders;
    for (const Attempt* attempt : timed_) {
      if (attempt->cost->comparison.outcome == better && is_eligible(*attempt))
        contenders.push_back(attempt);
    }
    if (contenders.empty()) return baseline_;
    const auto cost = [&](const Attempt* attempt) {
      return attempt->cost->relative(request_.objective);
    };
    const double limit =
        cost(std::ranges::min(contenders, {}, cost)) * (by_bytes() ? 1 : 1 + least_gain());
    std::erase_if(contenders, [&](const Attempt* attempt) { return cost(attempt) > limit; });
    return *std::ranges::min(contenders, {},
                             [&](const Attempt* attempt) { return loss(*attempt); });
  }

  // Gives the offers their losses, by what is known of the layers now.
  void price(Pair& pair) {
    for (Offer& offer : pair.offers) {
      const LayerFacts& layer = pair.layers[offer.layer];
      const double factor = factors_.contains(layer.name) ? factors_[layer.name] : 1;
      offer.loss =
          std::ldexp(factor * std::max(layer.error * layer.error, 1e-20), blames_[layer.name]);
    }
  }

  Pair make_pair(const Attempt& wide, const Attempt& narrow) {
    Pair pair{&wide, &narrow, trials_.layers(narrow.plan.precision, true)};
    std::map<std::string, LayerFacts> before;
    for (LayerFacts& layer : trials_.layers(wide.plan.precision, false)) before[layer.name] = layer;
    for (std::size_t i = 0; i < pair.layers.size(); ++i) {
      const LayerFacts& layer = pair.layers[i];
      const auto found = before.find(layer.name);
      if (found == before.end() || found->second.precision == layer.precision) continue;
      const double saving =
          is_speed(request_.objective) ? layer.work : found->second.bytes - layer.bytes;
      if (saving > 0) pair.offers.push_back({i, 0, saving});
    }
    // Together they save what was measured between the two.
    const double scale =
        (trials_.rough_cost(wide) - trials_.rough_cost(narrow)) / saving_of(pair.offers);
    for (Offer& offer : pair.offers) offer.saving *= scale;
    if (!narrow.blamed.empty()) blames_[narrow.blamed] = std::max(blames_[narrow.blamed], 1);
    price(pair);
    pair.expected = trials_.rough_cost(wide) -
                    saving_of(choose_offers(pair.offers, next_share({0, &wide}, {1, &narrow})));
    return pair;
  }

  // The untried pair that promises most, if it promises enough.
  std::optional<Pair> best_pair(const std::set<std::pair<const Attempt*, const Attempt*>>& tried) {
    const double to_beat = trials_.rough_cost(cheapest()) * (1 - least_gain());
    std::optional<Pair> best;
    for (const Attempt* narrow : uniform_) {
      if (is_eligible(*narrow) || !ran(*narrow) || trials_.rough_cost(*narrow) > to_beat) continue;
      for (const Attempt* wide : uniform_) {
        if (!is_eligible(*wide) || tried.contains({wide, narrow}) ||
            !builder_.can_mix(wide->plan.precision, narrow->plan.precision) ||
            trials_.rough_cost(*wide) <= trials_.rough_cost(*narrow))
          continue;
        Pair pair = make_pair(*wide, *narrow);
        // Before any probe, a few layers may yet turn out to hold most of the loss.
        const bool promising = factors_.empty() || pair.expected < to_beat;
        if (pair.offers.size() > 1 && promising && (!best || pair.expected < best->expected))
          best = std::move(pair);
      }
    }
    return best;
  }

  // Narrows one group at a time, on the baseline where the builder can, so that nothing else
  // rounds.
  void probe(const Pair& pair) {
    const std::string& narrow = pair.narrow->plan.precision;
    const Attempt& parent =
        builder_.can_mix(baseline_.plan.precision, narrow) ? baseline_ : *pair.wide;
    std::vector<std::size_t> candidates;
    for (const Offer& offer : pair.offers) candidates.push_back(offer.layer);
    std::vector<ProbeGroup> groups = probe_groups(pair.layers, candidates, builder_.most_probes());
    const auto measure = [&](const Plan& plan, const std::string& change) {
      const Attempt& probed = trials_.attempt(plan, &parent, change, kProbeSet);
      return probed.failure.empty() ? loss(probed) : -1;
    };
    if (loss(*pair.narrow) == 0)
      groups.clear();  // pass or fail is all that this builder's test says
    const double floor =
        groups.empty() || &parent == &baseline_ ? 0 : measure(parent.plan, "fewer inputs");
    const auto plan_of = [&](const ProbeGroup& group) {
      Plan plan = parent.plan;
      for (const std::size_t layer : group.layers) plan.layers[pair.layers[layer].name] = narrow;
      return plan;
    };
    for (const ProbeGroup& group : groups) trials_.expect(plan_of(group), kProbeSet);
    for (ProbeGroup& group : groups) {
      const Plan plan = plan_of(group);
      const bool recorded = contains(trials_.all(), plan, &Attempt::plan);
      if (!recorded && !trials_.has_time_for(kMostSteps / 2)) {
        outcome_.out_of_time = true;
        break;
      }
      const double measured = measure(plan, narrow + " in " + group.label);
      group.loss = measured < 0 ? -1 : std::max(measured - floor, 0.0);
    }
    const std::vector<double> factors = fit_factors(pair.layers, groups);
    for (std::size_t i = 0; i < factors.size(); ++i) factors_[pair.layers[i].name] = factors[i];
  }

  // The share of the pair's loss to try next. Loads add, so it interpolates them where the limits
  // are what failed; a test's verdict can only be bisected.
  [[nodiscard]] double next_share(const End& low, const End& high) const {
    const double from = std::min(load(*low.attempt), kAim);
    const double to = load(*high.attempt);
    if (to <= 1 || to > 1e9)
      return low.share == 0 ? high.share / 4 : std::sqrt(low.share * high.share);
    const double along = std::clamp((kAim - from) / (to - from), low.share == 0 ? 0.0 : 0.01, 0.9);
    return low.share + (along * (high.share - low.share));
  }

  void bisect(Pair& pair) {
    const std::string& narrow = pair.narrow->plan.precision;
    End low{0, pair.wide, 0};
    End high{1, pair.narrow, saving_of(pair.offers)};
    const double least = least_gain() * trials_.rough_cost(*pair.wide);
    for (int step = 0; step < kMostSteps && high.saving - low.saving > least; ++step) {
      const double share = next_share(low, high);
      const std::vector<Offer> chosen = choose_offers(pair.offers, share);
      Plan plan = pair.wide->plan;
      for (const Offer& offer : chosen) plan.layers[pair.layers[offer.layer].name] = narrow;
      const Attempt& made =
          trials_.attempt(plan, pair.wide, narrow + " in " + counted(std::ssize(chosen), "layer"));
      const Attempt& attempt = made.same_as >= 0 ? trials_.all()[made.same_as] : made;
      const End end{share, &attempt, saving_of(chosen)};
      if (!is_eligible(attempt)) {
        high = end;
        if (!attempt.blamed.empty()) ++blames_[attempt.blamed];
        price(pair);
        continue;
      }
      if (end.saving > low.saving) pending_ = &attempt;
      if (by_bytes()) settle();
      low = {share, &attempt, std::max(low.saving, end.saving)};
      if (load(attempt) > kCloseEnough) break;
    }
  }

  const TuneRequest& request_;
  const Gate& gate_;
  Builder& builder_;
  Trials& trials_;
  const Attempt& baseline_;
  SearchOutcome outcome_;
  std::vector<const Attempt*> uniform_;  // the baseline first
  const Attempt* pending_ = nullptr;
  // Not every attempt of the ledger: a resumed search must take the steps that the first one took.
  std::vector<const Attempt*> timed_;
  std::map<std::string, double> factors_;  // by layer; see sensitivity.h
  std::map<std::string, int> blames_;      // each failure that began in a layer doubles its loss
  std::set<const Attempt*> rejected_;
  double ceiling_ = std::numeric_limits<double>::infinity();  // on loss, after a rejection
};

}  // namespace

SearchOutcome search(const TuneRequest& request, Builder& builder, Trials& trials,
                     const Attempt& baseline) {
  return Search(request, builder, trials, baseline).run();
}

}  // namespace driftline
