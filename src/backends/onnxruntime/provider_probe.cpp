#include "backends/onnxruntime/provider_probe.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backends/onnxruntime/excerpt.h"
#include "backends/onnxruntime/optimizer.h"
#include "graph/operators.h"
#include "graph/write.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr int kMostFusedMatmuls = 3;

struct Ends {
  std::string output;  // the worst
  double error = 0;
  double floor = 0;
  double excess = 0;  // up to 1 is rounding
};

class ProviderProbe {
 public:
  ProviderProbe(const OnnxRun& run, const WideGraph& wide, const TensorMap& exact,
                const PaddingOf& padded, OnnxTools& tools)
      : run_(run),
        wide_(wide),
        exact_(exact),
        padded_(padded),
        tools_(tools),
        device_(*tools.device),
        flow_(wide.model),
        step_(std::max({kProviderStep, tools.arithmetic.matmul_step, wide.step})),
        coarse_(tools.arithmetic.is_coarse() || is_low_precision(run.source)) {}

  Probe run() {
    Probe probe{PrecisionAudit(wide_)};
    std::string unexposed;
    try {
      probe =
          probe_kernels(tools_.prober, wide_, run_.feeds,
                        {device_, run_.opened.unexpanded, tools_.arithmetic, padded_}, exposed_);
    } catch (const SpanFailure& failure) {
      probe = probe_real_run(tools_.prober, wide_, {.emulated = true}, run_.feeds);
      unexposed = failure.reason();
    }
    written_ = tools_.prober.run_once(wide_.model, widen(run_.feeds), Ort::Weights::fed);
    if (!probe.findings.empty() && are_in_the_real_run()) {
      for (KernelFault& finding : probe.findings) blame_kernel(finding);
      return probe;
    }
    if (!probe.findings.empty()) {
      unexposed = "node " + probe.findings[0].fault.site.node + " is wrong only when it is exposed";
      probe.findings.clear();
      exposed_.clear();
    }
    const Ends ends = judge(run_.real.outputs);
    if (ends.excess > 1) {
      probe.same_bits = false;
      blame_fusion(ends, probe);
    } else if (!unexposed.empty()) {
      const std::string what =
          "the provider's kernels were judged by the outputs alone (" + unexposed + ")";
      if (coarse_) probe.rest.doubt(Cause::not_judged, what);
      if (!coarse_) probe.rest.notes.push_back(what);
    }
    device_.close();
    return probe;
  }

 private:
  [[nodiscard]] Profile profile(const std::string& name, const Tensor& expected,
                                const Tensor& result) const {
    if (result.shape != expected.shape) return {.disagreeing = 1};
    const std::vector<std::uint8_t> padded = padded_(name, expected.shape);
    return profile_error(expected, result, {.masked = true, .padded = padded});
  }

  [[nodiscard]] Ends worst(const TensorMap& expected, const TensorMap& results) const {
    Ends found;
    for (const auto& [name, result] : results) {
      if (!expected.contains(name) || (coarse_ && !is_float(result.dtype))) continue;
      const double error = profile(name, expected.at(name), result).error();
      if (!(error <= found.error)) found = {name, error};
    }
    return found;
  }

  [[nodiscard]] bool are_in_the_real_run() const {
    const double real = std::min(worst(written_, run_.real.outputs).error, 1.0);
    return real * kCoarseMargin >= std::min(worst(written_, exposed_).error, 1.0) ||
           judge(run_.real.outputs, false).excess > 1;
  }

  // Against the closest sample of sound rounding: the exposed run, or what the quantizers cost.
  [[nodiscard]] Ends judge(const TensorMap& results, bool by_exposed = true) const {
    const double margin = coarse_ ? kFusedMargin : kFloatMargin;
    Ends found;
    for (const auto& [name, result] : results) {
      if (!written_.contains(name) || (coarse_ && !is_float(result.dtype))) continue;
      const Profile error = profile(name, written_.at(name), result);
      Ends ends{name, error.error(), step_, Floor{step_, {}, 1, margin}.excess(error)};
      for (const TensorMap* sound : {&exposed_, &exact_}) {
        if (!sound->contains(name) || (sound == &exposed_ && !by_exposed)) continue;
        const Profile noise = profile(name, written_.at(name), sound->at(name));
        if (noise.disagreeing > 0) continue;
        ends.floor = std::max(ends.floor, noise.error());
        ends.excess = std::min(ends.excess, Floor{step_, noise, 1, margin}.excess(error));
      }

      if (ends.excess > found.excess) found = ends;
    }
    return found;
  }

  [[nodiscard]] std::string provider() const { return short_provider_name(device_.provider()); }

  void blame_kernel(KernelFault& finding) const {
    Finding& fault = finding.fault;
    if (fault.cause == Cause::overflow) return;
    fault.cause = Cause::provider;
    fault.proven = true;
    if (tools_.arithmetic.is_coarse() && wide_.step < tools_.arithmetic.matmul_step)
      fault.arithmetic = tools_.arithmetic.name;
    fault.summary = fmt::format("{} gives another result with provider {}",
                                flow_.producer(finding.tensor)->op, provider());
    fault.explanation = "the node's kernel differs from the CPU's on equal inputs";
    fault.proof = "the CPU ran the node in fp32, on the provider's own inputs";
    if (tools_.arithmetic.name != "fp16" || !finding.reproduction) return;
    if (std::ranges::any_of(Floats(finding.reproduction->expected),
                            [](float value) { return std::abs(value) > kLargestHalf; })) {
      fault.cause = Cause::overflow;
      fault.explanation = "the provider computes in fp16, which ends at 65504; keep this in fp32";
    }
  }

  // The CPU's outputs for an excerpt, and the provider's worst.
  std::pair<TensorMap, Ends> compare(const Excerpt& excerpt) {
    const std::filesystem::path file = tools_.scratch / "excerpt.onnx";
    try {
      onnx::write_model(excerpt.model, file);
      device_.open(file, {});
      const TensorMap results = device_.run(excerpt.calls[0], excerpt.output_names());
      const TensorMap expected = tools_.prober.run_once(widen(excerpt.model).model,
                                                        widen(excerpt.calls[0]), Ort::Weights::fed);
      return {expected, worst(expected, results)};
    } catch (const Error&) {
      return {};
    }
  }

  void blame_fusion(const Ends& ends, Probe& probe) {
    const double limit = std::sqrt(std::min(ends.error, 1.0) * ends.floor);
    Cutter cutter(tools_.prober, run_.opened.unexpanded);
    const auto is_wrong = [&](const Excerpt& part) { return compare(part).second.error > limit; };
    const auto excerpt = cutter.cut(cutter.shrink({run_.feeds}, is_wrong), {run_.feeds});
    const auto [expected, local] = excerpt ? compare(*excerpt) : std::pair<TensorMap, Ends>();
    int products = 0;
    if (excerpt) {
      for (const onnx::Node& node : excerpt->model.graph.nodes)
        products += onnx::matmul_count(node);
    }
    // Rounding adds up over a long span; a short one must be wrong by a wide margin.
    const bool found = products <= kMostFusedMatmuls && local.error > kFloatMargin * limit / 4 &&
                       local.error > kFloatMargin * step_ && flow_.has(local.output);
    if (!found && (coarse_ || ends.error < kPlainlyWrong)) {
      probe.rest.doubt(Cause::not_judged,
                       fmt::format("the run on {} ({} is {} off, though no node is)", provider(),
                                   ends.output, scientific(ends.error)));
      return;
    }
    KernelFault& finding = probe.findings.emplace_back(
        KernelFault{{.site = {.node = found ? excerpt->main_node().label() : ends.output},
                     .cause = Cause::provider,
                     .proven = found,
                     .summary = "provider " + provider() + " gives another result than the CPU",
                     .explanation = "each node is right alone, so the provider fuses them wrongly",
                     .error = found ? local.error : ends.error,
                     .floor = found ? step_ : ends.floor,
                     .arithmetic = coarse_ ? "the provider's" : "fp32"},
                    found ? local.output : ends.output});
    if (found) {
      finding.fault.site.nodes = excerpt->labels();
      finding.fault.proof =
          "just " + listed(finding.fault.site.nodes, 3) + " differ too, on equal inputs";
      finding.reproduction = {excerpt->model, excerpt->calls[0], expected.at(local.output)};
      finding.reproduction->model.graph.outputs = {{local.output}};
    }
    blame_passes(finding.fault, found ? &*excerpt : nullptr);
  }

  // If the fault needs the optimiser, and the CPU is right after the same passes, it is in the
  // provider's kernel for the node that they make.
  void blame_passes(Finding& fault, const Excerpt* excerpt) {
    device_.open(run_.file, {.optimize = false});
    if (judge(run_.run_in(device_)).excess > 1) return;
    Finding rewritten = fault;
    rewritten.cause = Cause::optimizer;
    rewritten.proof.clear();
    blame_engine(device_, run_.file, run_.feeds, run_.real.outputs, run_.real.passes, {&rewritten});
    tools_.prober.open(run_.file, {});
    if (rewritten.passes.empty() || judge(run_.run_in(tools_.prober)).excess > 1) {
      fault = std::move(rewritten);
      return;
    }
    std::vector<std::string> kernels;
    if (excerpt != nullptr) {
      compare(*excerpt);
      for (const Assignment& placed : device_.assignments().value_or(std::vector<Assignment>())) {
        if (placed.provider == device_.provider()) add_new(kernels, {placed.op});
      }
    }
    fault.passes = rewritten.passes;
    fault.proof = rewritten.proof;
    fault.proven = true;
    fault.explanation = fmt::format(
        "each node is right alone, and so is the CPU's optimised run; after {}, the provider's "
        "kernel is wrong{}",
        listed(fault.passes), kernels.empty() ? "" : " (it runs " + listed(kernels) + ")");
  }

  const OnnxRun& run_;
  const WideGraph& wide_;
  const TensorMap& exact_;
  const PaddingOf& padded_;
  OnnxTools& tools_;
  Ort& device_;
  onnx::Flow flow_;
  double step_;
  bool coarse_;
  TensorMap written_;  // the outputs on the CPU, in fp32
  TensorMap exposed_;  // on the provider, with every value exposed
};

}  // namespace

Probe probe_provider(const OnnxRun& run, const WideGraph& wide, const TensorMap& exact,
                     const PaddingOf& padded, OnnxTools& tools) {
  return ProviderProbe(run, wide, exact, padded, tools).run();
}

}  // namespace driftline
