#include "backends/http/fitting.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backends/http/onset.h"
#include "diagnose/least_squares.h"
#include "judge/margins.h"
#include "support/lists.h"
#include "support/progress.h"

namespace driftline::http {
namespace {

// These only bound the work. A setting is refined if it promises to leave under this share of the
// squared gap, and is among the few that promise most.
constexpr double kPromising = 0.7;
constexpr std::size_t kMostRefined = 4;

// One setting's residuals, each computed once.
class Trials {
 public:
  Trials(Comparison& comparison, const Setting& setting, const Change& taken,
         const std::vector<double>& gap)
      : comparison_(&comparison), setting_(&setting), taken_(&taken), gap_(&gap) {
    if (setting.own > 0) tried_[setting.own] = gap;
  }

  [[nodiscard]] const Setting& setting() const { return *setting_; }
  [[nodiscard]] double promise() const { return promise_; }

  // The share of the squared gap that is left with that value.
  double left(double value) {
    const auto& found = residual(value);
    const double share = found ? inner_product(*found, *found) / inner_product(*gap_, *gap_) : NAN;
    return std::isfinite(share) ? share : HUGE_VAL;
  }

  // Tries a value. It promises what would be left if its effect were scaled to fit.
  void probe(double value) {
    if (!std::isfinite(left(value))) return;
    std::vector<double> effect = residual(value).value_or(*gap_);
    std::ranges::transform(effect, *gap_, effect.begin(), std::minus<>());
    const double along = inner_product(effect, *gap_);
    if (along != 0) {
      promise_ = std::min(promise_, 1 - (along * along / inner_product(effect, effect) /
                                         inner_product(*gap_, *gap_)));
    }
  }

  double refine() {
    if (setting_->scale == Setting::Scale::none) return setting_->starts[0];
    return setting_->scale == Setting::Scale::tokens ? descend() : rounded(solve());
  }

 private:
  const std::optional<std::vector<double>>& residual(double value) {
    if (const auto known = tried_.find(value); known != tried_.end()) return known->second;
    show_progress("trying a setting: " + setting_->name);
    try {
      return tried_[value] =
                 comparison_->residual(comparison_->logits(taken_->with(setting_->change(value))));
    } catch (const Error&) {
      return tried_[value] = std::nullopt;
    }
  }

  double best_tried() {
    std::vector<double> values;
    for (const auto& [value, found] : tried_) values.push_back(value);
    return std::ranges::min(values, {}, [&](double value) { return left(value); });
  }

  double solve() {
    const bool linear = setting_->scale == Setting::Scale::linear;
    std::map<double, double> values;  // by coordinate, so that none is computed again
    std::vector<double> starts;
    for (const auto& [value, found] : tried_)
      values[starts.emplace_back(linear ? value : std::log(value))] = value;
    const auto at = [&](double coordinate) {
      if (values.contains(coordinate)) return residual(values[coordinate]);
      const double value = linear ? std::max(coordinate, 0.0) : std::exp(coordinate);
      // Nothing is gained by more digits than a report shows.
      return std::isfinite(value)
                 ? residual(std::stod(fmt::format("{:.4e}", std::max(value, 1e-30))))
                 : std::nullopt;
    };
    least_squares(at, starts);
    return best_tried();
  }

  // The value with the fewest digits that does as well.
  double rounded(double value) {
    for (const int digits : {0, 1, 2}) {
      const double shorter = std::stod(fmt::format("{:.{}e}", value, digits));
      if (left(shorter) <= kAsWell * left(value)) return shorter;
    }
    return value;
  }

  double descend() {
    const auto length = static_cast<double>(comparison_->transcript().ids.size());
    double best = best_tried();
    for (auto step = static_cast<std::int64_t>(std::max(best / 2, 1.0)); step > 0; step /= 2) {
      for (const double value :
           {best - static_cast<double>(step), best + static_cast<double>(step)}) {
        if (value >= 1 && value < length && left(value) < left(best)) best = value;
      }
    }
    return best;
  }

  Comparison* comparison_;
  const Setting* setting_;
  const Change* taken_;
  const std::vector<double>* gap_;
  std::map<double, std::optional<std::vector<double>>> tried_;
  double promise_ = 1;
};

}  // namespace

Change change_for(const std::vector<Setting>& settings, const std::vector<Guess>& guesses) {
  Change change;
  for (const Guess& guess : guesses) {
    const auto setting = std::ranges::find(settings, guess.setting, &Setting::name);
    if (setting != settings.end()) change = change.with(setting->change(guess.value));
  }
  return change;
}

std::vector<Guess> fit_settings(Comparison& comparison, const std::vector<Guess>& taken,
                                bool large) {
  const std::vector<Setting> settings = settings_of(comparison);
  const Change known = change_for(settings, taken);
  const Tensor logits = comparison.logits(known);
  const std::vector<double> gap = comparison.residual(logits);
  const Transcript& transcript = comparison.transcript();
  const std::optional<Jump> jump = find_jump(nats_by_sample(comparison.gap(logits), transcript));

  std::vector<Trials> all;
  for (const Setting& setting : settings) {
    if (contains(taken, setting.name, &Guess::setting)) continue;
    Trials& trials = all.emplace_back(comparison, setting, known, gap);
    for (const double start : first_of(setting.starts, large ? setting.starts.size() : 1))
      trials.probe(start);
    if (jump && setting.scale == Setting::Scale::tokens)
      trials.probe(static_cast<double>(transcript.samples[jump->sample - 1].length));
  }
  std::ranges::stable_sort(all, {}, &Trials::promise);

  std::vector<std::pair<double, Guess>> fitted;
  for (Trials& trials : std::span(all).first(std::min(all.size(), kMostRefined))) {
    if (trials.promise() > kPromising) break;
    const double value = trials.refine();
    if (trials.left(value) < kPromising)
      fitted.emplace_back(trials.left(value), Guess{trials.setting().name, value});
  }
  std::ranges::stable_sort(fitted, {}, &std::pair<double, Guess>::first);
  std::vector<Guess> guesses;
  std::ranges::transform(fitted, std::back_inserter(guesses), &std::pair<double, Guess>::second);
  return guesses;
}

}  // namespace driftline::http
