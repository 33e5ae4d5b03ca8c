// The driver of `check`. The engine works on one thread while PyTorch loads and records on the
// other. Then the reference is replayed against the graph's structure, and the real run is
// probed: beside the replay for a low-precision graph, and for fp32 only if its outputs differ.
#include "driftline/check.h"

#include <algorithm>
#include <future>

#include "check/setup.h"
#include "check/verdict.h"
#include "diagnose/kernel.h"
#include "diagnose/optimizer.h"
#include "graph/inline.h"
#include "graph/operators.h"
#include "graph/read.h"
#include "support/cleanup.h"
#include "support/progress.h"
#include "support/text.h"

namespace driftline {
namespace {

class Check {
 public:
  explicit Check(const CheckRequest& request)
      : request_(request),
        source_(onnx::read_model(request.candidate)),
        sources_(read_inputs(request.inputs)),
        reference_(arena_),
        settings_(engine_settings(request.engine, [&]() -> Reference& { return reference_; })),
        real_engine_(arena_, settings_),
        engine_(arena_, settings_) {
    onnx::inline_functions(source_);
  }

  Report run() {
    try {
      if (run_both_sides()) judge();
    } catch (const WorkerLost& lost) {
      report_crash(lost.what());
    } catch (const SpanFailure& failure) {
      if (!failure.lost) throw;
      report_crash(failure.what());
    }
    report_.notes.insert(report_.notes.end(), reference_.notes().begin(), reference_.notes().end());
    return report_;
  }

 private:
  // Stops an engine's work if the other thread fails, so that the error is not kept waiting.
  struct Background {
    Ort& engine;
    std::future<void> work;

    ~Background() {
      if (work.valid()) engine.interrupt();
    }
  };

  // Returns false if the two are not the same model.
  bool run_both_sides() {
    show_progress("loading the reference and the candidate");
    Background loading{real_engine_, std::async(std::launch::async, [&] { load_candidate(); })};
    reference_.load(request_.reference, request_.engine.threads);
    try {
      inputs_ = reference_.prepare(sources_, &source_.graph.inputs);
      loading.work.get();
      show_progress("running both");
      Background running{real_engine_, std::async(std::launch::async, [&] { run_candidate(); })};
      reference_.record(source_.graph.outputs.size() > 2);
      running.work.get();
    } catch (const WorkerLost&) {
      throw;
    } catch (const Error&) {
      if (holds_reference_weights()) throw;
      return false;
    }
    return true;
  }

  void open_candidate(bool for_probing) {
    if (for_probing) real_.optimized = scratch_.path() / "optimized.onnx";
    real_.passes = real_engine_.open(request_.candidate, {.save_to = real_.optimized});
  }

  TensorMap run_untouched() {
    std::vector<std::string> names;
    for (const onnx::Port& output : source_.graph.outputs) names.push_back(output.name);
    TensorMap outputs = real_engine_.run(inputs_.feeds, names);
    real_engine_.close();
    return outputs;
  }

  void load_candidate() {
    try {
      open_candidate(is_low_precision(source_));
    } catch (const WorkerLost&) {
      throw;
    } catch (Error& error) {
      if (real_engine_.version().empty()) throw;
      const bool no_kernel =
          error.note_text().find("Could not find an implementation") != std::string::npos ||
          error.note_text().find("bfloat16") != std::string::npos;
      if (!no_kernel || !uses_narrow_floats(source_))
        throw std::move(error)
            .at(request_.candidate)
            .help("this is the engine's own message; a newer ONNX Runtime may load it");
      real_.emulated = true;
      report_.notes.emplace_back(
          "emulated: this ONNX Runtime has no kernels for the graph's narrow floats, so it ran in "
          "fp32, rounded after each node");
    }
  }

  void run_candidate() {
    doing_ = "running the model";
    try {
      if (!real_.emulated) real_.outputs = run_untouched();
    } catch (const WorkerLost&) {
      throw;
    } catch (Error& error) {
      throw std::move(error)
          .at(request_.candidate)
          .help(
              "if the export fixed a shape that it declares dynamic, pass --inputs of the shape it "
              "was exported with");
    }
    doing_ = "running a part of the model";
    opened_ = open_up(source_, real_engine_, inputs_.feeds);
    if (real_.emulated) real_.outputs = emulate(opened_.model, real_engine_, inputs_.feeds);
  }

  // When the inputs of one side do not fit the other, the likeliest reason is another model.
  bool holds_reference_weights() {
    const onnx::Flow flow(source_);
    const std::vector<onnx::StoredWeight> stored = onnx::stored_weights(flow);
    const ReferenceGraph& graph = reference_.graph();
    std::vector<ValueId> matrices;
    for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
      if (graph.values[value].kind == Value::Kind::weight && graph.values[value].shape.size() >= 2)
        matrices.push_back(value);
    }
    const WeightMap weights(reference_, source_, stored, matrices);
    // The candidate may be a small part of the reference, so any faithful weight will do.
    const bool branches = std::ranges::any_of(source_.graph.nodes, [](const onnx::Node& node) {
      return node.op == "If" || node.op == "Loop";
    });
    if (branches || matrices.empty() || std::ssize(weights.unexplained()) < weights.matrix_count())
      return true;
    report_another_checkpoint(graph, weights, report_);
    return false;
  }

  void judge() {
    const WideGraph wide = widen(opened_.model);
    Probe probe{PrecisionAudit(wide)};
    const auto run_probe = [&] {
      probe = probe_real_run(real_engine_, wide, real_, inputs_.feeds);
    };
    Background probing{real_engine_};
    if (!real_.optimized.empty()) probing.work = std::async(std::launch::async, run_probe);

    const Outputs outputs =
        pair_outputs(reference_, source_.graph.outputs, real_.outputs, inputs_.token_masks);
    if (outputs.pairs.empty() && !holds_reference_weights()) return;
    reference_.forget_outputs();
    ReferenceGraph& graph = reference_.graph();
    std::vector<ValueId> compared;
    for (const OutputPair& pair : outputs.pairs) compared.push_back(pair.value);
    graph.analyse(compared);
    report_.outputs = outputs.agreements;
    report_.coverage.unmatched = outputs.unpaired;
    if (!can_judge(outputs)) return;

    const onnx::Flow flow(opened_.model);
    const std::vector<onnx::StoredWeight> stored = onnx::stored_weights(flow);
    WeightMap weights(reference_, source_, stored, live_weights(graph));
    // A rewrite can change every weight, but not the outputs too.
    if (is_another_checkpoint(weights) && !(outputs.worst_error() < 0.5))
      return report_another_checkpoint(graph, weights, report_);
    const KnownConstants constants(reference_);
    const ExactGraph exact = make_exact(wide, weights, constants);
    arena_.trim();
    PortResult port = check_port(reference_, engine_, exact, weights, constants, inputs_, outputs);
    if (is_another_checkpoint(weights) && !port.findings.empty())
      return report_another_checkpoint(graph, weights, report_);
    show_progress("probing the optimised graph");
    if (probing.work.valid()) {
      probing.work.get();
    } else if (!ends_agree(port.outputs, real_.outputs)) {
      port.outputs.clear();
      engine_.close();
      arena_.trim();
      open_candidate(true);
      real_engine_.close();
      run_probe();
    }
    if (!probe.same_bits && !is_repeatable()) {
      report_.headline =
          "the candidate is not deterministic: two runs on the same inputs gave different outputs";
      return;
    }
    explain_engine_findings(probe);

    report_.coverage.unmatched.insert(report_.coverage.unmatched.end(), exact.opaque.begin(),
                                      exact.opaque.end());
    const auto coarse = std::ranges::count_if(stored, [&](const onnx::StoredWeight& weight) {
      return weight.quantization && weight.shape.size() > 1 &&
             std::ranges::none_of(weights.pairs(), [&](const WeightPair& pair) {
               return pair.stored == &weight &&
                      pair.relation.kind != WeightRelation::Kind::different;
             });
    });
    if (coarse > 0 && port.findings.empty()) {
      report_.warnings.push_back(
          counted(coarse, "quantized weight") +
          " matched none of the reference's; a fault there must pass their rounding to show");
    }
    report_.coverage.unexercised = unreached_limits(reference_.config(), inputs_);
    report_.coverage.unexercised.insert(report_.coverage.unexercised.end(),
                                        opened_.not_taken.begin(), opened_.not_taken.end());
    conclude({graph, wide.model, weights, outputs, port, probe}, request_.gate, report_);
    if (!request_.reproducer.empty()) reproduce(port, probe);
  }

  // Says why not, if either side is unfit to be compared.
  bool can_judge(const Outputs& outputs) {
    const ReferenceGraph& graph = reference_.graph();
    const auto random =
        std::ranges::find_if(graph.live, [&](int index) { return graph.operations[index].random; });
    const auto drawing = std::ranges::find_if(opened_.model.graph.nodes, onnx::is_random);
    std::vector<std::string> untrained;
    for (const Value& value : graph.values) {
      if (!value.consumers.empty() && std::ranges::count(reference_.untrained(), value.name) > 0)
        untrained.push_back(value.name);
    }
    if (outputs.pairs.empty()) {
      std::vector<std::string> shapes;
      for (const ReferenceOutput& output : graph.outputs) {
        if (!output.inner)
          shapes.push_back(output.name + " " + describe(graph.values[output.value].shape));
      }
      report_.headline =
          "no output of the candidate has the shape of one of the reference's: " + listed(shapes);
    } else if (random != graph.live.end()) {
      const Operation& operation = graph.operations[*random];
      report_.headline =
          "the reference draws random numbers, in " + operation.name + " at " + operation.source;
    } else if (drawing != opened_.model.graph.nodes.end()) {
      report_.headline = "the candidate draws random numbers, in node " + drawing->label();
    } else if (!untrained.empty()) {
      report_.headline =
          "the reference's checkpoint lacks weights that its outputs need: " + listed(untrained, 2);
    }
    return report_.headline.empty();
  }

  bool is_repeatable() {
    real_engine_.open(request_.candidate, {});
    return std::ranges::all_of(run_untouched(), [&](const auto& output) {
      return identical(output.second, real_.outputs.at(output.first));
    });
  }

  void explain_engine_findings(Probe& probe) {
    std::vector<Fault*> faults;
    for (EngineFinding& finding : probe.findings) {
      if (finding.fault.cause == "optimizer") faults.push_back(&finding.fault);
    }
    if (!faults.empty())
      blame_engine(real_engine_, request_.candidate, inputs_.feeds, real_.outputs, real_.passes,
                   faults);
  }

  void reproduce(const PortResult& port, const Probe& probe) {
    if (report_.faults.empty()) return;
    const Fault& fault = report_.faults[0];
    const bool engines = !probe.findings.empty() && probe.findings[0].fault.node == fault.node;
    const auto cut =
        engines ? std::optional(engine_reproduction(probe.findings[0])) : port.reproduction;
    const auto is_there = [&](const onnx::Node& node) { return node.label() == fault.node; };
    if (!cut || !(engines || std::ranges::any_of(cut->model.graph.nodes, is_there))) {
      report_.warnings.emplace_back(
          "no reproducer was written: the first fault is in a stored weight or range, not in a "
          "result");
      return;
    }
    const double tolerance = std::sqrt(std::max(fault.floor.value_or(0), kFloatStep) *
                                       std::min(fault.error.value_or(1), 1.0));
    write_reproducer(*cut, fault, cut->tolerance.value_or(tolerance), engine_.version(),
                     request_.reproducer);
    report_.notes.push_back("wrote a reproducer of " +
                            counted(std::ssize(cut->model.graph.nodes), "node") + " to " +
                            request_.reproducer.string());
  }

  // The failing nodes alone, if they still fail; a pass may need more around them.
  Reproduction engine_reproduction(const EngineFinding& finding) {
    const auto error_of = [](const Tensor& expected, const Tensor& result) {
      return result.shape == expected.shape
                 ? profile_error(expected, result, {.masked = true}).error()
                 : 1;
    };
    if (finding.reproduction) {
      Reproduction cut = *finding.reproduction;
      cut.optimize = true;
      const TensorMap result = engine_.run_once(cut.model, cut.inputs, Ort::Weights::stored, true);
      if (error_of(cut.expected, result.at(cut.model.graph.outputs[0].name)) >
          0.5 * finding.fault.error.value_or(0))
        return cut;
    }
    const TensorMap right =
        engine_.run_once(widen(opened_.model).model, widen(inputs_.feeds), Ort::Weights::fed);
    const auto error_at = [&](const onnx::Port& output) {
      return error_of(right.at(output.name), real_.outputs.at(output.name));
    };
    const onnx::Port worst = std::ranges::max(source_.graph.outputs, {}, error_at);
    Reproduction whole{source_, inputs_.feeds, right.at(worst.name), true,
                       std::min(error_at(worst), 1.0) / 4};
    whole.model.graph.outputs = {worst};
    return whole;
  }

  void report_crash(const std::string& what) {
    report_.verdict = Verdict::fail;
    report_.faults = {locate_crash(engine_, source_, inputs_.feeds, what, doing_)};
    report_.headline = "the engine " + what + "; nothing could be compared";
  }

  const CheckRequest& request_;
  onnx::Model source_;
  InputSources sources_;
  TemporaryPath scratch_ = TemporaryPath::scratch_folder();
  Arena arena_;
  Reference reference_;
  OrtSettings settings_;
  Ort real_engine_;  // runs the user's file, then the probe
  Ort engine_;       // runs the exact graph for the replay
  std::string doing_ = "loading the model";
  PreparedInputs inputs_;
  RealRun real_;
  OpenedGraph opened_;
  Report report_{.command = "check"};
};

}  // namespace

Report check(const CheckRequest& request) {
  if (!request.reproducer.empty()) require_reproducer_folder(request.reproducer);
  return Check(request).run();
}

}  // namespace driftline
