// Takes both sides through a prompt and its decode steps, on the same forced tokens.
//
// An engine that shows its graph is judged after each pass; see step_judge.h. One that records is
// judged once the sequence has ended, since one run of the reference then covers all its steps.
//
// A long prompt starts with its first block, which is judged in full. Later passes are the prompt
// as a whole, or where its scores would be too large, one block after another through the cache.
#pragma once

#include "generate/step_judge.h"

namespace driftline {

// What follows a prefill.
struct Decoding {
  int steps = 0;
  int tokens_per_step = 1;
  bool required = false;      // steps that either side has no room for are then a doubt
  bool counted = false;       // the user's own input: its outputs count towards the gate
  bool outputs_only = false;  // differences in the cache do not count
  bool rehearsed = false;     // Generation::rehearse() has just made it
  std::string input;          // describes it, unless it is the first
};

class Generation {
 public:
  // Borrows all that the session does, and adds to its evidence.
  explicit Generation(Session session) : at_(std::move(session)) {}

  // The engine has run the prefill, and the reference has recorded it. Goes on to the last step, or
  // the first with a fault. With `more`, other inputs may follow.
  void judge_first(const Decoding& decoding, const Gate& gate, bool more);
  // Whether that left out most of a prompt, and its steps. Once both sides have run the whole of
  // it, judge_whole() goes on.
  [[nodiscard]] bool awaits_whole() const { return awaits_whole_; }
  void judge_whole(const Decoding& decoding);
  void run_reference(const PreparedInputs& inputs);
  // Has the reference make other inputs, and run on them. Empty if it refuses them.
  std::optional<PreparedInputs> rehearse(const InputSources& sources, const Convention& convention);
  // As judge_first(), for other inputs, which the engine has run.
  void judge(const PreparedInputs& inputs, const Decoding& decoding);
  // Judges in full one more run of a graph that has no cache.
  void judge_in_addition(const PreparedInputs& inputs);

  [[nodiscard]] const Session& session() const { return at_; }
  [[nodiscard]] std::int64_t longest() const { return longest_; }
  void forget_blame() { judge_.forget_blame(); }

 private:
  void decode_blocks(Decoding decoding);
  [[nodiscard]] std::string steps_from(int step) const;
  void decode(const Decoding& decoding, bool first);
  [[nodiscard]] bool take_step(const Decoding& decoding, int step, bool share_cache);
  void stop(const Decoding& decoding, int step, const std::string& why, bool harmless);
  void judge_recordings(const Gate& gate, bool first, bool counted);
  [[nodiscard]] bool records() const { return at_.engine.traits().records; }

  Session at_;
  StepJudge judge_{at_};
  std::vector<Recording> recordings_;  // of earlier steps, if each runs the whole sequence again
  std::int64_t longest_ = 0;
  int blocks_ = 0;  // the first steps, which give the rest of the prompt
  bool awaits_whole_ = false;
};

}  // namespace driftline
