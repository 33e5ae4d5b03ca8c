#include "diagnose/diagnose.h"

#include <fmt/format.h>

#include <algorithm>

#include <array>
#include <cmath>
#include "diagnose/evidence.h"
#include "graph/operators.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr std::int64_t kMostShiftBytes = 128 << 20;

const auto kCauses = std::to_array<Suspect>({
    {Cause::quantization, suspect_quantization, 0},
    {Cause::mask, suspect_mask, 1},
    {Cause::stale, suspect_stale, 2},
    {Cause::position, suspect_position, 3},
    {Cause::epsilon, suspect_epsilon, 4},
    {Cause::softcap, suspect_softcap, 4},
    {Cause::activation, suspect_activation, 4},
    {Cause::padding, suspect_padding, 4},
    {Cause::routing, suspect_routing, 4},
    {Cause::head_mapping, suspect_head_mapping, 4},
    {Cause::scale, suspect_scale, 4},
    {Cause::rope, suspect_rope, 5},
    {Cause::offset, suspect_offset, 6},
    {Cause::weights, suspect_weights, 7},
    {Cause::weights, suspect_swapped_weights, 7},
    {Cause::zeros, suspect_zeros, 8},
    {Cause::layout, suspect_wrong_operand, 8},
    {Cause::layout, suspect_layout, 9},
    {Cause::overflow, suspect_overflow, 10},
    {Cause::scale, suspect_scale_by_token, 11},
});

std::string arithmetic_name(double uncertainty) {
  if (uncertainty == rounding_step(DType::f16)) return "fp16";
  if (uncertainty == rounding_step(DType::bf16)) return "bf16";
  return uncertainty > 0x1p-14 ? "the weights'" : "fp32";
}

// The operations that hold the fault when no cause says which: the arithmetic if there is any.
std::vector<int> suspects(const Inquiry& inquiry) {
  if (!inquiry.found.local) return {inquiry.found.operations[0]};
  std::vector<int> operations = inquiry.operations();
  std::erase_if(operations, [&](int index) { return inquiry.operation(index).is_data_movement(); });
  return operations.empty() ? inquiry.operations() : operations;
}

}  // namespace

// The one rule for proof: a hypothesis holds if the changed reference agrees with the candidate,
// and is proven if no rival's does nearly as well. Gives those of the first tier in which any
// holds.
std::vector<Diagnoser::Held> Diagnoser::examine(Inquiry& inquiry,
                                                std::span<const Suspect> special) {
  std::vector<Held> held;
  std::set<Cause> implied;
  std::set<Cause> untried;
  int tier = 0;
  const auto try_cause = [&](const Suspect& suspect) {
    if (!held.empty() && (suspect.tier != tier || implied.contains(suspect.cause))) return;
    tier = suspect.tier;
    const auto test = [&](Hypothesis hypothesis) {
      const auto agreement = inquiry.judge(hypothesis);
      if (!agreement || !agreement->agrees()) return false;
      held.push_back({suspect.cause, std::move(hypothesis), *agreement});
      if (suspect.refines) implied.insert(*suspect.refines);
      return true;
    };
    try {
      suspect.propose(inquiry, test);
    } catch (const WorkerLost&) {
      throw;
    } catch (const Error&) {
      untried.insert(suspect.cause);  // the finding stands without it, but no proof does
    }
  };
  std::ranges::for_each(special, try_cause);
  if (special.empty() || !held.empty()) std::ranges::for_each(kCauses, try_cause);
  const auto error = [](const Held& one) { return std::max(one.agreement.error, kFloatStep); };
  const double least = held.empty() ? 0 : error(std::ranges::min(held, {}, error));
  std::erase_if(held, [&](const Held& one) { return error(one) > kRivalFails * least; });
  if (held.empty()) return held;
  untried.erase(held[0].cause);
  if (!untried.empty()) {
    held[0].hypothesis.untested = true;
    held[0].hypothesis.explanation +=
        fmt::format("; but {} could not be tried here", cause_name(*untried.begin()));
  }
  return held;
}

Diagnosis Diagnoser::diagnose(const Divergence& divergence) {
  Inquiry inquiry(at_, divergence, weights_, config_, recalled_);
  const bool comparable =
      divergence.local && divergence.expected.size() == divergence.end.tensor.size();
  return conclude(inquiry, comparable ? examine(inquiry, {}) : std::vector<Held>(), comparable);
}

std::optional<Diagnosis> Diagnoser::diagnose_as(const Divergence& divergence,
                                                std::span<const Suspect> special) {
  Inquiry inquiry(at_, divergence, weights_, config_, recalled_);
  const std::vector<Held> held = examine(inquiry, special);
  return held.empty() ? std::nullopt : std::optional(conclude(inquiry, held, true));
}

Diagnosis Diagnoser::conclude(Inquiry& inquiry, const std::vector<Held>& held, bool comparable) {
  const Divergence& divergence = inquiry.found;
  const Hypothesis hypothesis = held.empty() ? Hypothesis() : held[0].hypothesis;
  Finding fault{.site = {.node = choose_node(divergence, hypothesis)},
                .summary = hypothesis.summary,
                .explanation = hypothesis.explanation,
                .parameters = hypothesis.parameters,
                .error = divergence.agreement.error,
                .floor = divergence.agreement.floor,
                .arithmetic = arithmetic_name(divergence.uncertainty)};
  for (const int index : divergence.nodes) {
    const std::string label = inquiry.flow.node(index).label();
    add_new(fault.site.nodes, {label});
  }
  if (comparable) fault.evidence = describe_evidence(inquiry);
  if (!held.empty()) {
    fault.cause = held[0].cause;
    const bool fits_anyway = hypothesis.fitted && divergence.expected.size() == 1;
    const bool tested = !hypothesis.untested && !fits_anyway;
    fault.proven = held.size() == 1 && tested;
    if (fits_anyway) fault.explanation += "; but one value cannot test that, so give more rows";
    if (held.size() > 1)
      fault.explanation += fmt::format("; but {} fits as well: {}", cause_name(held[1].cause),
                                       held[1].hypothesis.summary);
    if (tested) {
      fault.proof = fmt::format("with {}{}, the reference matches here to {}", hypothesis.repair,
                                hypothesis.fitted ? ", fitted on half of the values" : "",
                                scientific(held[0].agreement.error));
    }
  }

  const std::vector<int> operations =
      hypothesis.operation >= 0 ? std::vector{hypothesis.operation} : suspects(inquiry);
  const int made_by = at_.graph.values[divergence.end.value].producer;
  const int index = operations.empty() ? std::max({made_by >= 0 ? made_by : divergence.reader, 0})
                                       : operations.back();
  const Operation none;
  const Operation& operation = at_.graph.operations.empty() ? none : at_.graph.operations[index];
  std::string module = operation.module;
  for (const int other : operations)
    module = other == index ? module : common_module(module, at_.graph.operations[other].module);
  // Where the candidate does something extra, only its own names can say in which module.
  const bool extra = std::ranges::all_of(
      operations, [&](int other) { return at_.graph.operations[other].is_data_movement(); });
  for (const int node : divergence.nodes) {
    if (!extra || inquiry.flow.node(node).label() != fault.site.node ||
        inquiry.flow.node(node).op == "Reshape")
      continue;
    module = module_named_by(inquiry.flow.node(node), at_.graph).value_or(module);
  }
  fault.site.step = at_.graph.step;
  fault.site.modules = {module};
  if (hypothesis.other_operation >= 0)
    fault.site.modules.push_back(at_.graph.operations[hypothesis.other_operation].module);
  fault.site.operation = operation.name;
  fault.site.source = operation.source;
  if (held.empty()) {
    fault.summary = operations.empty() ? "the candidate changes the result of " + operation.name
                                       : "the result of " + operation.name + " is wrong";
    if (!divergence.local)
      fault.summary = "the two part here and were not aligned again for a long way";
  }
  return {fault,
          index,
          hypothesis.table,
          hypothesis.acquits,
          divergence.only_in_cache,
          comparable ? shift_of(inquiry) : std::nullopt};
}

std::optional<Shift> Diagnoser::shift_of(const Inquiry& inquiry) {
  kept_bytes_[inquiry.target] = inquiry.found.expected.bytes();
  std::int64_t total = 0;
  for (const auto& [value, bytes] : kept_bytes_) total += bytes;
  if (total > kMostShiftBytes) return std::nullopt;
  if (!is_float(inquiry.found.expected.dtype))
    return Shift{inquiry.target, make_tensor(inquiry.shape, inquiry.actual.copy())};
  const bool masked = at_.graph.values[inquiry.target].feeds_softmax;
  const std::vector<std::uint8_t> padded = at_.judge.padded(inquiry.target, inquiry.shape);
  std::vector<float> values(inquiry.expected.size());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const float expected = inquiry.expected[i];
    const float actual = !padded.empty() && padded[i] != 0 ? expected : inquiry.actual[i];
    const bool ordinary = std::isfinite(expected) && !(masked && expected <= kMaskFill);
    values[i] = ordinary ? actual - expected : actual;
  }
  return Shift{inquiry.target, make_tensor(inquiry.shape, std::move(values)),
               masked ? std::optional(kMaskFill) : std::nullopt};
}

std::string Diagnoser::choose_node(const Divergence& divergence,
                                   const Hypothesis& hypothesis) const {
  if (!hypothesis.node.empty()) return hypothesis.node;
  const onnx::Flow& flow = at_.window.flow();
  // Of several factors, the wrong one is one that the reference has no use for, or else a 1.
  const auto familiarity = [&](const onnx::Node& node) {
    if (!onnx::is_one_of(node, {"Mul", "Div"})) return 2;
    for (const std::string& name : node.inputs) {
      const onnx::Constant* constant = flow.constant(name);
      const Tensor* held = at_.window.stepper().find(name);
      const auto number = constant != nullptr
                              ? constant->tensor()
                              : (held != nullptr ? std::optional(*held) : std::nullopt);
      if (!number || number->size() != 1) continue;
      if (number->at(0) == 1) return 1;
      if (!constants_.is_known(number->at(0))) return 0;
    }
    return 2;
  };
  // What is extra starts at the first node; what is wrong is usually the last.
  const bool extra = std::ranges::all_of(divergence.operations, [&](int index) {
    return at_.graph.operations[index].is_data_movement();
  });
  const auto rank = [&](int index) {
    const onnx::Node& node = flow.node(index);
    const auto listed_at = std::ranges::find(hypothesis.ops, node.op);
    return std::tuple(flow.value(node.outputs[0]).basis != Basis::activation,
                      listed_at != hypothesis.ops.end() ? familiarity(node) : 2,
                      listed_at - hypothesis.ops.begin(), onnx::is_data_movement(node),
                      onnx::matmul_count(node) < 2, extra ? index : -index);
  };
  return divergence.nodes.empty() ? divergence.end.name
                                  : flow.node(std::ranges::min(divergence.nodes, {}, rank)).label();
}

}  // namespace driftline
