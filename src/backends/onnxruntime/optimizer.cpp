#include "backends/onnxruntime/optimizer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include <array>
#include "graph/write.h"
#include "judge/profile.h"
#include "support/cleanup.h"
#include "support/lists.h"
#include "support/progress.h"
#include "support/text.h"

namespace driftline {
namespace {

using Passes = std::vector<std::string>;

// The log names only the container of these rules, but each can be turned off by its own name.
constexpr auto kRules = std::to_array({"EliminateIdentity",
                                       "EliminateSlice",
                                       "UnsqueezeElimination",
                                       "EliminateDropout",
                                       "ExpandElimination",
                                       "CastElimination",
                                       "CastChainElimination",
                                       "PreShapeNodeElimination",
                                       "NoopElimination",
                                       "DivMulFusion",
                                       "FuseReluClip",
                                       "GemmSumFusion",
                                       "GemmTransposeFusion",
                                       "NotWhereFusion",
                                       "ConvAddFusion",
                                       "ConvMulFusion",
                                       "ConvBNFusion",
                                       "Pad_Fusion",
                                       "MatMul_BatchNormalization_Fusion",
                                       "LabelEncoderFusion",
                                       "ClipQuantRewrite",
                                       "ReluQuantRewrite"});

constexpr int kMostTakeovers = 6;

using Cure = std::function<bool(const Passes& disabled)>;

Passes joined(Passes a, const Passes& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

bool is_container(const std::string& pass) { return pass.find("RuleBased") != std::string::npos; }

// The part of `suspects` that must be off, given that `off` is.
Passes shrink(const Passes& suspects, const Passes& off, const Cure& cures) {
  if (suspects.size() == 1) return suspects;
  const auto middle = suspects.begin() + (std::ssize(suspects) / 2);
  const Passes first(suspects.begin(), middle);
  const Passes second(middle, suspects.end());
  if (cures(joined(first, off))) return shrink(first, off, cures);
  if (cures(joined(second, off))) return shrink(second, off, cures);
  const Passes needed = shrink(first, joined(second, off), cures);
  return joined(needed, shrink(second, joined(needed, off), cures));
}

onnx::Model plainest_model() {
  onnx::Model model{.opsets = {{"", 13}}};
  model.graph.nodes = {{.op = "Neg", .inputs = {"x"}, .outputs = {"y"}}};
  model.graph.inputs = {onnx::Port::of("x", make_tensor({1}, {0}))};
  model.graph.outputs = {{"y"}};
  return model;
}

class Bisection {
 public:
  Bisection(Ort& engine, const std::filesystem::path& file, const TensorMap& feeds,
            const TensorMap& outputs)
      : engine_(engine), file_(file), feeds_(feeds) {
    for (const auto& [name, tensor] : outputs) names_.push_back(name);
    engine_.open(file_, {.optimize = false});
    plain_ = engine_.run(feeds_, names_);
    difference_ = distance(outputs);
  }

  [[nodiscard]] double difference() const { return difference_; }
  [[nodiscard]] double remaining() const { return remaining_; }

  // With one pass off, another may take over its nodes, so the list grows until it cures.
  Passes culprits(Passes fired) {
    Passes suspects;
    for (int round = 0; round < kMostTakeovers; ++round) {
      const std::size_t known = suspects.size();
      const auto add = [&](const std::string& pass) { add_new(suspects, {pass}); };
      for (const std::string& pass : fired) {
        const bool container = is_container(pass);
        if (container) std::ranges::for_each(kRules, add);
        if (!container || round > 0) add(pass);
      }
      if (suspects.size() == known) break;
      if (cures(suspects, &fired))
        return shrink(suspects, {}, [&](const Passes& disabled) { return cures(disabled); });
    }
    return {};
  }

 private:
  [[nodiscard]] double distance(const TensorMap& outputs) const {
    double worst = 0;
    for (const auto& [name, plain] : plain_) {
      worst = std::max(worst, outputs.at(name).shape == plain.shape
                                  ? profile_error(plain, outputs.at(name)).error()
                                  : 1);
    }
    return std::min(worst, 1e6);
  }

  bool cures(const Passes& disabled, Passes* fired = nullptr) {
    show_progress("bisecting the optimiser");
    const Passes ran = engine_.open(file_, {.disabled = disabled});
    if (fired != nullptr) *fired = ran;
    const double left = distance(engine_.run(feeds_, names_));
    if (left < kCured * difference_) remaining_ = left;
    return left < kCured * difference_;
  }

  Ort& engine_;
  const std::filesystem::path& file_;
  const TensorMap& feeds_;
  std::vector<std::string> names_;
  TensorMap plain_;
  double difference_ = 0;
  double remaining_ = 0;
};

}  // namespace

Passes passes_that_cure(Ort& engine, const Cure& cures) {
  const TemporaryPath scratch = TemporaryPath::scratch_folder();
  onnx::write_model(plainest_model(), scratch.path() / "plain.onnx");
  const Passes all = engine.open(scratch.path() / "plain.onnx", {.list_all_passes = true});
  engine.close();
  Passes suspects(kRules.begin(), kRules.end());
  for (const bool containers : {false, true}) {
    std::ranges::copy_if(all, std::back_inserter(suspects),
                         [&](const std::string& pass) { return is_container(pass) == containers; });
    if (cures(suspects)) return shrink(suspects, {}, cures);
  }
  return {};
}

void blame_engine(Ort& engine, const std::filesystem::path& file, const TensorMap& feeds,
                  const TensorMap& outputs, const Passes& passes,
                  const std::vector<Finding*>& faults) {
  Bisection bisection(engine, file, feeds, outputs);
  const bool optimiser =
      bisection.difference() > 1e-5 || (bisection.difference() > 0 && faults[0]->floor < 1e-5);
  const Passes culprits = optimiser ? bisection.culprits(passes) : Passes();
  engine.close();
  for (Finding* fault : faults) {
    if (!optimiser) {
      fault->cause = Cause::kernel;
      fault->summary = "the engine's low-precision kernel gives a wrong result";
      fault->explanation =
          "the same nodes, on the same inputs and weights, give another result in fp32, and the "
          "optimiser plays no part";
      continue;
    }
    fault->proven = !culprits.empty();
    fault->summary =
        fmt::format("ONNX Runtime {}'s optimiser changes the result", engine.version());
    fault->explanation =
        "the graph as written is right, and no pass that can be turned off by name cures it";
    if (culprits.empty()) continue;
    fault->passes = culprits;
    fault->explanation =
        fmt::format("{} rewrites {} wrongly", listed(culprits), listed(fault->site.nodes, 3));
    fault->proof = fmt::format(
        "with optimization.disable_specified_optimizers={}, the outputs match the unoptimised run "
        "to {}",
        fmt::join(culprits, ";"), scientific(bisection.remaining()));
  }
}

}  // namespace driftline
