// PyTorch, lent by a Python process. python/driftline/reference is the other end.
#pragma once
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "driftline/check.h"
#include "reference/graph.h"
#include "worker/worker.h"

namespace driftline {

// Whether the name is of the form file.py:function.
bool is_python_function(const std::filesystem::path& name);

// Whether a config key is the length of a sliding window, or any at which a model starts to behave
// otherwise.
inline bool is_window(std::string_view key) {
  return key.ends_with("sliding_window") || key.ends_with("window_size");
}
inline bool is_length_switch(std::string_view key) {
  return is_window(key) || key.ends_with("chunk_size") ||
         key.ends_with("original_max_position_embeddings");
}

// What the user gave as input, with the inputs file read.
struct InputSources {
  InputRequest request;
  std::vector<NamedTensor> tensors;
  Shape lengths;      // if set: make up a row of text of each length
  bool left = false;  // and pad on this side
};

// What a candidate's graph shows of how it generates.
struct Convention {
  std::vector<std::string> linked;  // inputs that an output could be fed back to
  bool counts = false;              // see onnx::MaskUse
  bool compacts = false;
  int room = 0;            // if it writes its cache in place: for this many tokens past the prompt
  int steps = 0;           // that will follow, and that a made-up prompt should leave room for
  bool pads_left = false;  // it keeps a cache of its own, which new tokens must follow directly
  // A causal model's prompt of more than `split_past` tokens is cut to its first `block`. Of more
  // than `waits_past`, the rest waits for later passes. 0 means never.
  int block = 0;
  int split_past = 0;
  int waits_past = 0;
};

struct PreparedInputs {
  TensorMap feeds;  // by the candidate's input names
  std::vector<TokenMask> token_masks;
  std::vector<std::string> states;  // the feeds that are a cache; given only for the prefill
  Tensor sequence;                  // the mask of all tokens so far; empty if there are none
  std::int64_t added = 0;           // how many of those this pass adds
  int held_back = 0;                // tokens that the graph takes only one at a time, as steps
  std::vector<std::string> order;   // of the feeds, as the reference takes them
  int split = 0;                    // if these are the start of a long prompt: its length,
  int waiting = 0;                  // and its tokens that later blocks will add
};

// An output of the reference, by its module and name.
using OutputName = std::pair<std::string, std::string>;

// The local lane has adopted weights and is given the candidate's cache. The free one is untouched.
enum class Lane : std::uint8_t { local, free };

// A new value for one argument of a recorded operation.
struct Edit {
  int operation = -1;
  std::string argument;
  std::variant<bool, std::int64_t, double, std::string, Shape> value;
};

// An error to add to a value. Where the value is no ordinary float (an integer, infinite, or a
// mask's, up to `fill`), the tensor holds what takes its place.
struct Shift {
  ValueId value = -1;
  Tensor tensor;
  std::optional<float> fill;
};

// Each element moves by a random share, up to `relative`, of itself, plus up to `absolute`.
struct Step {
  int operation = -1;
  std::vector<Edit> edits;
  std::vector<std::pair<ValueId, double>> input_noise;
  double relative_noise = 0;
  double absolute_noise = 0;
  std::vector<ValueId> drop;  // values that no later step reads
  std::vector<Shift> shifts;  // of its results
};

// Recorded operations could not run on the tensors that they were given.
class ReplayFailure : public Error {
 public:
  explicit ReplayFailure(const Error& error) : Error(error) {}
};

class Reference {
 public:
  // Starts Python, or connects to the Python that started us. Imports nothing yet.
  explicit Reference(Arena& arena);
  virtual ~Reference() = default;

  // The folder of an installed package, or an empty path.
  std::filesystem::path locate(const std::string& package);

  // After this, graph() holds the weights. A second call does nothing. With `briefly`, a large
  // checkpoint's matrices stay on disk until they prove to be read often.
  void load(const ReferenceSource& source, int threads, bool briefly = false);

  // Ties inputs to the candidate's `signature`; with none, makes the reference's usual inputs.
  PreparedInputs prepare(const InputSources& sources, const std::vector<onnx::Port>* signature,
                         const Convention& convention = {});

  // Moves on to the next pass, which adds `count` tokens; with `cached` false it starts over with
  // them appended. `rows` replace what the last pass wrote to the local lane's cache.
  PreparedInputs advance(const std::vector<onnx::Port>* signature, int count, bool cached,
                         const TensorMap& rows);

  // The inputs of the present pass for another signature, such as another stage's.
  PreparedInputs present_inputs(const std::vector<onnx::Port>& signature);

  // Runs the present pass unrecorded. Of a cache that grows, it gives only the new rows.
  // `noise` is relative, on the result of each product with a weight.
  std::vector<Tensor> step(Lane lane, bool with_cache, const std::vector<OutputName>& wants,
                           double noise = 0);

  // Gives the local lane a rounded weight: as a table, for products, or if unset for both.
  void adopt(ValueId weight, std::optional<bool> lookup, const Tensor& tensor);

  // Runs the model once. After this, graph() holds the pass, and read() gives its outputs.
  void record(bool with_cache);
  void forget_outputs();
  // Lets the next inputs drive another part of the model than the last did.
  void forget_part();

  // A weight, input, constant or recorded output.
  Tensor read(ValueId value) { return run({}, {}, {value})[0]; }

  // Runs `steps` in order. A value in `feeds` is used as given, even if a step makes it.
  virtual std::vector<Tensor> run(const std::vector<Step>& steps,
                                  const std::map<ValueId, Tensor>& feeds,
                                  const std::vector<ValueId>& wants, int seed = 0);

  // For the Python-only helpers that need no model.
  Json call(const Json& request);
  // A call that takes tensors as "given", and gives some by name.
  TensorMap exchange(Json request, const std::vector<NamedTensor>& given = {});

  [[nodiscard]] Arena& arena() { return arena_; }
  [[nodiscard]] ReferenceGraph& graph() { return graph_; }
  [[nodiscard]] const std::map<std::string, double>& config() const { return config_; }
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }
  // The module that the last recorded inputs drove, if that is not the whole model.
  [[nodiscard]] const std::string& part() const { return part_; }
  // Weights that the checkpoint lacks, and the loader made up.
  [[nodiscard]] const std::vector<std::string>& untrained() const { return untrained_; }
  // The module whose list of layers was cut short; empty if none was.
  [[nodiscard]] const std::string& stack() const { return stack_; }
  [[nodiscard]] bool is_causal() const { return causal_; }  // a decoder with no encoder
  [[nodiscard]] int steps_taken() const { return step_; }

 protected:
  // With no Python, for a class that replays the graph itself.
  Reference(Arena& arena, ReferenceGraph graph) : arena_(arena), graph_(std::move(graph)) {}

 private:
  std::vector<Tensor> collect(const Json& reply);
  PreparedInputs take_inputs(const Json& reply);

  Arena& arena_;
  std::unique_ptr<Worker> worker_;
  bool answered_ = false;
  bool loaded_ = false;
  ReferenceGraph graph_;
  std::map<std::string, double> config_;
  std::vector<std::string> notes_;
  std::vector<std::string> untrained_;
  std::string stack_;
  std::string part_;
  bool causal_ = false;
  int step_ = 0;
  std::vector<TokenMask> masks_;  // of the present pass
  std::int64_t added_ = 0;
};

// A Python process that starts when it is first needed, which for a plain run may be never.
class LazyPython {
 public:
  explicit LazyPython(Arena& arena) : arena_(arena) {}
  Reference& operator()() { return python_ ? *python_ : python_.emplace(arena_); }
  void stop() { python_.reset(); }

 private:
  Arena& arena_;
  std::optional<Reference> python_;
};

}  // namespace driftline
