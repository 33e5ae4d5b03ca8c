// The adapter for engines that are driven from Python. python/driftline/engines/adapter.py is the
// other end.
#include <nlohmann/json.hpp>

#include "backends/openers.h"
#include "formats/open.h"
#include "support/cleanup.h"
#include "worker/python.h"

namespace driftline {
namespace {

class PythonEngine final : public Engine {
 public:
  PythonEngine(const Launch& launch, const std::string& module)
      : arena_(launch.arena),
        timeout_(launch.request.engine.timeout),
        worker_(start_python(arena_)),
        // The model's code imports what it could if the reference's process ran it.
        load_({{"call", "load_engine"},
               {"engine", module},
               {"model", launch.part.file},
               {"threads", launch.request.engine.threads},
               {"generates", launch.request.decode > 0 || launch.request.sweep},
               {"search_path", launch.python().call({{"call", "search_path"}}).at("folders")}}),
        generates_(launch.steps > 0) {
    signature_.declared = false;
    traits_ = {.name = "the candidate's process", .records = true};
  }

  void load() override {
    const bool may_cache = worker_->call(load_, timeout_).at("may_cache");
    traits_.convention.pads_left = may_cache && generates_;
  }

  void run(const PreparedInputs& inputs, Phase phase, bool /*more*/) override {
    const SharedTensors feeds(arena_, inputs.feeds);
    const Json trace = phase == Phase::prefill ? Json(trace_path()) : Json();
    const Json reply = worker_->call(
        {{"call", "run"}, {"feeds", feeds.locations()}, {"order", inputs.order}, {"trace", trace}},
        timeout_);
    traits_.keeps_cache = reply.at("cached");
    loses_cache_ |= reply.at("loses_cache").get<bool>();
    results_.outputs = collect_named(*worker_, reply);
  }

  void interrupt() override { worker_->hang_up(); }

  Observed observe() override {
    worker_->call({{"call", "finish"}}, timeout_);
    Recording recording{open_trace(trace_path()), true, traits_.keeps_cache};
    std::filesystem::remove_all(trace_path());  // it stays mapped
    return recording;
  }

  void describe(Evidence& evidence) override {
    const std::string gap = "decoding with a cache (the port takes one, and returns none)";
    if (loses_cache_ && evidence.coverage.steps > 0) {
      evidence.doubt(Cause::not_run, gap);
    } else if (loses_cache_) {
      evidence.coverage.unexercised.push_back(gap);
    }
  }

 private:
  [[nodiscard]] std::filesystem::path trace_path() const { return scratch_.path() / "port.trace"; }

  Arena& arena_;
  double timeout_;
  TemporaryPath scratch_ = TemporaryPath::scratch_folder();
  std::unique_ptr<Worker> worker_;
  Json load_;
  bool generates_;
  bool loses_cache_ = false;
};

}  // namespace

std::unique_ptr<Engine> open_python(const Launch& launch, const std::string& module) {
  return std::make_unique<PythonEngine>(launch, module);
}

}  // namespace driftline
