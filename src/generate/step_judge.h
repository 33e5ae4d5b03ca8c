// Judges a generation pass by pass, for an engine that shows its graph and hands over its cache.
//
// Judging a pass an operation at a time costs many passes, so only the first is always judged so.
// It also measures how far apart rounding leaves each output. Every later pass starts from the
// candidate's own cache on both sides, and if all its outputs and new cache rows stay near that
// measure, its ends agree. If one does not, that pass is judged in full, and only that decides:
// the measure can cost time, but it never raises an alarm.
#pragma once

#include "align/cache.h"
#include "engine/engine.h"
#include "pass/graph_pass.h"

namespace driftline {

inline constexpr int kPromptBlock = 128;  // tokens
// Past the first length, judging a block in full and the whole by its ends saves time. Past the
// second, one layer's scores take hundreds of megabytes.
inline constexpr int kLongPrompt = (4 * kPromptBlock) - 1;
inline constexpr int kVeryLongPrompt = 16 * kPromptBlock;

// What both sides are at. The reference and the engine have been given `inputs`.
struct Session {
  Reference& reference;
  Engine& engine;
  Evidence& evidence;
  const CheckRequest& request;
  bool with_cache = false;  // what the reference is recorded with
  PreparedInputs inputs;
  Phase phase = Phase::prefill;
  bool cached = false;  // whether the engine goes on from its cache
};

class StepJudge {
 public:
  // Borrows the session, and adds to its evidence.
  explicit StepJudge(Session& session) : at_(session) {}

  // The reference has recorded the pass. Throws Error if the gate cannot apply to its outputs.
  void judge_first(const Gate& gate, bool more);
  // Of other inputs, after run_reference(). With `outputs_only`, differences in the cache do not
  // count.
  void judge_prefill(bool outputs_only);
  // One more run of a graph that has no cache.
  void judge_in_full_again();

  // Runs the reference's side of a step, which judge_step() then holds the engine's against.
  void run_reference();
  void judge_step();
  // Adds the pass's outputs to the end-to-end figures, or has them replace those.
  void add_outputs(bool replace = false);
  // The rows that the engine last wrote to its cache, by the reference's names.
  [[nodiscard]] TensorMap new_rows();
  // Whether the engine shows each tensor of the cache, so that the reference can go on from them.
  [[nodiscard]] bool shows_whole_cache() const { return mappings_.size() == states_.size(); }
  // The tokens that the engine's cache has room for.
  [[nodiscard]] std::int64_t room() const;

  // A cache that differs from the reference's may be a form of its own, such as keys that are
  // rotated when they are read. Then each side's own cache gives the same outputs at every step.
  [[nodiscard]] bool may_have_own_form() const;
  [[nodiscard]] bool outputs_agree();
  void accept_own_form();

  // Lets faults that were found before be found again.
  void forget_blame() { memory_.blamed.clear(); }

 private:
  // An output that is no cache, or a tensor of the reference's cache.
  struct Watched {
    std::string name;  // the candidate's; or for a cache, the reference's
    OutputName in_reference;
    Axes axes;
    std::string module;  // that makes it
    std::optional<StateKind> state;
  };
  using Tensors = std::map<OutputName, Tensor>;
  using Errors = std::map<std::string, double>;  // of each one's worst row

  void map_states(const std::function<Tensor(const Watched&)>& value_of);
  [[nodiscard]] bool is_unread_cache(const std::string& output) const;
  Outputs pair_up();
  PassResult judge_in_full(bool more, const Gate& gate = {});
  std::vector<OutputError> measure_against(const std::map<ValueId, Tensor>& taken_on,
                                           const Outputs& outputs);
  void add_later(Evidence found);
  [[nodiscard]] Tokens tokens() const;
  [[nodiscard]] std::vector<CacheMapping*> written();
  [[nodiscard]] std::optional<Tensor> read(CacheMapping& mapping, const TensorMap& results,
                                           const Tensor& expected) const;
  [[nodiscard]] std::vector<std::uint8_t> padded(const Watched& watched, const Shape& shape) const;
  [[nodiscard]] Tensors results_of(Lane lane, double noise = 0);
  [[nodiscard]] Errors measure(const TensorMap& exact, bool outputs_only,
                               const Tensors& noisy = {});
  [[nodiscard]] double usual_rounding(const std::string& name);
  [[nodiscard]] bool within_trigger(const Errors& errors);
  [[nodiscard]] bool has_trigger() const;
  bool ends_agree(bool outputs_only);
  void calibrate();
  std::optional<Finding> check_rows(bool& changed);

  Session& at_;
  bool first_input_ = true;
  bool only_in_cache_ = false;  // as PassResult's, of the first pass
  bool own_form_ = false;
  std::vector<Watched> outputs_;
  std::map<std::string, Watched> states_;
  std::vector<std::string> state_order_;  // as the reference returns them
  std::vector<CacheMapping> mappings_;
  Tensors expected_;                   // the reference's results
  std::vector<OutputError> taken_on_;  // the pass's errors, if it had allowed differences
  Errors rounding_;                    // the largest in a pass that proved sound
  PassMemory memory_;
};

}  // namespace driftline
