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
  decode(decoding, true);
  if (records()) judge_recordings(gate, true, true);
}

void Generation::judge(const PreparedInputs& inputs, const Decoding& decoding) {
  at_.inputs = inputs;
  at_.phase = Phase::prefill;
  longest_ = std::max(longest_, inputs.added);
  const std::size_t known = at_.evidence.faults.size();
  if (records()) {
    at_.cached = at_.engine.has_cache(inputs);
    at_.reference.step(Lane::local, at_.with_cache, {});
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
    if (first) show_progress("decoding", (step - 1.0) / decoding.steps);
    // A state that the engine hides has been moved by any fault or allowed difference so far.
    if (!own_form && !records() && at_.cached && !judge_.shows_whole_cache() &&
        !(evidence.faults.empty() && evidence.allowed.empty()))
      return stop(decoding, step, "a difference has reached state that the engine does not show",
                  !evidence.faults.empty());
    if (!take_step(decoding, step, !own_form)) return;
    --evidence.passes_due;
    if (first) evidence.coverage.steps = step;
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
      evidence.coverage.unexercised.push_back(
          fmt::format("decode steps from {} on, which follow a fault", step + 1));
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
  try {
    at_.inputs = at_.reference.advance(engine.signature(at_.phase).wanted(),
                                       decoding.tokens_per_step, at_.cached, rows);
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
      fmt::format("decode steps from {} on{} ({})", step,
                  decoding.input.empty() ? "" : ", after " + decoding.input, why);
  if (harmless &&
      (!evidence.faults.empty() || (!decoding.required && (step > 1 || !decoding.counted)))) {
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
