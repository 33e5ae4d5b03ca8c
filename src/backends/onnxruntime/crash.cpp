#include "backends/onnxruntime/crash.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "backends/onnxruntime/lengths.h"
#include "backends/onnxruntime/optimizer.h"
#include "engine/stepper.h"
#include "graph/inline.h"
#include "graph/write.h"
#include "support/cleanup.h"
#include "support/progress.h"
#include "support/text.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

struct Setup {
  OrtSettings settings;
  SessionRequest session;
  std::map<std::string, std::string> aliases;
};

enum class Ending : std::uint8_t { fine, error, crash, hang };

Ending ending_of(const WorkerLost& lost) {
  if (lost.how == WorkerLost::How::failed) return Ending::error;
  return lost.how == WorkerLost::How::hung ? Ending::hang : Ending::crash;
}

Ending attempt(Arena& arena, const Setup& setup, const fs::path& file, const Excerpt& excerpt) {
  Ort engine(arena, setup.settings);
  engine.write_in_place(setup.aliases);
  try {
    engine.open(file, setup.session);
    for (const TensorMap& feeds : excerpt.calls) engine.run(feeds, excerpt.output_names());
  } catch (const WorkerLost& lost) {
    return ending_of(lost);
  } catch (const Error&) {
    return Ending::error;
  }
  return Ending::fine;
}

class Shrinker {
 public:
  Shrinker(Arena& arena, const OrtSettings& settings, const Failure& failure)
      : arena_(arena),
        failure_(failure),
        setup_{settings, {}, failure.aliases},
        cpu_(arena, settings.on_cpu()),
        whole_(failure.whole),
        ending_(ending_of(failure.lost)) {}

  Crash run() {
    show_progress("repeating the failure");
    if (whole_.calls.empty() || whole_.model.graph.nodes.empty()) return unrepeated();
    // Every trial that hangs takes the whole timeout, and this search has just one such trial.
    if (ending_ == Ending::hang && find_node_alone()) return conclude();
    const bool hung = ending_ == Ending::hang;
    if (!find_calls()) return !hung && find_node_alone() ? conclude() : unrepeated();
    if (!hung && ending_ == Ending::hang && find_node_alone()) return conclude();
    excerpt_ = whole_;
    compare_with_cpu(whole_);
    // A model that is only slow has no trigger to find.
    if (ending_ == Ending::hang && !runs_plainly(arena_, setup_.settings, failure_.file, whole_))
      return unrepeated();
    shrink_nodes();
    find_options();
    return conclude();
  }

 private:
  fs::path file_of(const Excerpt& excerpt) {
    if (&excerpt == &whole_) return failure_.file;
    const fs::path file = scratch_.path() / "excerpt.onnx";
    onnx::write_model(excerpt.model, file);
    return file;
  }

  // An error counts only for a part that is valid.
  bool fails(const Excerpt& excerpt, const Setup& setup) {
    const fs::path file = file_of(excerpt);
    last_ = attempt(arena_, setup, file, excerpt);
    if (last_ != Ending::error) return last_ != Ending::fine && ending_ != Ending::error;
    return ending_ == Ending::error && runs_plainly(arena_, setup.settings, file, excerpt);
  }

  bool cures(const Excerpt& excerpt, const Setup& setup) {
    return attempt(arena_, setup, file_of(excerpt), excerpt) == Ending::fine;
  }

  // Leaves in `whole_` the fewest calls that fail.
  bool find_calls() {
    const std::vector<TensorMap> all = whole_.calls;
    std::vector<std::vector<TensorMap>> choices{{all.back()}};
    if (all.size() > 1) choices.push_back({all[all.size() - 2], all.back()});
    if (all.size() > 2) choices.insert(choices.end(), {{all[0], all.back()}, all});
    for (std::vector<TensorMap>& calls : choices) {
      whole_.calls = std::move(calls);
      if (!fails(whole_, setup_)) continue;
      ending_ = last_;
      return true;
    }
    return false;
  }

  // Runs the last call a node at a time, unoptimised.
  bool find_node_alone() {
    const onnx::Flow flow(whole_.model);
    Ort engine(arena_, setup_.settings);
    Stepper stepper(engine.span_runner(Ort::Weights::stored), flow, whole_.calls.back());
    try {
      for (const int index : flow.live()) {
        show_progress("finding the node that the engine dies in");
        const std::string& name = flow.node(index).outputs[0];
        if (name.empty() || flow.value(name).basis == Basis::fixed) continue;
        stepper.compute({&name, 1});
        stepper.release([](const std::string&) { return true; });
      }
    } catch (const SpanFailure& failure) {
      if (!failure.lost) return false;
      ending_ = ending_of(*failure.lost);
      excerpt_ = Cutter(cpu_, whole_.model).cut(failure.nodes, {whole_.calls.back()});
    }
    if (!excerpt_) return false;
    setup_.session.optimize = false;
    setup_.aliases.clear();
    compare_with_cpu(*excerpt_);
    return true;
  }

  void compare_with_cpu(const Excerpt& excerpt) {
    if (setup_.settings.provider.is_cpu()) return;
    Setup on_cpu = setup_;
    on_cpu.settings = setup_.settings.on_cpu();
    if (fails(excerpt, on_cpu)) {
      setup_ = std::move(on_cpu);
      facts_.emplace_back("the CPU does the same");
    } else if (last_ == Ending::fine) {
      facts_.emplace_back("the CPU runs it");
      provider_only_ = true;
    }
  }

  void shrink_nodes() {
    const auto is_failing = [&](const Excerpt& excerpt) { return fails(excerpt, setup_); };
    Cutter cutter(cpu_, whole_.model);
    const std::vector<int> nodes = cutter.shrink(whole_.calls, is_failing);
    if (nodes.size() < whole_.model.graph.nodes.size())
      excerpt_ = cutter.cut(nodes, whole_.calls).value_or(whole_);
    if (ending_ != Ending::hang) {
      lengths_ = find_failing_lengths(whole_.model, whole_.calls, [&](const auto& calls) {
        show_progress("trying other lengths");
        const std::optional<Excerpt> resized = cutter.cut(nodes, calls);
        const bool failed = resized && is_failing(*resized);
        return resized && (failed || last_ == Ending::fine) ? std::optional(failed) : std::nullopt;
      });
    }
    while (excerpt_->main_node().op == "If" && open_branch()) {
      Cutter inside(cpu_, excerpt_->model);
      const auto smaller = inside.cut(inside.shrink(excerpt_->calls, is_failing), excerpt_->calls);
      if (smaller) excerpt_ = smaller;
    }
  }

  bool open_branch() {
    Excerpt opened = *excerpt_;
    const auto evaluate = [&](const onnx::Model& model, const std::string& name) {
      return evaluate_value(cpu_.span_runner(), model, opened.calls.back(), name);
    };
    try {
      onnx::inline_control_flow(opened.model, evaluate, excerpt_->main_node().input(0));
    } catch (const Error&) {
      return false;
    }
    if (opened.labels() == excerpt_->labels() || !fails(opened, setup_)) return false;
    excerpt_ = std::move(opened);
    return true;
  }

  void find_options() {
    const auto cured_by = [&](const SessionRequest& session) {
      return cures(*excerpt_, {setup_.settings, session, setup_.aliases});
    };
    if (!setup_.aliases.empty()) {
      if (fails(*excerpt_, {setup_.settings})) {
        setup_.aliases.clear();
      } else {
        facts_.emplace_back("it takes past and present to share a buffer");
      }
    }
    if (excerpt_->calls.size() > 1 && cured_by({.memory_patterns = false})) {
      facts_.emplace_back("memory planned from an earlier call is reused");
      cure_ = "with memory patterns off (enable_mem_pattern = False), they run";
    } else if (cured_by({.optimize = false})) {
      needs_optimizer_ = true;
      Ort engine(arena_, setup_.settings);
      passes_ = passes_that_cure(engine, [&](const std::vector<std::string>& disabled) {
        return cured_by({.disabled = disabled});
      });
      facts_.insert(facts_.begin(), passes_.empty()
                                        ? "it takes the optimiser, but no pass that has a name"
                                        : "it takes the rewrite by " + listed(passes_));
      cure_ = passes_.empty()
                  ? "unoptimised, they run"
                  : fmt::format("with optimization.disable_specified_optimizers={}, they run",
                                fmt::join(passes_, ";"));
    }
  }

  [[nodiscard]] Cause cause() const {
    if (needs_optimizer_) return Cause::optimizer;
    if (excerpt_->calls.size() > 1) return Cause::stale;
    return provider_only_ ? Cause::provider : Cause::kernel;
  }

  Crash conclude() {
    const onnx::Node& node = excerpt_->main_node();
    const bool loading = failure_.loading;
    const std::string& provider = setup_.settings.provider.key;
    if (!loading) {
      facts_.emplace_back(excerpt_->calls.size() > 1
                              ? "the first call runs, and a later one does not"
                              : "it happens on the first call");
    }
    Finding fault{.site = {.modules = {node.module_path()},
                           .node = node.label(),
                           .nodes = excerpt_->labels()},
                  .cause = cause(),
                  .proven = true,
                  .passes = passes_};
    if (!lengths_.lengths.empty()) {
      facts_.push_back("it happens " + lengths_.rule);
      fault.site.input = fmt::format("length {}", lengths_.lengths[0]);
      fault.parameters = {{"lengths", {lengths_.lengths.begin(), lengths_.lengths.end()}}};
    }
    if (!failure_.message.empty()) facts_.push_back("the engine says: " + failure_.message);
    fault.summary = fmt::format("ONNX Runtime {} while {} {} node {}{}", failure_.lost.what(),
                                loading ? "loading" : "running", node.op, node.label(),
                                provider_only_ ? " on provider " + provider : "");
    fault.explanation = fmt::format("{}", fmt::join(facts_, "; "));
    fault.proof =
        "it does so again in a new process, with " +
        (fault.site.nodes.size() == 1 ? "that node alone"
                                      : "just " + counted(std::ssize(fault.site.nodes), "node")) +
        (cure_.empty() ? "" : "; " + cure_);
    std::vector<std::string> operands;
    for (const std::string& name : node.inputs) {
      if (const onnx::Constant* constant = excerpt_->model.graph.constant(name))
        operands.push_back(name + " " + describe(constant->shape));
      if (excerpt_->calls.back().contains(name))
        operands.push_back(name + " " + describe(excerpt_->calls.back().at(name)));
    }
    if (!operands.empty()) fault.evidence = "it reads " + listed(operands, operands.size());
    return {fault, excerpt_, provider != "cpu", setup_.session.optimize, setup_.aliases};
  }

  [[nodiscard]] Crash unrepeated() const {
    const std::string why =
        ending_ == Ending::hang
            ? "no node does so alone; if the model is only slow, raise --timeout"
            : "it did not happen again in a new process, as a whole or a node at a time";
    return {{.summary = fmt::format("ONNX Runtime {} while {} the model", failure_.lost.what(),
                                    failure_.loading ? "loading" : "running"),
             .explanation = why + (failure_.message.empty() ? "" : "; " + failure_.message)}};
  }

  Arena& arena_;
  const Failure& failure_;
  TemporaryPath scratch_ = TemporaryPath::scratch_folder();
  Setup setup_;  // under which it fails
  Ort cpu_;
  Excerpt whole_;
  std::optional<Excerpt> excerpt_;
  Ending ending_;
  Ending last_ = Ending::fine;  // of the last trial
  bool provider_only_ = false;
  bool needs_optimizer_ = false;
  std::vector<std::string> passes_;
  FailingLengths lengths_;
  std::vector<std::string> facts_;
  std::string cure_;
};

}  // namespace

bool runs_plainly(Arena& arena, const OrtSettings& settings, const fs::path& file,
                  const Excerpt& model) {
  Excerpt last = model;
  if (last.calls.size() > 1) last.calls = {model.calls.back()};
  return attempt(arena, {settings.on_cpu(), {.optimize = false}}, file, last) == Ending::fine;
}

Crash shrink_crash(Arena& arena, const OrtSettings& settings, const Failure& failure) {
  return Shrinker(arena, settings, failure).run();
}

}  // namespace driftline
