#include "backends/onnxruntime/observed.h"

#include <algorithm>
#include <cmath>

#include "backends/onnxruntime/optimizer.h"
#include "backends/onnxruntime/piecewise.h"
#include "backends/onnxruntime/provider_probe.h"
#include "backends/onnxruntime/reproducer.h"
#include "graph/lower.h"
#include "graph/operators.h"
#include "graph/recurrent.h"
#include "support/background.h"
#include "support/lists.h"
#include "support/progress.h"

namespace driftline {
namespace {

constexpr std::int64_t kLargeModel = 64'000'000;  // bytes; beside it, a worker starts in no time

TensorMap run_fresh(const OnnxRun& run, Ort& engine) {
  engine.open(run.file, {});
  TensorMap outputs = run.run_in(engine);
  engine.close();
  return outputs;
}

// The outputs of the session's last call, when all its calls are made again.
TensorMap run_again(const OnnxRun& run, Ort& engine, const SessionRequest& request) {
  engine.open(run.file, request);
  OnnxRun again{.source = run.source};
  for (const TensorMap& feeds : run.calls) {
    again.feeds = feeds;
    again.real.outputs = again.run_in(engine);
  }
  engine.close();
  return again.real.outputs;
}

double error_of(const Tensor& expected, const Tensor& result) {
  return result.shape == expected.shape ? profile_error(expected, result, {.masked = true}).error()
                                        : 1;
}

class OnnxGraph final : public ObservedGraph {
 public:
  OnnxGraph(OnnxRun& run, OnnxTools& tools)
      : run_(run), tools_(tools), wide_(widen(run.opened.model)) {
    const std::vector<onnx::Node>& nodes = run.opened.model.graph.nodes;
    if (const auto drawing = std::ranges::find_if(nodes, onnx::is_random); drawing != nodes.end()) {
      doubts = {stopping_doubt(Cause::randomness,
                               "the candidate draws random numbers, in node " + drawing->label())};
      return;
    }
    if (rounds_ && tools.device == nullptr) {
      probing_.start([this] {
        probe_ = run_probe();
        if (is_large()) tools_.prober.close();
      });
    }
    weights = onnx::weights_as_parameters(onnx::Flow(run.opened.model));
    file = run.file;
    written = run.opened.unexpanded;
    structure = wide_.model;
    narrow = wide_.narrow;
    narrow_step = wide_.step;
    take_out_rounding(*this);
    tensors = widen(run.feeds);
    run_span = tools.replayer.span_runner();
  }

  KernelAudit audit(TensorMap&& outputs, const PaddingOf& padded) override {
    run_.observed = true;
    if (rounds_) {
      run_.exact = structure;
      run_.exact_outputs = outputs;
    }
    show_progress("probing the optimised graph");
    if (probing_.running()) {
      probing_.finish();
    } else if (tools_.device != nullptr) {
      if (rounds_ || !ends_agree(outputs, run_.real.outputs))
        probe_ = probe_provider(run_, wide_, outputs, padded, tools_);
    } else if (!ends_agree(outputs, run_.real.outputs)) {
      outputs.clear();
      tools_.replayer.close();
      tools_.arena.trim();
      probe_ = run_probe();
    }
    if (!probe_.same_bits) check_repeatable();
    if (tools_.device == nullptr) blame_optimizer();
    // They are seldom needed again, and hold much.
    if (!rounds_ || is_large()) tools_.prober.close();
    if (is_large()) {
      tools_.replayer.close();
      tools_.arena.trim();
    }
    const PrecisionAudit& precision = probe_.precision;
    return {probe_.findings,     precision.findings, precision.costs,
            precision.too_large, probe_.rest,        &wide_.model};
  }

  void reproduce(const std::optional<Reproduction>& span, Evidence& evidence) override {
    const std::filesystem::path folder = std::exchange(tools_.reproducer, {});
    if (folder.empty()) return;
    const Finding& fault = evidence.faults[0];
    double tolerance = std::sqrt(std::max(fault.floor.value_or(0), kFloatStep) *
                                 std::min(fault.error.value_or(1), 1.0));
    if (!probe_.findings.empty() && probe_.findings[0].fault.site.node == fault.site.node) {
      const Reproduction cut = engine_reproduction(probe_.findings[0], tolerance);
      const Ort& engine = tools_.device != nullptr ? *tools_.device : tools_.replayer;
      evidence.notes.push_back(write_reproducer(cut, fault, tolerance, true, engine, folder));
    } else if (span && contains(span->model.graph.nodes, fault.site.node, &onnx::Node::label)) {
      evidence.notes.push_back(
          write_reproducer(*span, fault, tolerance, false, tools_.replayer, folder));
    } else {
      evidence.warnings.emplace_back(
          "no reproducer was written: the first fault is in a stored weight or range, not in a "
          "result");
    }
  }

 private:
  [[nodiscard]] bool is_large() const { return run_.source.size_on_disk() > kLargeModel; }

  Probe run_probe() {
    if (Piecewise::is_needed(run_.source) && !run_.real.emulated) {
      run_.real.joined.reset();
      tools_.prober.open(run_.file, {.save_to = tools_.scratch / "piece"});
      (void)run_.run_in(tools_.prober);
      run_.real.passes = tools_.prober.pieces()->passes();
      run_.real.joined = tools_.prober.pieces()->optimized();
    } else if (run_.real.optimized.empty() && !run_.real.emulated) {
      run_.real.optimized = tools_.scratch / ("optimized-" + run_.file.filename().string());
      run_.real.passes = tools_.prober.open(run_.file, {.save_to = run_.real.optimized});
      tools_.prober.close();
    }
    return probe_real_run(tools_.prober, wide_, run_.real, run_.feeds);
  }

  // What a probe finds of a run that cannot be repeated means nothing. The replay's faults stand.
  void check_repeatable() {
    if (same_bits(run_fresh(run_, tools_.real()), run_.real.outputs)) return;
    probe_.findings.clear();
    probe_.rest = {};
    if (const auto fault = compare_with_fresh_session(run_, tools_.real())) {
      probe_.rest.faults = {*fault};
    } else {
      probe_.rest.doubts = {stopping_doubt(Cause::randomness,
                                           "the candidate is not deterministic: two runs on the "
                                           "same inputs gave different outputs")};
    }
  }

  void blame_optimizer() {
    std::vector<Finding*> faults;
    for (KernelFault& finding : probe_.findings) {
      if (finding.fault.cause == Cause::optimizer) faults.push_back(&finding.fault);
    }
    if (!faults.empty())
      blame_engine(tools_.prober, run_.file, run_.feeds, run_.real.outputs, run_.real.passes,
                   faults);
  }

  // The failing nodes alone, if they still fail; a pass may need more around them. Then it is the
  // whole model, with a tolerance for its worst output.
  Reproduction engine_reproduction(const KernelFault& finding, double& tolerance) {
    if (finding.reproduction) {
      const Reproduction& cut = *finding.reproduction;
      const TensorMap result =
          tools_.real().run_once(cut.model, cut.inputs, Ort::Weights::stored, true);
      if (error_of(cut.expected, result.at(cut.model.graph.outputs[0].name)) >
          0.5 * finding.fault.error.value_or(0))
        return cut;
    }
    const TensorMap right =
        tools_.replayer.run_once(wide_.model, widen(run_.feeds), Ort::Weights::fed);
    const auto error_at = [&](const onnx::Port& output) {
      return error_of(right.at(output.name), run_.real.outputs.at(output.name));
    };
    const onnx::Port worst = std::ranges::max(run_.source.graph.outputs, {}, error_at);
    tolerance = std::min(error_at(worst), 1.0) / 4;
    Reproduction whole{run_.source, run_.feeds, right.at(worst.name)};
    whole.model.graph.outputs = {worst};
    return whole;
  }

  OnnxRun& run_;
  OnnxTools& tools_;
  WideGraph wide_;
  bool rounds_ = onnx::is_low_precision(run_.source);
  Probe probe_{PrecisionAudit(wide_)};
  Background probing_{[this] { tools_.prober.interrupt(); }};
};

}  // namespace

TensorMap OnnxRun::run_in(Ort& engine) const {
  return engine.run(feeds, names_of(source.graph.outputs));
}

bool same_bits(const TensorMap& a, const TensorMap& b) {
  return std::ranges::all_of(
      a, [&](const auto& item) { return identical(item.second, b.at(item.first)); });
}

std::unique_ptr<ObservedGraph> observe_graph(OnnxRun& run, OnnxTools& tools) {
  return std::make_unique<OnnxGraph>(run, tools);
}

std::optional<Finding> compare_with_fresh_session(const OnnxRun& run, Ort& engine) {
  const TensorMap fresh = run_fresh(run, engine);
  if (same_bits(fresh, run.real.outputs) || !same_bits(fresh, run_fresh(run, engine)))
    return std::nullopt;
  const auto error_at = [&](const auto& output) {
    return error_of(output.second, run.real.outputs.at(output.first));
  };
  const auto worst = std::ranges::max_element(fresh, {}, error_at);
  if (error_at(*worst) <= kFloatMargin * kFloatMargin * rounding_step(worst->second.dtype) / 16)
    return std::nullopt;
  Finding fault{
      .site = {.node = worst->first},
      .cause = Cause::stale,
      .proven = true,
      .summary = "a reused session gives other outputs than a fresh one",
      .explanation = "something of an earlier run, or of the buffers it shares, reaches this one",
      .proof = "two fresh sessions agree with each other in every bit",
      .error = error_at(*worst)};
  if (run.calls.size() > 1 &&
      same_bits(fresh, run_again(run, engine, {.memory_patterns = false})) &&
      !same_bits(fresh, run_again(run, engine, {}))) {
    fault.explanation = "memory planned from an earlier call is reused";
    fault.proof += ", and with a reused one that has memory patterns off";
  }
  return fault;
}

}  // namespace driftline
