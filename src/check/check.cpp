// The driver of `check`. For each part of the candidate, the engine works on one thread while
// PyTorch loads and records on the other. Then the passes are judged, and the verdict is reached.
#include "driftline/check.h"

#include <fmt/format.h>

#include <algorithm>

#include "check/background.h"
#include "check/onnx_subject.h"
#include "check/preflight.h"
#include "check/setup.h"
#include "check/sweep.h"
#include "check/verdict.h"
#include "support/progress.h"

namespace driftline {
namespace {

constexpr int kUsualSteps = 4;

class Check {
 public:
  explicit Check(const CheckRequest& request)
      : request_(request),
        parts_(parts_of(request.candidate)),
        sources_(read_inputs(request.inputs)),
        reference_(arena_) {}

  Report run() {
    Judged all;
    for (const Part& part : parts_) {
      Judged judged = check_part(part);
      for (Fault& fault : judged.report.faults) {
        if (!part.stream.empty()) fault.stream = part.stream;
      }
      all.report.coverage.compared += judged.report.coverage.compared;
      all.blamed += judged.blamed;
      merge_into(all.report, judged.report);
      all.report.headline = judged.report.headline;
      if (!all.report.headline.empty()) break;
    }
    Report& report = all.report;
    if (report.preflight) identify_reference(reference_, request_.reference.layers == 0, report);
    merge_into(report, {.notes = reference_.notes()});
    if (request_.reference.layers > 0 && !reference_.stack().empty())
      report.coverage.unexercised.push_back(fmt::format(
          "the layers of {} after the first {}", reference_.stack(), request_.reference.layers));
    decide(all, request_.gate);
    return report;
  }

 private:
  Judged check_part(const Part& part) {
    const int most =
        std::max(request_.decode.value_or(kUsualSteps), request_.sweep ? kSweepSteps : 0);
    const std::unique_ptr<Subject> subject =
        make_onnx_subject(request_, part, most, arena_, reference_);
    Judged judged;
    const auto report_crash = [&](const std::string& what) {
      judged.report.faults = {subject->explain_crash(what)};
      judged.report.faults[0].step = reference_.steps_taken();
      judged.report.headline = "the engine " + what +
                               (reference_.steps_taken() == 0 ? "; nothing could be compared" : "");
    };
    try {
      if (start(*subject, part, judged.report)) judged = judge(*subject);
    } catch (const WorkerLost& lost) {
      report_crash(lost.what());
    } catch (const SpanFailure& failure) {
      if (!failure.lost) throw;
      report_crash(failure.what());
    }
    subject->describe(judged.report);
    return judged;
  }

  // Runs the prefill on both sides. Returns false if the two are not the same model.
  bool start(Subject& subject, const Part& part, Report& report) {
    show_progress("loading the reference and the candidate");
    const bool cut = request_.reference.layers > 0 && part.stream != "encoder";
    Background engine([&] { subject.interrupt(); });
    if (!cut) engine.start([&] { subject.load(); });
    if (&part == parts_.data()) reference_.load(request_.reference, request_.engine.threads);
    try {
      reference_.forget_part();
      inputs_ = reference_.prepare(sources_, &subject.inputs(false), subject.convention());
      const bool cached = subject.has_cache(inputs_);
      steps_ = part.stream == "encoder"
                   ? 0
                   : request_.decode.value_or(cached ? std::max(kUsualSteps, inputs_.waiting) : 0);
      with_cache_ = cached || subject.outputs(false).size() > 2;
      if (cut) {
        reference_.record(with_cache_);
        subject.keep_layers(reference_.graph(), reference_.stack());
        engine.start([&] { subject.load(); });
      }
      engine.finish();
      show_progress("running both");
      engine.start([&] { subject.run(inputs_, false, steps_ > 0 || request_.sweep); });
      if (!cut) reference_.record(with_cache_);
      engine.finish();
    } catch (const WorkerLost&) {
      throw;
    } catch (const Error&) {
      if (!subject.report_if_another_model(report)) throw;
      return false;
    }
    if (steps_ > 0 && inputs_.added == 0)
      throw Error("--decode needs a model that takes tokens").help("leave it out");
    return true;
  }

  Judged judge(Subject& subject) {
    Passes passes(reference_, subject, with_cache_);
    passes.judge_first(inputs_, steps_ > 0 || request_.sweep);
    Report& report = passes.found().report;
    if (!report.headline.empty()) return passes.found();
    const std::string stopped = steps_ > 0 ? passes.decode(steps_, 1, true) : "";
    const std::string rest = fmt::format("decode steps from {} on", report.coverage.steps + 1);
    // Steps that were asked for are part of the verdict; a cache that cannot even start is too.
    if (!stopped.empty()) {
      (request_.decode || report.coverage.steps == 0 ? report.coverage.unmatched
                                                     : report.coverage.unexercised)
          .push_back(rest + " (" + stopped + ")");
    } else if (report.coverage.steps < steps_) {
      report.coverage.unexercised.push_back(rest + ", which follow a fault");
    } else if (steps_ == 0 && subject.has_cache(inputs_)) {
      report.coverage.unexercised.emplace_back("decoding with a cache");
    }
    if (request_.sweep) sweep(passes, reference_, subject, sources_, inputs_);
    for (const std::string& limit :
         unreached_limits(reference_.config(), inputs_, passes.longest())) {
      if (limit != "padding" || !request_.sweep) report.coverage.unexercised.push_back(limit);
    }
    return passes.found();
  }

  const CheckRequest& request_;
  std::vector<Part> parts_;
  InputSources sources_;
  Arena arena_;
  Reference reference_;
  PreparedInputs inputs_;  // of the present part's prefill
  int steps_ = 0;
  bool with_cache_ = false;
};

}  // namespace

Report check(const CheckRequest& request) {
  if (!request.reproducer.empty()) require_reproducer_folder(request.reproducer);
  return Check(request).run();
}

}  // namespace driftline
