#include "repair/span.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <utility>

#include "diagnose/inquiry.h"
#include "graph/lower.h"
#include "graph/operators.h"
#include "support/lists.h"

namespace driftline {
namespace {

constexpr std::int64_t kBytesPerRun = 2'000'000;  // that cost as much as opening a session
constexpr std::int64_t kLongestSizes = 8;
constexpr int kFittedEntries = 4096;
// ONNX Runtime's transforms work out their twiddle factors in fp32, and so are less exact.
constexpr double kFourierNoise = 0x1p-20;

}  // namespace

TrialSpan::TrialSpan(const Stepper& stepper, const SpanRunner& runner, const onnx::Flow& written,
                     Judge& judge, Divergence divergence, const TensorMap& earlier)
    : found(std::move(divergence)),
      whole(stepper.flow()),
      written(written),
      stepper_(stepper),
      runner_(runner),
      judge_(judge),
      values_(earlier) {
  values_.insert(stepper.held().begin(), stepper.held().end());
  const auto is_inside = [&](const std::string& name) {
    return contains(found.nodes, whole.value(name).producer);
  };
  const auto is_start = [&](const std::string& name) {
    const onnx::Node* maker = whole.producer(name);
    if (!values_.contains(name) || is_inside(name)) return false;
    return maker == nullptr || basis(name) == Basis::activation ||
           std::ranges::any_of(maker->reads(), [&](const std::string& read) {
             return basis(read) == Basis::activation && !is_inside(read);
           });
  };
  // The first cut may reach back past tensors that were released. It makes them again, and the
  // second leaves out those earlier nodes, which are right.
  std::vector<int> nodes;
  for (int round = 0; round < 2; ++round) {
    const std::vector<int> needed = whole.ancestors({&found.end.name, 1}, is_start);
    if (round > 0 && needed == nodes) break;
    nodes = needed;
    model_ = onnx::cut(whole, nodes, {&found.end.name, 1}, values_);
    std::erase_if(values_, [&](const auto& item) {
      return !contains(model_.graph.inputs, item.first, &onnx::Port::name);
    });
    run_all();
  }
}

Basis TrialSpan::basis(const std::string& name) const {
  return whole.has(name) ? whole.value(name).basis : Basis::activation;
}

void TrialSpan::run_all() {
  onnx::Model all = model_;
  all.graph.outputs.clear();
  for (const onnx::Node& node : all.graph.nodes) {
    for (const std::string& name : node.outputs) {
      values_.erase(name);
      if (!name.empty() && basis(name) != Basis::fixed) all.graph.outputs.push_back({name});
    }
  }
  if (all.graph.outputs.empty()) throw Error("the span has no node");
  values_.merge(runner_(std::move(all), values_));
}

bool TrialSpan::is_plain(const std::string& name) const {
  if (name.empty() || !written.has(name)) return false;
  const onnx::Node* maker = written.producer(name);
  if (maker == nullptr) return true;
  if (maker->op == "Cast") return is_plain(maker->input(0));
  return !maker->op.starts_with("QLinear") && !maker->op.ends_with("Integer") &&
         !onnx::is_one_of(*maker, {"QuantizeLinear", "DynamicQuantizeLinear", "QGemm"});
}

bool TrialSpan::is_made(const std::string& name) const {
  return std::ranges::any_of(model_.graph.nodes,
                             [&](const onnx::Node& node) { return contains(node.outputs, name); });
}

std::vector<onnx::Node> TrialSpan::nodes(Work work) const {
  std::set<std::string> sizes;
  std::vector<onnx::Node> chosen;
  for (const onnx::Node& node : model_.graph.nodes) {
    const std::string& key = onnx::key_of(node);
    const auto is_size = [&](const std::string& name) {
      const onnx::Node* maker = whole.producer(name);
      return sizes.contains(name) || basis(name) == Basis::fixed ||
             (maker != nullptr && onnx::reads_only_shape(*maker));
    };
    const Tensor* made = tensor(key);
    const bool small =
        made == nullptr || (made->dtype == DType::i64 && made->size() <= kLongestSizes);
    const bool on_sizes = small && (is_size(key) || std::ranges::all_of(node.reads(), is_size));
    if (on_sizes) sizes.insert(key);
    const Work kind =
        basis(key) == Basis::activation ? Work::signal : (on_sizes ? Work::shapes : Work::tables);
    const onnx::Node* own = written.producer(key);
    if (kind == work && own != nullptr && own->op == node.op && own->origin.empty() &&
        node.origin.empty())
      chosen.push_back(node);
  }
  std::ranges::reverse(chosen);
  return chosen;
}

std::vector<std::string> TrialSpan::activations() const {
  std::vector<std::string> names{found.end.name};
  append(names, sources_of(found.end.name));
  std::erase_if(names, [&](const std::string& name) {
    return basis(name) != Basis::activation || !is_plain(name) || tensor(name) == nullptr;
  });
  return names;
}

std::vector<std::string> TrialSpan::starts() const {
  std::vector<std::string> names = activations();
  std::erase_if(names, [&](const std::string& name) { return is_made(name); });
  return names;
}

std::vector<std::string> TrialSpan::sources_of(const std::string& name) const {
  std::vector<std::string> sources;
  for (const onnx::Node& node : std::views::reverse(model_.graph.nodes)) {
    const auto is_wanted = [&](const std::string& made) {
      return made == name || contains(sources, made);
    };
    if (std::ranges::any_of(node.outputs, is_wanted)) add_new(sources, node.reads());
  }
  return sources;
}

const Tensor* TrialSpan::tensor(const std::string& name) const {
  const auto held = values_.find(name);
  return held != values_.end() ? &held->second : nullptr;
}

std::optional<Tensor> TrialSpan::constant(const std::string& name) const {
  const onnx::Constant* stored = model_.graph.constant(name);
  if (stored == nullptr && whole.has(name)) stored = whole.constant(name);
  return stored != nullptr ? stored->tensor() : std::nullopt;
}

bool TrialSpan::bring(const std::string& name) {
  if (values_.contains(name)) return true;
  if (!whole.has(name) || basis(name) == Basis::fixed) return false;
  const std::vector<int> needed = stepper_.missing({&name, 1});
  const auto is_signal = [&](int index) {
    return basis(onnx::key_of(whole.node(index))) == Basis::activation;
  };
  if (std::ranges::any_of(needed, is_signal)) return false;
  TensorMap made = stepper_.try_out(needed, stepper_.held());
  if (const Tensor* held = stepper_.find(name)) made[name] = *held;
  if (!made.contains(name)) return false;
  model_.graph.inputs.push_back(onnx::Port::of(name, values_[name] = made.at(name)));
  return true;
}

std::optional<Tensor> TrialSpan::value(const onnx::Patch& patch, const std::string& name) {
  try {
    onnx::Model edited = model_;
    onnx::apply_patch(edited, patch, {});
    edited.graph.outputs = {{name}};
    // Only what the patch reaches runs again.
    std::set<std::string> reached;
    for (const auto& [stored, constant] : patch.stored)
      reached.insert({stored, onnx::stored_name(stored)});
    for (const onnx::Node& node : edited.graph.nodes) {
      const auto is_reached = [&](const std::string& read) { return reached.contains(read); };
      const std::string& key = onnx::key_of(node);
      if (contains(patch.changes, key, &onnx::NodeChange::key) || patch.results.contains(key) ||
          (!whole.has(key) && !values_.contains(key)) ||
          std::ranges::any_of(node.reads(), is_reached))
        reached.insert(node.outputs.begin(), node.outputs.end());
    }
    const onnx::Flow flow(edited);
    const auto is_known = [&](const std::string& read) {
      return values_.contains(read) && !reached.contains(read);
    };
    onnx::Model part = onnx::cut(flow, flow.ancestors({&name, 1}, is_known), {&name, 1}, values_);
    std::int64_t bytes = 0;
    for (const auto& [stored, constant] : part.graph.constants) bytes += std::ssize(constant.data);
    for (const onnx::Port& input : part.graph.inputs) bytes += values_.at(input.name).bytes();
    cost_ += 1 + (bytes / kBytesPerRun);
    const TensorMap made = runner_(std::move(part), values_);
    return made.contains(name) ? std::optional(made.at(name)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // the engine refuses the edit, or crashes on it
  }
}

std::optional<Tensor> TrialSpan::result(const onnx::Patch& patch) {
  const std::optional<Tensor> made = value(patch, found.end.name);
  const Tensor* before = tensor(found.end.name);
  if (!made || before == nullptr || made->shape != before->shape || made->dtype != before->dtype)
    return std::nullopt;
  if (found.read) return found.read(*made, found.expected);
  return found.end.layout.apply(*made, found.expected.shape);
}

double TrialSpan::distance(const Tensor& result) const {
  return judge_.distance(found.end.value, found.expected, result);
}

Agreement TrialSpan::judge(const Tensor& result) const {
  const bool transforms = std::ranges::any_of(model_.graph.nodes, [](const onnx::Node& node) {
    return onnx::is_one_of(node, {"DFT", "STFT"});
  });
  const double uncertainty = std::max(found.uncertainty, transforms ? kFourierNoise : 0);
  return judge_.judge(found.end.value, found.expected, result, uncertainty, found.context);
}

std::vector<double> TrialSpan::residual(const Tensor& result) const {
  const std::vector<std::uint8_t> padded = judge_.padded(found.end.value, found.expected.shape);
  std::vector<double> left;
  for (const std::int64_t at : sample_positions(result.size(), kFittedEntries)) {
    const double expected = found.expected.at(at);
    if (is_fitting_half(at) && (padded.empty() || padded[at] == 0) && std::isfinite(expected) &&
        expected > kMaskFill)
      left.push_back(result.at(at) - expected);
  }
  return left;
}

void TrialSpan::take(const onnx::Patch& patch) {
  onnx::apply_patch(model_, patch, {});
  run_all();
}

onnx::Patch TrialSpan::completed(onnx::Patch patch) const {
  std::set<std::string> reached;
  for (const onnx::Node& node : model_.graph.nodes) {
    const std::string& key = onnx::key_of(node);
    const auto is_reached = [&](const std::string& read) { return reached.contains(read); };
    if (!contains(patch.changes, key, &onnx::NodeChange::key) && !patch.results.contains(key) &&
        std::ranges::none_of(node.reads(), is_reached))
      continue;
    reached.insert(node.outputs.begin(), node.outputs.end());
    (basis(key) == Basis::activation ? patch.readers : patch.shared).push_back(key);
  }
  reached.erase(found.end.name);
  patch.stale.assign(reached.begin(), reached.end());
  return patch;
}

}  // namespace driftline
