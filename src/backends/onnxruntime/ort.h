// ONNX Runtime, from the user's own installation, in a worker process.
#pragma once
#include <filesystem>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/provider.h"
#include "graph/model.h"
#include "worker/worker.h"

namespace driftline {

// The first argument that makes the driftline program a worker, and that worker's main.
inline constexpr std::string_view kOrtWorkerArgument = "--serve-onnxruntime";
int serve_onnxruntime();

struct OrtSettings {
  std::filesystem::path library;
  int threads = 1;
  double timeout = 0;  // seconds of silence that count as a hang
  Provider provider;
  std::vector<std::filesystem::path> custom_ops;

  // The same engine, with the CPU as its only provider.
  [[nodiscard]] OrtSettings on_cpu() const { return {library, threads, timeout, {}, custom_ops}; }
};

// Calls `python` only to find a library that the request does not name.
OrtSettings ort_settings(const EngineRequest& request, const std::function<Reference&()>& python);

// The provider that a node was given to, before any fusions of that provider's own.
struct Assignment {
  std::string node;
  std::string op;
  std::string domain;
  std::string provider;
};

struct SessionRequest {
  bool optimize = true;               // the engine's default; false turns every pass off
  std::vector<std::string> disabled;  // passes to leave out
  std::filesystem::path save_to;      // where to save the graph that the engine really runs
  std::filesystem::path profile_to;   // the start of the name of a profile; see end_profile
  bool memory_patterns = true;   // whether a call's allocations are planned from an earlier call's
  bool list_all_passes = false;  // open() then returns those that changed nothing too
};

class Piecewise;

// Every method throws WorkerLost if the engine crashes or hangs, and the next call starts a
// new worker. Errors that the engine reports are thrown as Error.
class Ort {
 public:
  Ort(Arena& arena, OrtSettings settings);

  [[nodiscard]] const std::string& version() const { return version_; }
  [[nodiscard]] const OrtSettings& settings() const { return settings_; }
  // As the engine spells it. Like the version, it is known after the first call.
  [[nodiscard]] const std::string& provider() const { return provider_; }

  // Throws Error if the provider is missing, or cannot load even the plainest model.
  void require_provider();
  // Of the open model; empty on the CPU, and before release 1.24.
  std::optional<std::vector<Assignment>> assignments();

  // Opens the user's file untouched. Returns the optimiser passes that changed the graph.
  std::vector<std::string> open(const std::filesystem::path& file, const SessionRequest& request);
  TensorMap run(const TensorMap& feeds, const std::vector<std::string>& outputs);
  void close();

  // Opens a model held in memory, optimised, for many runs.
  void open(const onnx::Model& model);
  // Each output in `aliases` is written into a copy of the input that it names, as a runtime that
  // shares past and present buffers has it.
  void write_in_place(std::map<std::string, std::string> aliases) { aliases_ = std::move(aliases); }

  // Stops profiling the open model, and returns the file that the engine wrote.
  std::filesystem::path end_profile();

  // Opens a file as an application would, with the engine's own threads and defaults. Returns the
  // seconds that took.
  double open_for_timing(const std::filesystem::path& file);
  // The mean over `repeats` requests, timed inside the worker.
  StepTimes time(const onnx::Model& model, const Workload& workload, int repeats);
  // The most that the worker has had resident, in bytes.
  [[nodiscard]] std::int64_t peak_memory() const { return worker_->peak_memory(); }

  // From another thread: ends the call under way, and fails every later one.
  void interrupt();

  enum class Weights : std::uint8_t {
    stored,  // constants, which kernels may repack: the same arithmetic as a whole model
    fed,     // inputs: quicker to set up, and the same up to rounding
  };

  // Opens, runs and closes a model held in memory. `values` may hold more than it reads.
  // Outputs that are not tensors are left out of the result.
  TensorMap run_once(onnx::Model model, const TensorMap& values, Weights weights,
                     bool optimize = false);

  [[nodiscard]] SpanRunner span_runner(Weights weights = Weights::fed);

  // Under a memory limit, each of those ways runs a large model in pieces. This is the open
  // model's, or null; the passes and the saved graph of its request are known only after a run.
  [[nodiscard]] const Piecewise* pieces() const { return pieces_.get(); }

 private:
  friend class Piecewise;
  TensorMap run_open(const TensorMap& feeds, const std::vector<std::string>& outputs);
  // As run_once, but whole. Sets `passes`, if that is given, as open() returns them.
  TensorMap run_piece(onnx::Model model, const TensorMap& values, Weights weights,
                      const SessionRequest& request, std::vector<std::string>* passes);
  Json call(const Json& request);
  void load();
  // Returns the shared weights, which the session reads for as long as it is open.
  std::vector<Tensor> open_memory(const onnx::Model& model, const SessionRequest& request,
                                  bool keep, std::vector<std::string>* passes = nullptr);

  Arena& arena_;
  OrtSettings settings_;
  std::mutex mutex_;  // for replacing the worker, and interrupted_
  std::unique_ptr<Worker> worker_;
  bool interrupted_ = false;
  std::string version_;
  std::string provider_;
  std::vector<Tensor> kept_weights_;
  std::shared_ptr<Piecewise> pieces_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace driftline
