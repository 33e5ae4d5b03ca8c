#include "backends/onnxruntime/probe.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include <set>
#include "driftline/drift.h"
#include "graph/inline.h"
#include "graph/operators.h"
#include "graph/read.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

// Where the CPU has no fp16 kernel, ONNX Runtime computes the value in fp32 under this name.
constexpr std::string_view kWidenedPrefix = "InsertedPrecisionFreeCast_";
constexpr int kMostRounds = 4;

// What lies between a value and the last values that were the same in both graphs.
struct History {
  int nodes = 0;
  int quantizers = 0;
  bool product = false;
  std::set<std::string> suspects;  // those of the last values that disagreed
};

class Round {
 public:
  Round(Ort& engine, const WideGraph& wide, const onnx::Flow* real, const TensorMap& feeds,
        std::set<std::string>& unshared, const ProviderSide* provider = nullptr)
      : flow_(wide.model),
        written_(engine.span_runner(), flow_, widen(feeds)),
        unshared_(unshared),
        result_{PrecisionAudit(wide)},
        narrow_(wide.step > 0),
        coarse_step_(wide.step),
        provider_(provider) {
    if (real == nullptr) return;
    real_.emplace(
        (provider != nullptr ? provider->engine : engine).span_runner(Ort::Weights::stored), *real,
        feeds);
    if (std::ranges::any_of(real->model().graph.nodes, onnx::quantizes_activations))
      coarse_step_ = std::max(coarse_step_, kQuantizedStep);
    for (const int index : flow_.live()) {
      for (const std::string& name : flow_.node(index).outputs) add_counterpart(name, *real);
    }
  }

  // Returns false if a name turned out to mean something else in the optimised graph.
  bool run() {
    const auto stages = flow_.stages();
    for (auto stage = stages.begin(); stage != stages.end();) {
      std::vector<std::string> names;
      for (int count = written_.levels_per_span(); count > 0 && stage != stages.end();
           --count, ++stage)
        names.insert(names.end(), stage->begin(), stage->end());
      run_span(written_.missing(names));
      written_.release([&](const std::string& name) {
        return flow_.value(name).last_use < stage - stages.begin();
      });
    }
    // If the next values agree when computed from the real one, that one is truly wrong. If none
    // does, the optimiser may only have reused its name.
    bool settled = !renamed_;
    for (auto& [name, finding] : suspects_) {
      if (provider_ != nullptr || confirmed_.contains(name) || flow_.value(name).is_output ||
          finding.fault.cause == Cause::overflow) {
        result_.findings.push_back(std::move(finding));
      } else {
        unshared_.insert(name);
        settled = false;
      }
    }
    return settled;
  }

  [[nodiscard]] Probe& result() { return result_; }
  [[nodiscard]] const Stepper& real() const { return real_.value(); }

 private:
  // The optimiser rewrites masks and shapes freely, but a provider runs them as they are written.
  [[nodiscard]] bool is_compared(const std::string& name) const {
    const Basis basis = flow_.value(name).basis;
    return basis == Basis::activation || (provider_ != nullptr && basis == Basis::side);
  }

  void add_counterpart(const std::string& name, const onnx::Flow& real) {
    if (name.empty() || unshared_.contains(name)) return;
    const bool angle = result_.precision.has_narrow_angles(flow_, *flow_.producer(name));
    if (!is_compared(name) && !flow_.value(name).is_output && !angle) return;
    for (const std::string& other : {name, std::string(kWidenedPrefix) + name}) {
      if (real.producer(other) == nullptr ||
          (real.value(other).consumers.empty() && !real.value(other).is_output))
        continue;
      counterparts_[name] = other;
      awaited_.insert(other);
      return;
    }
  }

  // A few products at a time, since a whole convolutional network may have no counterpart inside.
  void compute_real(const std::vector<std::string>& names) {
    const onnx::Flow& flow = real_->flow();
    std::vector<std::string> part;
    int products = 0;
    for (const int index : real_->missing(names)) {
      const onnx::Node& node = flow.node(index);
      if (flow.value(node.outputs[0]).basis == Basis::activation &&
          !flow.value(node.outputs[0]).consumers.empty())
        part.push_back(node.outputs[0]);
      products += onnx::matmul_count(node);
      if (products < 12) continue;
      compute_part(std::exchange(part, {}));
      release_real();
      products = 0;
    }
    compute_part(names);
  }

  // A provider that compiles may refuse a span whose nodes it takes one by one.
  void compute_part(const std::vector<std::string>& names) {
    try {
      real_->compute(names);
    } catch (const SpanFailure& failure) {
      if (provider_ == nullptr || failure.lost) throw;
      for (const int index : failure.nodes) {
        const std::string& name = real_->flow().node(index).outputs[0];
        if (!name.empty() && real_->flow().value(name).basis != Basis::fixed)
          real_->compute({&name, 1});
      }
      real_->compute(names);
    }
  }

  void release_real() {
    real_->release([&](const std::string& name) { return !awaited_.contains(name); });
  }

  TensorMap real_values(const std::vector<int>& nodes) {
    std::vector<std::string> ours;
    std::vector<std::string> theirs;
    for (const int index : nodes) {
      for (const std::string& name : flow_.node(index).outputs) {
        if (!counterparts_.contains(name) || written_.find(name) != nullptr) continue;
        ours.push_back(name);
        theirs.push_back(counterparts_[name]);
      }
    }
    if (theirs.empty()) return {};
    compute_real(theirs);
    TensorMap values;
    for (std::size_t i = 0; i < ours.size(); ++i) {
      awaited_.erase(theirs[i]);
      const Tensor* tensor = real_->find(theirs[i]);
      if (tensor == nullptr) continue;
      const onnx::Node& maker = *flow_.producer(ours[i]);
      const bool integer_product = tensor->dtype == DType::i32 && !maker.origin.empty() &&
                                   onnx::is_one_of(maker, {"MatMul", "Conv"});
      values[ours[i]] = integer_product ? converted(*tensor, DType::f32) : *tensor;
    }
    release_real();
    return widen(values);
  }

  void run_span(const std::vector<int>& nodes) {
    TensorMap imposed = real_values(nodes);
    TensorMap own;
    try {
      own = written_.advance(nodes, imposed);
    } catch (const SpanFailure& failure) {
      if (failure.lost || imposed.empty()) throw;
      own = written_.advance(nodes);  // a counterpart of another type or shape
    }
    result_.precision.observe(written_, nodes, own);
    noisy_.reset();
    for (const int index : nodes) {
      const History before = history_of(index);
      for (const std::string& name : flow_.node(index).outputs) {
        histories_[name] = before;
        if (!imposed.contains(name) || !own.contains(name)) continue;
        histories_[name] = {};
        if (own[name].shape != imposed[name].shape || own[name].dtype != imposed[name].dtype) {
          if (!flow_.value(name).is_output) renamed_ = unshared_.insert(name).second || renamed_;
          if (flow_.value(name).is_output) suspect(name, own[name], 1, 0);
        } else if (const Agreement found = judge(name, own[name], imposed, before, nodes);
                   found.agrees()) {
          confirmed_.insert(before.suspects.begin(), before.suspects.end());
          // A fused kernel may round where the graph shows no rounding, as of a matmul's
          // activations.
          if (before.product && before.quantizers == 0 && !narrow_ && found.error > kLessExact)
            result_.precision.costs.push_back({name, "the engine's own kernels", found.error});
        } else {
          suspect(name, own[name], found.error, found.floor);
        }
      }
    }
  }

  History history_of(int index) {
    History history;
    for (const std::string& name : flow_.reads(index)) {
      if (!is_compared(name)) continue;
      const History& input = histories_[name];
      history.nodes = std::max(history.nodes, input.nodes);
      history.quantizers = std::max(history.quantizers, input.quantizers);
      history.product |= input.product;
      history.suspects.insert(input.suspects.begin(), input.suspects.end());
    }
    history.nodes += onnx::is_data_movement(flow_.node(index)) ? 0 : 1;
    history.quantizers += onnx::quantizes_activations(flow_.node(index)) ? 1 : 0;
    history.product |= onnx::matmul_count(flow_.node(index)) > 0;
    return history;
  }

  Agreement judge(const std::string& name, const Tensor& own, const TensorMap& imposed,
                  const History& history, const std::vector<int>& nodes) {
    const Tensor& real = imposed.at(name);
    if (identical(own, real) || result_.precision.has_narrow_angles(flow_, *flow_.producer(name)))
      return {};
    if (!is_float(own.dtype)) {
      const Drift drift = measure_drift(own, real);
      // Codes may round the other way at a tie, and an index may too once rounding precedes it.
      const bool codes = history.quantizers > 0 && own.dtype != DType::i64;
      const double rms =
          static_cast<double>(drift.error_norm) / std::sqrt(static_cast<double>(drift.count));
      if (codes)
        return {drift.relative_l2(), 0,
                rms / (history.quantizers + (coarse_step_ > 0 ? history.nodes : 0))};
      return {drift.relative_l2(), 0, history.nodes > 1 || may_tie(name) ? 0.0 : 2.0};
    }
    const double length = std::sqrt(std::max(history.nodes, 1));
    const double step = length * std::max({kFloatStep * (history.product ? kMatmulGain : 1),
                                           coarse_step_ * kCoarseMargin / kFloatMargin,
                                           provider_step(name, history)});
    const auto padded =
        provider_ != nullptr ? provider_->padded(name, own.shape) : std::vector<std::uint8_t>();
    const Ignored ignored{.masked = feeds_softmax(flow_, name), .padded = padded};
    const Profile error = profile_error(own, real, ignored);
    const Agreement result = hold_against(error, {step});
    if (result.agrees() || error.disagreeing > 0) return result;
    // The span may be ill-conditioned: see how far noise on its inputs moves it.
    const double noise = std::max({kSmallestNoise, coarse_step_,
                                   provider_ != nullptr ? provider_->arithmetic.matmul_step : 0});
    if (!noisy_)
      noisy_ =
          written_.try_out(nodes, disturbed(written_.held(), noise), disturbed(imposed, noise));
    if (noisy_->at(name).shape != own.shape) return result;
    return hold_against(error, {step, profile_error(own, noisy_->at(name), ignored), noise / step});
  }

  // What the provider's own arithmetic adds, as a step to go with kFloatMargin.
  [[nodiscard]] double provider_step(const std::string& name, const History& history) const {
    if (provider_ == nullptr) return 0;
    const Arithmetic& arithmetic = provider_->arithmetic;
    double step = history.product ? arithmetic.matmul_step : arithmetic.step;
    if (history.product && arithmetic.narrow_sums) {
      const double terms = static_cast<double>(sum_length(*flow_.producer(name)));
      step = std::max(step, rounding_step(DType::f16)) * std::max(std::sqrt(terms) / 4, 1.0);
    }
    return std::max(kProviderStep, step * kCoarseMargin / kFloatMargin);
  }

  // The terms in each of a product's sums.
  [[nodiscard]] std::int64_t sum_length(const onnx::Node& node) const {
    const onnx::Constant* kernel = node.op == "Conv" ? flow_.constant(node.input(1)) : nullptr;
    if (kernel != nullptr) return element_count(kernel->shape) / kernel->shape.at(0);
    const Tensor* input = written_.find(node.input(0));
    return input != nullptr && !input->shape.empty() ? input->shape.back() : 1;
  }

  // Whether a provider may rightly choose other integers: it orders equal values in its own way,
  // and values that it rounds may become equal.
  [[nodiscard]] bool may_tie(const std::string& name) const {
    if (provider_ == nullptr) return false;
    const onnx::Node& node = *flow_.producer(name);
    const Tensor* input = written_.find(node.input(0));
    const bool rounded = coarse_step_ > 0 || provider_->arithmetic.step > kFloatStep;
    return node.op == "TopK" || (rounded && input != nullptr && is_float(input->dtype));
  }

  // How many values share a step, where a kernel rounds them itself: an outlier then coarsens its
  // neighbours. 0 if no kernel does.
  [[nodiscard]] std::size_t rounded_block(const std::string& name) const {
    for (const int index : flow_.value(name).consumers) {
      const onnx::Node& node = flow_.node(index);
      if (node.op == "MatMulNBits" && coarse_step_ >= kQuantizedStep)
        return node.integer("block_size", 0);
    }
    return 0;
  }

  [[nodiscard]] TensorMap disturbed(TensorMap values, double noise) const {
    for (auto& [name, tensor] : values) {
      if (tensor.dtype != DType::f32 || !is_compared(name)) continue;
      std::minstd_rand random(static_cast<std::uint32_t>(flow_.value(name).producer + 2));
      std::vector<float> moved = Floats(tensor).copy();
      const std::size_t block = rounded_block(name);
      for (std::size_t start = 0; start < moved.size(); start += std::max<std::size_t>(block, 1)) {
        const auto part = std::span(moved).subspan(
            start, std::clamp<std::size_t>(block, 1, moved.size() - start));
        const float peak =
            std::abs(std::ranges::max(part, {}, [](float value) { return std::abs(value); }));
        for (float& value : part)
          value += static_cast<float>(peak * noise *
                                      ((static_cast<double>(random() % 2001) / 1000) - 1));
      }
      tensor = make_tensor(tensor.shape, std::move(moved));
    }
    return values;
  }

  void suspect(const std::string& name, const Tensor& own, double error, double floor) {
    const auto is_start = [&](const std::string& input) {
      return flow_.value(input).basis != Basis::activation || counterparts_.contains(input);
    };
    KernelFault finding{{.site = {.node = flow_.producer(name)->label()},
                         .cause = Cause::optimizer,
                         .error = error,
                         .floor = floor,
                         .arithmetic = coarse_step_ > 0 ? "the graph's" : "fp32"},
                        name};
    std::string largest;
    for (const int index : flow_.ancestors({&name, 1}, is_start)) {
      const onnx::Node& node = flow_.node(index);
      add_new(finding.fault.site.nodes, {node.label()});
      if (onnx::matmul_count(node) > 0 || !onnx::is_data_movement(node))
        finding.fault.site.node = node.label();
      for (const std::string& value : {node.input(0), node.input(1), node.outputs[0]}) {
        if (largest.empty() && result_.precision.excess(value) > 0) largest = value;
      }
    }
    if (!largest.empty()) {
      finding.tensor = largest;
      finding.fault.site.node = flow_.producer(largest)->label();
      finding.fault.cause = Cause::overflow;
      finding.fault.proven = true;
      finding.fault.arithmetic = "fp16";
      finding.fault.summary = "values overflow fp16";
      finding.fault.explanation =
          fmt::format("they reach {:.3g}, and fp16 ends at 65504; keep this part in fp32",
                      result_.precision.excess(largest));
      finding.fault.proof = "the same nodes on the same inputs stay finite in fp32";
    }
    if (suspects_.empty()) finding.reproduction = cut_out(written_, name, is_start, own);
    histories_[name].suspects = {name};
    suspects_.emplace_back(name, std::move(finding));
  }

  onnx::Flow flow_;
  Stepper written_;
  std::optional<Stepper> real_;
  std::set<std::string>& unshared_;
  Probe result_;
  bool narrow_;  // the graph has values in 16 bits
  double coarse_step_;
  const ProviderSide* provider_;
  std::unordered_map<std::string, std::string> counterparts_;
  std::set<std::string> awaited_;  // real values not yet compared
  std::unordered_map<std::string, History> histories_;
  std::optional<TensorMap> noisy_;
  std::vector<std::pair<std::string, KernelFault>> suspects_;
  std::set<std::string> confirmed_;
  bool renamed_ = false;
};

void confirm_same_run(const Stepper& probed, const RealRun& real, Probe& probe) {
  double worst = 0;
  for (const auto& [name, untouched] : real.outputs) {
    const Tensor* exposed = probed.find(name);
    if (exposed == nullptr || identical(*exposed, untouched)) continue;
    const double error =
        exposed->shape == untouched.shape ? profile_error(untouched, *exposed).error() : 1;
    worst = std::max(worst, error);
    if (error >
        kFloatMargin * kFloatMargin * std::max(kFloatStep, rounding_step(untouched.dtype) / 64)) {
      probe.rest.doubt(Cause::not_judged,
                       fmt::format("the untouched run ({} is {} off once tensors are exposed)",
                                   name, scientific(error)));
    }
  }
  probe.same_bits = worst == 0;
  if (worst > 0 && probe.rest.doubts.empty())
    probe.rest.notes.push_back("exposing tensors moved the outputs by " + scientific(worst));
}

}  // namespace

bool ends_agree(const TensorMap& written, const TensorMap& real) {
  return std::ranges::all_of(real, [&](const auto& output) {
    const auto own = written.find(output.first);
    if (own == written.end() || own->second.shape != output.second.shape) return false;
    if (!is_float(output.second.dtype)) return identical(own->second, output.second);
    return Floor{kFloatStep * kMatmulGain}.excess(profile_error(own->second, output.second)) <= 1;
  });
}

Probe probe_kernels(Ort& cpu, const WideGraph& wide, const TensorMap& feeds,
                    const ProviderSide& provider, TensorMap& outputs) {
  std::set<std::string> unshared;
  const onnx::Flow flow(provider.graph);
  Round round(cpu, wide, &flow, feeds, unshared, &provider);
  round.run();
  for (const std::string& name : unshared)
    round.result().rest.doubt(Cause::not_judged,
                              name + " (it has another shape or type on the provider)");
  for (const onnx::Port& output : provider.graph.graph.outputs) {
    if (const Tensor* tensor = round.real().find(output.name)) outputs[output.name] = *tensor;
  }
  return std::move(round.result());
}

Probe probe_real_run(Ort& engine, const WideGraph& wide, const RealRun& real,
                     const TensorMap& feeds) {
  std::set<std::string> unshared;
  if (real.emulated) {
    Round round(engine, wide, nullptr, feeds, unshared);
    round.run();
    return std::move(round.result());
  }
  onnx::Model optimized =
      real.joined
          ? *real.joined
          : onnx::read_model(real.optimized, wide.model.files[0]->path().parent_path() / ".");
  onnx::inline_functions(optimized);
  const onnx::Flow flow(optimized);
  for (int count = 1;; ++count) {
    Round round(engine, wide, &flow, feeds, unshared);
    const bool settled = round.run();
    if (!settled && count < kMostRounds) continue;
    if (!settled)
      round.result().rest.doubt(
          Cause::not_judged, "the optimised graph (it could not be aligned with the source graph)");
    confirm_same_run(round.real(), real, round.result());
    return std::move(round.result());
  }
}

}  // namespace driftline
