#include "check/part_check.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/provider.h"
#include "generate/real_mode.h"
#include "generate/sizes.h"
#include "generate/sweep.h"
#include "pass/recording_pass.h"
#include "pipeline/audit.h"
#include "support/lists.h"
#include "support/progress.h"
#include "verdict/repair.h"

namespace driftline {
namespace {

constexpr int kUsualSteps = 4;

// A stage of a pipeline does not take the inputs that a runtime would give it.
class Refusal : public Error {
 public:
  Refusal(const Error& cause, std::string input) : Error(cause), input(std::move(input)) {}

  std::string input;
};

}  // namespace

PartCheck::PartCheck(const CheckRequest& request, Part part, const InputSources& sources,
                     Reference& reference)
    : request_(request), part_(std::move(part)), reference_(reference) {
  Launch launch{reference.arena(), [&reference]() -> Reference& { return reference; }, request,
                part_};
  launch.request.inputs = sources.request;
  launch.steps = std::max(request.decode.value_or(kUsualSteps), request.sweep ? kSweepSteps : 0);
  engine_ = open_engine(launch);
}

void PartCheck::guarded(const std::function<void()>& work) {
  const auto report_crash = [&](const WorkerLost& lost) {
    give_up(engine_->explain_crash(lost),
            fmt::format("the engine {}{}", lost.what(),
                        reference_.steps_taken() == 0 ? "; nothing could be compared" : ""));
  };
  try {
    work();
  } catch (const WorkerLost& lost) {
    report_crash(lost);
  } catch (const SpanFailure& failure) {
    if (!failure.lost) throw;
    report_crash(*failure.lost);
  } catch (const Refusal& refusal) {
    give_up(folder_fault(part_.stream, refusal.input, Cause::layout, refusal.what(),
                         refusal.note_text()));
  }
}

void PartCheck::give_up(Finding fault, std::string headline) {
  fault.site.step = reference_.steps_taken();
  evidence_.faults.push_back(std::move(fault));
  evidence_.doubts.push_back(stopping_doubt(Cause::not_run, std::move(headline)));
}

void PartCheck::judge(const InputSources& sources, const Hooks& hooks) {
  if (!can_run()) return;
  staged_ = hooks.staged;
  if (engine_->traits().plays_back) {
    hooks.meanwhile();
    evidence_ =
        judge_recording(reference_, std::get<Recording>(engine_->observe()), request_, sources);
  } else if (generation_) {
    const std::size_t known = evidence_.faults.size();
    guarded([&] { judge_again(sources, hooks); });
    for (Finding& fault : std::span(evidence_.faults).subspan(known))
      fault.site.input = hooks.input;
  } else {
    guarded([&] {
      if (start(sources, hooks)) judge_first(sources);
    });
  }
}

// A candidate with room for one row takes the prompts in turn.
std::size_t PartCheck::turns(const InputSources& sources) const {
  const bool one_row = std::ranges::any_of(engine_->signature().inputs, [](const Port& input) {
    return input.name == "input_ids" && input.shape && !input.shape->empty() &&
           input.shape->front().size == 1;
  });
  return one_row ? std::max<std::size_t>(sources.request.prompts.size(), 1) : 1;
}

int PartCheck::steps() const {
  if (!part_.generates()) return 0;
  return request_.decode.value_or(
      engine_->has_cache(inputs_) ? std::max(kUsualSteps, inputs_.held_back) : 0);
}

// In a module of the user's own, what looks like tokens may be a graph's edges or a list of items.
// Under a memory limit each pass may read all the weights again, so that takes --sweep.
bool PartCheck::tries_sizes() const {
  const bool own = reference_.config().empty() && !engine_->has_cache(inputs_);
  return (inputs_.added == 0 || own) && inputs_.states.empty() && part_.stream.empty() &&
         !staged_ && (request_.memory == 0 || request_.sweep) &&
         has_dynamic_axes(engine_->signature());
}

PreparedInputs PartCheck::prepare(const InputSources& sources, std::size_t turn, int block) {
  InputSources own = sources;
  if (turns(sources) > 1) own.request.prompts = {sources.request.prompts[turn]};
  Convention convention = engine_->traits().convention;
  const bool may_cache = !convention.linked.empty() || convention.pads_left;
  convention.steps = request_.decode.value_or(may_cache ? kUsualSteps : 0);
  if (const Traits& traits = engine_->traits(); !traits.records && block > 0) {
    convention.block = block;
    // A kernel's fault hides in the ends of a pass that rounds, so there only memory is a reason.
    convention.split_past = traits.rounds ? kVeryLongPrompt : kLongPrompt;
    convention.waits_past =
        traits.takes_chunks && (may_cache || traits.keeps_cache) ? kVeryLongPrompt : 0;
  }
  return reference_.prepare(own, engine_->signature().wanted(), convention);
}

void PartCheck::feed(const PreparedInputs& inputs, Phase phase, bool more) {
  if (!staged_) return engine_->run(inputs, phase, more);
  const std::string when = reference_.steps_taken() > 0 ? "a decode step" : "this prompt";
  for (const Port& port : engine_->signature(phase).inputs) {
    const auto fed = inputs.feeds.find(port.name);
    if (fed == inputs.feeds.end() || fits(fed->second.shape, port)) continue;
    throw Refusal(Error(fmt::format("the graph takes `{}` as {}, and {} makes it {}", port.name,
                                    port.describe(), when, describe(fed->second.shape)))
                      .note("export it with dynamic axes, or at the reference processor's size"),
                  port.name);
  }
  try {
    engine_->run(inputs, phase, more);
  } catch (const WorkerLost&) {
    throw;
  } catch (const Error& error) {
    throw Refusal(Error("the graph fails on the inputs of " + when).note(error.reason()), "");
  }
}

// Runs the prefill on both sides. Returns false if there is nothing to judge.
bool PartCheck::start(const InputSources& sources, const Hooks& hooks) {
  show_progress("loading the reference and the candidate");
  const bool declared = engine_->signature().declared;
  const bool cut = request_.reference.layers > 0 && part_.generates() && declared;
  Background background([&] { engine_->interrupt(); });
  if (!cut) background.start([&] { engine_->load(); });
  if (hooks.meanwhile) hooks.meanwhile();
  try {
    if (!declared) background.finish();  // only then does it know how it generates
    inputs_ = prepare(sources, 0, declared && !staged_ && part_.stream.empty() ? kPromptBlock : 0);
    more_ = inputs_.split > 0 || steps() > 0 || tries_sizes() || turns(sources) > 1 ||
            ((request_.sweep || request_.mending || !is_cpu(request_.engine.provider)) &&
             !hooks.after_run);
    with_cache_ = engine_->has_cache(inputs_) || engine_->signature().outputs.size() > 2 ||
                  engine_->traits().convention.pads_left;
    if (cut) {
      reference_.record(with_cache_);
      engine_->keep_layers(reference_.graph(), reference_.stack());
      background.start([&] { engine_->load(); });
    }
    if (background.running()) background.finish();
    show_progress("running both");
    background.start([&] { feed(inputs_, Phase::prefill, more_); });
    if (hooks.after_run) {
      background.finish();
      if (!hooks.after_run()) return false;
    }
    if (!cut && declared) reference_.record(with_cache_);
    if (background.running()) finish_first_run(background, sources);
    // A recording may hold fewer inputs than these, so the reference runs on them only to decode.
    if (!declared && (steps() > 0 || more_)) reference_.record(with_cache_);
    engine_->meet(reference_.graph());
  } catch (const WorkerLost&) {
    throw;
  } catch (const Error&) {
    const std::optional<Finding> misfit = engine_->explain_misfit();
    if (!misfit) throw;
    evidence_.doubts.push_back(*misfit);
    return false;
  }
  if (steps() > 0 && inputs_.added == 0)
    throw Error("--decode needs a model that takes tokens").help("leave it out");
  return true;
}

// A graph that declares its length free may still take only the one that the user gave.
void PartCheck::finish_first_run(Background& run, const InputSources& sources) {
  try {
    run.finish();
  } catch (const WorkerLost&) {
    throw;
  } catch (const Error&) {
    if (inputs_.split == 0) throw;
    evidence_.warnings.push_back(
        fmt::format("the candidate refuses the prompt's first {} tokens alone", kPromptBlock));
    inputs_ = prepare(sources, 0);
    feed(inputs_, Phase::prefill, more_);
    reference_.record(with_cache_);
  }
}

void PartCheck::judge_first(const InputSources& sources) {
  generation_.emplace(Session{reference_, *engine_, evidence_, request_, with_cache_, inputs_});
  Decoding decoding{.steps = steps(), .required = request_.decode.has_value(), .counted = true};
  generation_->judge_first(decoding, part_.generates() && !staged_ ? request_.gate : Gate(), more_);
  if (!can_run() || (staged_ && !part_.generates())) return;
  if (generation_->awaits_whole()) judge_whole_prompt(sources, decoding);
  if (decoding.steps == 0 && engine_->has_cache(inputs_))
    evidence_.coverage.unexercised.emplace_back("decoding with a cache");

  evidence_.passes_due += static_cast<std::int64_t>(turns(sources)) - 1;
  for (std::size_t turn = 1; turn < turns(sources) && evidence_.faults.empty(); ++turn) {
    const PreparedInputs inputs = prepare(sources, turn);
    decoding.input = fmt::format("prompt {}", turn + 1);
    engine_->run(inputs, Phase::prefill, true);
    generation_->judge(inputs, decoding);
    ++evidence_.coverage.trials;
    --evidence_.passes_due;
  }
  // A repair is qualified on values and lengths that it was not found on.
  const bool qualifies = request_.mending && request_.mending->round > 0 && !staged_;
  if (qualifies) try_other_values(*generation_, inputs_, decoding.steps, request_.mending->round);
  if (tries_sizes()) sweep_sizes(*generation_, inputs_, request_.sweep);
  const bool tries_texts =
      !tries_sizes() || (inputs_.feeds.contains("input_ids") && evidence_.faults.empty());
  if (tries_texts && request_.sweep) {
    sweep(*generation_, sources, inputs_);
  } else if (tries_texts && (qualifies || !is_cpu(request_.engine.provider))) {
    sweep_remainders(*generation_, sources, inputs_);
  }
  judge_real_mode(*generation_, [&] {
    const PreparedInputs inputs = prepare(sources, 0);
    engine_->run(inputs, Phase::prefill, true);
    generation_->judge(inputs, decoding);
    if (request_.sweep && evidence_.faults.empty()) sweep(*generation_, sources, inputs);
  });
}

// Judging a pass in full takes memory in the square of its length, so shorter ones get the chance
// to show a fault first.
void PartCheck::judge_whole_prompt(const InputSources& sources, const Decoding& decoding) {
  show_progress("running both on the whole prompt");
  const bool tried_blocks = inputs_.waiting > 0;
  for (int length = 4 * kPromptBlock; length <= inputs_.split / 4; length *= 4) {
    const PreparedInputs start = prepare(sources, 0, length);
    feed(start, Phase::prefill, more_);
    generation_->judge(start, {});
    for (Finding& fault : evidence_.faults)
      fault.site.input = fmt::format("the first {} tokens of the prompt", length);
    if (!evidence_.faults.empty()) return;
  }
  if (tried_blocks)
    evidence_.warnings.emplace_back(
        "the prompt went in whole: the candidate goes wrong on several tokens after a cache, which "
        "--sweep looks into");
  inputs_ = prepare(sources, 0);
  Background run([&] { engine_->interrupt(); });
  run.start([&] { feed(inputs_, Phase::prefill, more_); });
  generation_->run_reference(inputs_);
  run.finish();
  generation_->judge_whole(decoding);
}

void PartCheck::judge_again(const InputSources& sources, const Hooks& hooks) {
  inputs_ = prepare(sources, 0);
  feed(inputs_, Phase::prefill, part_.generates());
  if (!hooks.after_run) {
    generation_->judge(inputs_,
                       {.steps = evidence_.coverage.steps, .required = true, .input = hooks.input});
  } else if (hooks.after_run()) {
    judge_last_run(inputs_);
  }
}

bool PartCheck::run(const PreparedInputs& inputs, Phase phase) {
  guarded([&] { feed(inputs, phase, true); });
  return can_run();
}

bool PartCheck::is_within_rounding(const std::string& output, const Tensor& own) const {
  const Tensor& result = engine_->results().outputs.at(output);
  const auto judged = std::ranges::find(evidence_.outputs, output, &OutputError::name);
  return result.size() == own.size() && judged != evidence_.outputs.end() &&
         profile_error(own, result).error() <= kTrigger * std::max(judged->error(), kFloatStep);
}

void PartCheck::judge_last_run(const PreparedInputs& inputs) {
  guarded([&] { generation_->judge_in_addition(inputs); });
}

// What the inputs never came to: padding, and the lengths at which the model changes its ways.
void PartCheck::list_unreached() {
  std::vector<std::string>& unexercised = evidence_.coverage.unexercised;
  const auto pads = [](const TokenMask& mask) { return contains(Floats(mask.tensor), 0.0F); };
  if (!inputs_.token_masks.empty() && !request_.sweep && !engine_->traits().serves &&
      std::ranges::none_of(inputs_.token_masks, pads))
    unexercised.emplace_back("padding");
  if (inputs_.added > 0 && inputs_.split == 0 && steps() == 0 && !request_.sweep &&
      evidence_.coverage.trials == 0 && has_dynamic_axes(engine_->signature()))
    unexercised.emplace_back("other lengths, which --sweep tries");
  const auto tokens = static_cast<double>(generation_->longest());
  for (const auto& [key, limit] : reference_.config()) {
    if (is_length_switch(key) && tokens > 0 && limit >= tokens)
      unexercised.push_back(fmt::format("lengths past {} {:g}", key, limit));
  }
}

Evidence PartCheck::finish() {
  if (generation_ && can_run() && (part_.generates() || !staged_)) list_unreached();
  engine_->describe(evidence_);
  return evidence_;
}

}  // namespace driftline
