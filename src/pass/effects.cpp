#include "pass/effects.h"

#include <algorithm>

#include "support/lists.h"
#include "support/progress.h"
#include "verdict/allowance.h"

namespace driftline {
namespace {

constexpr std::size_t kMostMeasured = 8;  // each costs a pass of the reference

// Empty if the errors make the recorded operations fail, as an index out of range does.
std::vector<Tensor> run_with(Reference& reference, const std::vector<ValueId>& targets,
                             const std::vector<Shift>& shifts) {
  const ReferenceGraph& graph = reference.graph();
  Change inputs;
  for (const Shift& shift : shifts) {
    if (graph.producer(shift.value) != nullptr) continue;
    const Tensor given = reference.read(shift.value);
    std::vector<float> values = Floats(shift.tensor).copy();
    if (is_float(given.dtype))
      std::ranges::transform(values, Floats(given), values.begin(), std::plus<>());
    inputs.values[shift.value] = make_tensor(given.shape, std::move(values));
  }
  const auto add = [&](Step& step) {
    for (const Shift& shift : shifts) {
      if (graph.values[shift.value].producer == step.operation &&
          !contains(step.shifts, shift.value, &Shift::value))
        step.shifts.push_back(shift);
    }
  };
  try {
    return Replay(reference, {}).disturbed(targets, inputs, add, 0);
  } catch (const WorkerLost&) {
    throw;
  } catch (const Error&) {
    return {};
  }
}

class EffectMeter {
 public:
  explicit EffectMeter(Reference& reference) : reference_(reference) {}

  std::optional<double> measure(const std::vector<ValueId>& targets,
                                std::span<Diagnosis* const> group) {
    std::vector<Shift> shifts;
    for (const Diagnosis* finding : group) {
      if (!finding->shift) return std::nullopt;
      shifts.push_back(*finding->shift);
    }
    if (targets.empty() || ++measured_ > kMostMeasured) return std::nullopt;
    show_progress("measuring what each fault does");
    if (!plain_.contains(targets)) plain_[targets] = run_with(reference_, targets, {});
    const std::vector<Tensor>& plain = plain_.at(targets);
    const std::vector<Tensor> moved = run_with(reference_, targets, shifts);
    if (plain.empty() || moved.empty()) return std::nullopt;
    double largest = 0;
    for (std::size_t i = 0; i < targets.size(); ++i) {
      if (moved[i].shape != plain[i].shape) return std::nullopt;
      const ReferenceGraph& graph = reference_.graph();
      const auto padded = plain[i].shape == graph.values[targets[i]].shape
                              ? graph.padded(targets[i])
                              : std::vector<std::uint8_t>();
      largest = std::max(largest, profile_error(plain[i], moved[i], {.padded = padded}).error());
    }
    return largest;
  }

 private:
  Reference& reference_;
  std::map<std::vector<ValueId>, std::vector<Tensor>> plain_;
  std::size_t measured_ = 0;
};

}  // namespace

void measure_effects(Reference& reference, const Ends& ends, std::span<Diagnosis* const> findings) {
  const auto groups =
      grouped(std::vector(findings.begin(), findings.end()),
              [](const Diagnosis* a, const Diagnosis* b) { return is_repeat(a->fault, b->fault); });
  EffectMeter meter(reference);
  for (const std::vector<Diagnosis*>& group : groups) {
    const bool in_cache = std::ranges::all_of(group, &Diagnosis::only_in_cache);
    // The only fault of an fp32 port is all of its error, so nothing need run.
    std::optional<double> effect = groups.size() == 1 && !in_cache ? ends.error : std::nullopt;
    if (!effect) effect = meter.measure(in_cache ? ends.states : ends.outputs, group);
    if (!effect && !in_cache && ends.error && *ends.error <= kRoundingEffect) effect = ends.error;
    for (Diagnosis* finding : group) finding->fault.effect = effect;
  }
}

bool is_less_exact(const Finding& fault) {
  return (fault.cause == Cause::kernel || (!fault.proven && fault.cause != Cause::weights)) &&
         fault.error.value_or(1) <= kLessExact && fault.effect.value_or(1) <= kRoundingEffect;
}

std::vector<bool> allowed_among(const std::vector<Diagnosis>& findings,
                                std::span<const std::string> allowances,
                                const ReferenceGraph& graph) {
  std::vector<bool> allowed(findings.size());
  if (allowances.empty()) return allowed;
  const std::vector<Finding> groups = group_findings(findings, graph);
  for (std::size_t i = 0; i < findings.size(); ++i) {
    const Finding& fault = findings[i].fault;
    const auto holds_it = [&](const Finding& group) {
      return group.cause == fault.cause && is_allowed(allowances, group) &&
             (group.site.node == fault.site.node || contains(group.site.nodes, fault.site.node));
    };
    allowed[i] =
        is_allowed(allowances, fault) || (fault.proven && std::ranges::any_of(groups, holds_it));
  }
  return allowed;
}

std::map<ValueId, Tensor> take_on(Reference& reference, const Ends& ends,
                                  const std::vector<Diagnosis>& findings) {
  std::vector<Shift> shifts;
  for (const Diagnosis& finding : findings) {
    if (finding.shift) shifts.push_back(*finding.shift);
  }
  if (shifts.empty()) return {};
  std::vector<ValueId> targets = ends.outputs;
  add_new(targets, ends.states);
  const std::vector<Tensor> tensors = run_with(reference, targets, shifts);
  std::map<ValueId, Tensor> results;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].shape == reference.graph().values[targets[i]].shape)
      results[targets[i]] = tensors[i];
  }
  return results;
}

}  // namespace driftline
