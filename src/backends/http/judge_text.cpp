// A setting is fitted on one text and proven on another. It holds if the changed reference leaves
// under half of the gap there. It is proven if it also brings the gap within rounding, and no
// setting with another cause does nearly as well.
#include "backends/http/judge_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "backends/http/onset.h"
#include "backends/http/texts.h"
#include "support/lists.h"
#include "support/progress.h"
#include "support/text.h"
#include "verdict/allowance.h"

namespace driftline::http {
namespace {

constexpr std::int64_t kShortFit = 64;  // tokens; enough, unless the gap grows with the length
constexpr int kFittingPrefixes = 32;
// Of a GGUF file's average weight, whose vectors are always in fp32.
constexpr double kWidestNarrowBits = 24;
constexpr double kWidestQuantizedBits = 15;
constexpr int kMostSettings = 3;
constexpr std::size_t kFewestSamples = 8;  // for a text to prove anything

// The reference with some settings changed, against the server.
struct Outcome {
  Tensor logits;
  Profile gap;
  Floor floor;

  [[nodiscard]] double excess() const { return floor.excess(gap); }
  [[nodiscard]] bool agrees() const { return excess() <= 1; }
  [[nodiscard]] double floor_nats() const { return nats(floor.noise) / floor.gain; }
};

struct Held {
  Guess guess;
  Tensor logits;
  Profile gap;
};

class TextJudge {
 public:
  TextJudge(const Target& target, Transcript transcript, Findings& findings)
      : target_(target),
        transcript_(std::move(transcript)),
        findings_(findings),
        evidence_(findings.evidence) {}

  void judge() {
    const bool first = !findings_.arithmetic;
    if (!is_comparable(first)) return;
    Tensor logits = comparison_->logits(change_for(settings(), findings_.taken));
    if (first) findings_.arithmetic = choose_arithmetic(logits);
    arithmetic_ = findings_.arithmetic.value_or(Arithmetic());
    now_ = outcome(findings_.taken, std::move(logits));
    if (now_.gap.disagreeing > 0) {
      return evidence_.doubt(Cause::no_values,
                             "the reference's own log-probabilities are not finite on this text");
    }
    const std::size_t known = evidence_.faults.size();
    bool searching = first || !now_.agrees();
    for (int round = 0; round < kMostSettings && searching; ++round)
      searching = take_on_setting() && (!now_.agrees() || evidence_.faults.size() == known);
    settle(known);
    if (first) note_gap();
    const std::vector<double> gaps = nats_by_sample(now_.gap, transcript_);
    findings_.worst_gap = std::max(findings_.worst_gap, std::ranges::max(gaps));
    evidence_.add_output(comparison_->measure(change_for(settings(), findings_.allowed)));
    evidence_.coverage.compared += std::ssize(transcript_.samples);
    if (!now_.agrees() || has_jump()) explain_rest(evidence_.faults.size() > known);
  }

 private:
  void record(const Transcript& transcript) {
    show_progress("running the reference");
    comparison_ = std::make_unique<Comparison>(target_.reference, target_.weights, transcript);
  }

  [[nodiscard]] std::vector<Setting> settings() const { return settings_of(*comparison_); }

  bool stop(Cause cause, const std::string& summary) {
    evidence_.doubts.push_back(stopping_doubt(cause, summary));
    return false;
  }

  bool is_comparable(bool first) {
    if (transcript_.miscount) {
      return stop(Cause::unaligned,
                  fmt::format("the server counts {} in a prompt of {}, so it changes the ids",
                              counted(transcript_.miscount->second, "token"),
                              counted(transcript_.miscount->first, "id")));
    }
    const auto broken = std::ranges::find_if(
        transcript_.samples, [](const Sample& sample) { return sample.prediction.broken; });
    if (broken != transcript_.samples.end()) {
      evidence_.faults.push_back({.site = site_at(*broken),
                                  .cause = Cause::overflow,
                                  .summary = "the server's log-probabilities are NaN",
                                  .explanation = "a value has probably left its type's range"});
      evidence_.coverage.compared += std::ssize(transcript_.samples);
      return false;
    }
    if (transcript_.samples.size() < (first ? kFewestSamples : 1))
      return stop(Cause::no_values, "the server gave log-probabilities at too few positions");
    const double vocabulary =
        target_.reference.call({{"call", "vocabulary"}}).at("size").get<double>();
    const bool fits = std::ranges::all_of(transcript_.ids, [&](std::int64_t id) {
      return id >= 0 && static_cast<double>(id) < vocabulary;
    });
    if (fits) record(transcript_);
    if (!fits || comparison_->known_share() < kHalfWrong)
      return stop(Cause::another_model,
                  "the server predicts tokens that the reference does not have");
    if (first && target_.weights != nullptr) {
      EngineWeights::Audit audit = target_.weights->audit();
      audit.describe(evidence_);
      if (evidence_.stopped() != nullptr) return false;
      append(evidence_.faults, group_findings(std::move(audit.findings), comparison_->graph()));
      formats_ = std::move(audit.formats);
    }
    return true;
  }

  // The gap itself is never the evidence: a fault would then raise its own floor.
  Arithmetic choose_arithmetic(const Tensor& logits) {
    const double bits = target_.server.model().weight_bits;
    std::string name = "bf16";
    if (!target_.request.dump.precision.empty()) {
      name = target_.request.dump.precision;
      reason_ = "as --precision says";
    } else if (const std::string type = comparison_->logits_type(logits); !type.empty()) {
      name = type;
      reason_ = "to which its logits are rounded";
    } else if (bits > 0 && target_.weights != nullptr) {
      name = formats_.contains("BF16") ? "bf16" : "fp16";
      reason_ = "as llama.cpp computes with these weights";
    } else if (bits > kWidestNarrowBits) {
      name = "fp16";
      reason_ = "llama.cpp's default for the cache beside fp32 weights";
    } else if (bits > 0) {
      reason_ = fmt::format("as its weights take {:.3g} bits each", bits);
    } else if (target_.weights != nullptr ||
               target_.reference.call({{"call", "identify"}}).at("dtype") == "bfloat16") {
      reason_ = "as servers run such a checkpoint by default";
    } else {
      name = "fp16";
      reason_ = "as nothing shows a coarser type";
    }
    return arithmetic_named(name);
  }

  Outcome outcome(const std::vector<Guess>& guesses, Tensor logits) {
    show_progress("measuring what rounding explains");
    Floor floor = comparison_->floor(arithmetic_, change_for(settings(), guesses), logits);
    Profile gap = comparison_->gap(logits);
    return {std::move(logits), std::move(gap), std::move(floor)};
  }

  [[nodiscard]] std::int64_t fitting_length() const {
    const std::vector<double> gaps = nats_by_sample(now_.gap, transcript_);
    const auto at = std::ranges::upper_bound(transcript_.samples, kShortFit, {}, &Sample::length);
    const auto split = gaps.begin() + (at - transcript_.samples.begin());
    const bool grows = median({split, gaps.end()}) > kGrowth * median({gaps.begin(), split});
    const std::int64_t whole = std::ssize(transcript_.ids);
    return grows || has_jump() ? std::max(whole, kShortFit)
                               : std::min(kShortFit, std::max(whole, kShortFit / 2));
  }

  // The guesses that hold on this text, which none was fitted to; best first.
  std::vector<Held> search() {
    const Shape text =
        made_up_text(target_.reference, fitting_length(), target_.request.inputs.seed, 1);
    const Transcript other = ask(target_.server, text, kFittingPrefixes, 0);
    record(other);
    const std::vector<Guess> guesses = fit_settings(*comparison_, findings_.taken, !now_.agrees());
    record(transcript_);
    std::vector<Held> held;
    const std::vector<Setting> all = settings();
    for (const Guess& guess : guesses) {
      if (!contains(all, guess.setting, &Setting::name)) continue;
      Tensor logits =
          comparison_->logits(change_for(all, findings_.taken).with(change_for(all, {guess})));
      Profile gap = comparison_->gap(logits);
      if (kRivalFails * nats(gap) < nats(now_.gap))
        held.push_back({guess, std::move(logits), std::move(gap)});
    }
    // A setting that is simply missing needs no fitted value, so it wins a tie.
    std::ranges::stable_sort(held, {}, [&](const Held& one) {
      const bool fixed = setting_of(all, one).scale == Setting::Scale::none;
      return nats(one.gap) / (fixed ? kAsWell : 1);
    });
    return held;
  }

  static const Setting& setting_of(const std::vector<Setting>& all, const Held& held) {
    return *std::ranges::find(all, held.guess.setting, &Setting::name);
  }

  static std::string summary_of(const Setting& setting, double value) {
    return fmt::format(fmt::runtime(setting.summary), value);
  }

  static Site site_at(const Sample& sample) {
    return {
        .step = sample.step,
        .input = counted(sample.length, "token") + (sample.step > 0 ? ", with those decoded" : "")};
  }

  // Where the gap first passes `limit`.
  Site onset(std::size_t from, double limit) {
    const std::vector<double> gaps = nats_by_sample(now_.gap, transcript_);
    while (from + 1 < gaps.size() && gaps[from] <= limit) ++from;
    const Transcript judged = transcript_;
    const Sample first =
        narrow_onset(target_.server, *comparison_, transcript_, now_.logits, from, limit);
    transcript_ = judged;
    return site_at(first);
  }

  Finding describe(const Setting& setting, const Held& held, const Outcome& after) {
    Finding fault{.site = onset(0, kNearTie * median(nats_by_sample(after.gap, transcript_))),
                  .cause = setting.cause,
                  .summary = summary_of(setting, held.guess.value),
                  .explanation = setting.explanation,
                  .error = now_.gap.error(),
                  .floor = after.floor.size(),
                  .arithmetic = arithmetic_.name};
    fault.proof = fmt::format("with that{}, the gap at {} falls from {} to {} nats",
                              setting.parameter.empty() ? "" : ", fitted on another text",
                              counted(std::ssize(transcript_.samples), "position"),
                              scientific(nats(now_.gap)), scientific(nats(after.gap)));
    if (!setting.parameter.empty()) fault.parameters = {{setting.parameter, {held.guess.value}}};
    if (setting.own > 0 && setting.own != 1)
      fault.parameters.push_back({"expected", {setting.own}});
    fault.effect = profile_error(now_.logits, after.logits).error();
    const ReferenceGraph& graph = comparison_->graph();
    fault.site.modules.clear();
    for (const int index : setting.operations)
      add_new(fault.site.modules, {graph.operations[index].module});
    fault.site.operation = graph.operations[setting.operations.at(0)].name;
    fault.site.source = graph.operations[setting.operations.at(0)].source;
    return fault;
  }

  // Adds the fault of the best setting that holds, and changes the reference by it.
  bool take_on_setting() {
    if (transcript_.samples.size() < kFewestSamples) return false;
    const std::vector<Held> held = search();
    if (held.empty()) return false;
    const std::vector<Setting> all = settings();
    const Setting& setting = setting_of(all, held[0]);
    // An engine may keep a constant in its own narrow type.
    if (now_.agrees() &&
        std::abs(held[0].guess.value - setting.own) < 2 * arithmetic_.step * setting.own)
      return false;
    findings_.taken.push_back(held[0].guess);
    Outcome after = outcome(findings_.taken, held[0].logits);
    Finding fault = describe(setting, held[0], after);
    // Where the floor covers the gap anyway, agreeing with it says little.
    fault.proven = !now_.agrees() || kWorseGroup * nats(after.gap) < nats(now_.gap);
    for (const Held& rival : held) {
      const Setting& other = setting_of(all, rival);
      if (other.cause == setting.cause || nats(rival.gap) > kRivalFails * nats(after.gap)) continue;
      fault.proven = false;
      fault.explanation += fmt::format("; but {} fits as well: {}", cause_name(other.cause),
                                       summary_of(other, rival.guess.value));
      break;
    }
    now_ = std::move(after);
    if (now_.agrees() && is_allowed(target_.request.allow, fault)) {
      evidence_.allowed.push_back(fault);
      findings_.allowed.push_back(held[0].guess);
    } else {
      evidence_.faults.push_back(fault);
    }
    return true;
  }

  // No setting is proven unless all of them together leave only rounding.
  void settle(std::size_t known) {
    for (Finding& fault : std::span(evidence_.faults).subspan(known)) fault.proven &= now_.agrees();
  }

  void note_gap() {
    evidence_.rounds = true;
    evidence_.notes.push_back(fmt::format(
        "{} {} nats; rounding in {}, {}, explains {}",
        findings_.taken.empty() ? "the gap is" : "with that, the gap is",
        scientific(nats(now_.gap)), arithmetic_.name, reason_, scientific(now_.floor_nats())));
  }

  [[nodiscard]] std::optional<Jump> jump() const {
    return find_jump(nats_by_sample(now_.gap, transcript_));
  }

  // One that stays far under the floor is only a change of kernels.
  [[nodiscard]] bool has_jump() const {
    const std::optional<Jump> found = jump();
    return found && found->is_clear() && found->after > now_.floor_nats() / kServerJump;
  }

  // `fits_bf16`: the gap is no more than that would leave.
  [[nodiscard]] std::string advice(bool fits_bf16) const {
    const double bits = target_.server.model().weight_bits;
    if (target_.weights == nullptr && bits > 0 && bits < kWidestQuantizedBits)
      return fmt::format("its weights take {:.3g} bits each, so give their file with --weights",
                         bits);
    if (fits_bf16)
      return "bf16 or an 8-bit cache leaves as much, so give --precision bf16 if it has either";
    return target_.weights == nullptr ? "if it is quantized, give --weights, or --precision for a "
                                        "narrow cache; if not, it "
                                        "has another checkpoint or a fault"
                                      : "if its cache is quantized, give --precision; if not, it "
                                        "has other weights or a fault";
  }

  // A gap that no setting explains is a fault only where no rounding could be behind it.
  void explain_rest(bool found_some) {
    const std::optional<Jump> found = jump();
    const bool sudden = found && found->is_clear();
    const std::string sizes =
        fmt::format("{} nats, where {} rounding explains {}", scientific(nats(now_.gap)),
                    arithmetic_.name, scientific(now_.floor_nats()));
    Finding finding{.cause = Cause::noise,
                    .error = now_.gap.error(),
                    .floor = now_.floor.size(),
                    .arithmetic = arithmetic_.name};
    finding.site = sudden ? onset(found->sample, std::sqrt(found->before * found->after))
                          : onset(0, now_.floor.margin * now_.floor_nats());
    const std::string start = finding.site.step > 0
                                  ? fmt::format("decode step {}", finding.site.step)
                                  : "a length of " + finding.site.input;
    const Arithmetic coarser = arithmetic_named("bf16");
    const double excess =
        arithmetic_.matmul_step >= coarser.matmul_step
            ? now_.excess()
            : comparison_->floor(coarser, change_for(settings(), findings_.taken), now_.logits)
                  .excess(now_.gap);
    const bool declared = !target_.request.dump.precision.empty();
    if (!found_some &&
        ((sudden && now_.excess() > kClearFault) || (declared && excess > kClearFault))) {
      finding.cause = Cause::unknown;
      finding.summary = "the log-probabilities are wrong from " + start + " on";
      finding.explanation = "no setting that was tried explains a gap of " + sizes;
      if (sudden) {
        finding.evidence = fmt::format("the gap is {} nats before that, and {} after",
                                       scientific(found->before), scientific(found->after));
      }
      return evidence_.faults.push_back(finding);
    }
    if (now_.agrees() && found) {
      finding.summary = fmt::format(
          "the gap jumps from {} to {} nats at {}, and no setting explains that; it is within {} "
          "rounding, so give --precision if the server's is finer",
          scientific(found->before), scientific(found->after), start, arithmetic_.name);
    } else {
      finding.summary = fmt::format("from {} on, no setting explains a gap of {}; {}", start, sizes,
                                    advice(excess <= 1));
    }
    evidence_.doubts.push_back(finding);
  }

  const Target& target_;
  Transcript transcript_;
  Findings& findings_;
  Evidence& evidence_;
  std::unique_ptr<Comparison> comparison_;
  std::map<std::string, std::int64_t> formats_;  // of the server's weights
  Arithmetic arithmetic_;
  std::string reason_;  // for that
  Outcome now_;         // with the settings taken on so far
};

}  // namespace

void judge_text(const Target& target, Transcript transcript, Findings& findings) {
  TextJudge(target, std::move(transcript), findings).judge();
}

}  // namespace driftline::http
