#include "generate/generation.h"

#include <fmt/format.h>

#include "pass/recording_pass.h"
#include "support/progress.h"

namespace driftline {

void Generation::judge_first(const Decoding& decoding, const Gate& gate, bool more) {
  at_.cached = at_.engine.has_cache(at_.inputs);
  longest_ = at_.inputs.added;
  if (!records()) judge_.judge_first(gate, more);
  if (at_.evidence.stopped() != nullptr) return;
  Evidence& evidence = at_.evidence;
  if (at_.inputs.split == 0) {
    decode(decoding, true);
    if (records()) judge_recordings(gate, true, true);
  } else if (evidence.faults.empty() && at_.inputs.waiting > 0) {
    decode_blocks(decoding);
  } else {
    if (!evidence.faults.empty()) decode(decoding, true);  // which may accept a cache's own form
    awaits_whole_ = evidence.faults.empty();
    if (!awaits_whole_)
      evidence.coverage.unexercised.push_back(
          fmt::format("the prompt from token {} on, which follows a fault", kPromptBlock));
  }
}

void Generation::judge_whole(const Decoding& decoding) {
  longest_ = at_.inputs.added;
  judge_.judge_prefill(false);
  judge_.add_outputs(true);
  decode(decoding, true);
}

void Generation::decode_blocks(Decoding decoding) {
  Evidence& evidence = at_.evidence;
  const Evidence before = evidence;
  const int length = at_.inputs.split;
  blocks_ = (length - 1) / kPromptBlock;
  decoding.steps += blocks_;
  decode(decoding, true);
  const int blocks = std::exchange(blocks_, 0);
  // A graph need not take several tokens after a cache, and then the prompt has to go in whole.
  if (at_.reference.steps_taken() == 1 &&
      (!evidence.faults.empty() || evidence.doubts.size() > before.doubts.size())) {
    evidence = before;
    judge_.forget_blame();
    awaits_whole_ = true;
    return;
  }
  for (const auto list : {&Evidence::faults, &Evidence::doubts, &Evidence::allowed}) {
    for (Finding& found : evidence.*list) {
      Site& site = found.site;
      if (site.step > 0 && site.step <= blocks)
        site.input = fmt::format("tokens {} to {} of the prompt", site.step * kPromptBlock,
                                 std::min((site.step + 1) * kPromptBlock, length) - 1);
      site.step = std::max(site.step - blocks, 0);
    }
  }
  evidence.coverage.unexercised.push_back(
      fmt::format("one pass over all {} tokens: they went through the cache, {} at a time", length,
                  kPromptBlock));
}

std::string Generation::steps_from(int step) const {
  return step <= blocks_ ? fmt::format("the prompt's tokens from {} on", step * kPromptBlock)
                         : fmt::format("decode steps from {} on", step - blocks_);
}

std::optional<PreparedInputs> Generation::rehearse(const InputSources& sources,
                                                   const Convention& convention) {
  try {
    run_reference(at_.reference.prepare(sources, at_.engine.signature().wanted(), convention));
  } catch (const Error&) {
    return std::nullopt;
  }
  return at_.inputs;
}

void Generation::run_reference(const PreparedInputs& inputs) {
  at_.inputs = inputs;
  at_.phase = Phase::prefill;
  if (records()) {
    at_.reference.step(Lane::local, at_.with_cache, {});
  } else {
    judge_.run_reference();
  }
}

void Generation::judge(const PreparedInputs& inputs, const Decoding& decoding) {
  if (!decoding.rehearsed) run_reference(inputs);
  longest_ = std::max(longest_, inputs.added);
  const std::size_t known = at_.evidence.faults.size();
  if (records()) {
    at_.cached = at_.engine.has_cache(inputs);
  } else {
    judge_.judge_prefill(decoding.outputs_only);
    if (decoding.counted) judge_.add_outputs();
  }
  if (at_.evidence.faults.size() == known) decode(decoding, false);
  if (records()) judge_recordings({}, false, decoding.counted);
}

void Generation::judge_in_addition(const PreparedInputs& inputs) {
  at_.inputs = inputs;
  judge_.judge_in_full_again();
}

// Each step is due until it has been judged, or stop() has said why it need not be.
void Generation::decode(const Decoding& decoding, bool first) {
  Evidence& evidence = at_.evidence;
  const bool own_form = !records() && judge_.may_have_own_form();
  evidence.passes_due += decoding.steps;
  for (int step = 1; step <= decoding.steps; ++step) {
    if (first)
      show_progress(step <= blocks_ ? "reading the prompt" : "decoding",
                    (step - 1.0) / decoding.steps);
    // A state that the engine hides has been moved by any fault or allowed difference so far.
    if (!own_form && !records() && at_.cached && !judge_.shows_whole_cache() &&
        !(evidence.faults.empty() && evidence.allowed.empty()))
      return stop(decoding, step, "a difference has reached state that the engine does not show",
                  !evidence.faults.empty());
    if (!take_step(decoding, step, !own_form)) return;
    --evidence.passes_due;
    if (first) evidence.coverage.steps = std::max(step - blocks_, 0);
    if (records()) continue;
    if (own_form) {
      if (judge_.outputs_agree()) continue;
      evidence.notes.push_back(fmt::format(
          "the fault is in the cache alone; the logits first go wrong at step {}", step));
      return;
    }
    judge_.judge_step();
    if (decoding.counted && at_.cached) judge_.add_outputs();
    if (evidence.faults.empty()) continue;
    if (first && step < decoding.steps)
      evidence.coverage.unexercised.push_back(steps_from(step + 1) + ", which follow a fault");
    return;
  }
  if (own_form && decoding.steps > 0) judge_.accept_own_form();
}

// Returns false if either side could not.
bool Generation::take_step(const Decoding& decoding, int step, bool share_cache) {
  Engine& engine = at_.engine;
  const std::int64_t room = judge_.room();
  const TensorMap rows = share_cache && at_.cached ? judge_.new_rows() : TensorMap();
  at_.phase = at_.cached ? Phase::decode : Phase::prefill;
  const int count =
      step <= blocks_ ? std::min(kPromptBlock, at_.inputs.waiting) : decoding.tokens_per_step;
  try {
    at_.inputs =
        at_.reference.advance(engine.signature(at_.phase).wanted(), count, at_.cached, rows);
    judge_.run_reference();
  } catch (const Error& error) {
    stop(decoding, step, error.one_line(), true);
    return false;
  }
  if (at_.cached && at_.inputs.sequence.shape[1] > room) {
    stop(decoding, step, "the candidate's cache is full", true);
    return false;
  }
  if (records() && !at_.cached) recordings_.push_back(std::get<Recording>(engine.observe()));
  try {
    engine.run(at_.inputs, at_.phase, true);
  } catch (const WorkerLost&) {
    throw;
  } catch (const Error& error) {
    stop(decoding, step, error.one_line(), false);
    return false;
  }
  longest_ = std::max(longest_, at_.inputs.sequence.shape[1]);
  return true;
}

// Running out of room is harmless for steps that the user did not ask for, unless it leaves the
// cache untried. An error of the engine's never is.
void Generation::stop(const Decoding& decoding, int step, const std::string& why, bool harmless) {
  Evidence& evidence = at_.evidence;
  const std::string rest =
      fmt::format("{}{} ({})", steps_from(step),
                  decoding.input.empty() ? "" : ", after " + decoding.input, why);
  if (harmless && (!evidence.faults.empty() ||
                   (!decoding.required && (step > blocks_ + 1 || !decoding.counted)))) {
    evidence.coverage.unexercised.push_back(rest);
    evidence.passes_due -= decoding.steps - step + 1;
  } else {
    evidence.doubts.push_back({.site = {.step = step, .input = decoding.input},
                               .cause = Cause::not_run,
                               .summary = rest});
  }
}

void Generation::judge_recordings(const Gate& gate, bool first, bool counted) {
  Evidence& evidence = at_.evidence;
  CheckRequest request = at_.request;
  request.gate = gate;
  recordings_.push_back(std::get<Recording>(at_.engine.observe()));
  const std::vector<Recording> recordings = std::exchange(recordings_, {});
  for (int step = 0; step < std::ssize(recordings) && evidence.faults.empty(); ++step) {
    Evidence found = judge_recording(at_.reference, recordings[step], request, {});
    for (Finding& fault : found.faults) fault.site.step += step;
    found.coverage.steps = 0;
    if (first && step == 0) {
      evidence.add(std::move(found));
      continue;
    }
    evidence.add({.faults = found.faults,
                  .doubts = found.doubts,
                  .allowed = found.allowed,
                  .rounds = found.rounds});
    if (!counted) continue;
    for (const OutputError& output : found.outputs) evidence.add_output(output);
  }
}

}  // namespace driftline
