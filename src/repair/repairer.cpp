#include "repair/repairer.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "graph/attributes.h"
#include "graph/operators.h"
#include "repair/weights.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr std::size_t kMostStepsShown = 10;
constexpr std::size_t kMostJoinedNodes = 40;

std::vector<InputAxis> input_axes(const ObservedGraph& observed,
                                  const std::map<std::string, Shape>& first_shapes) {
  std::vector<InputAxis> axes;
  for (const Port& input : observed.structure.graph.inputs) {
    const auto fed = observed.tensors.find(input.name);
    if (!input.shape || fed == observed.tensors.end() ||
        input.shape->size() != fed->second.shape.size())
      continue;
    const Shape& now = fed->second.shape;
    const Shape& first = first_shapes.contains(input.name) ? first_shapes.at(input.name) : now;
    for (std::size_t axis = 0; axis < now.size(); ++axis) {
      const auto& [size, name] = (*input.shape)[axis];
      if (size < 0 && first.size() == now.size())
        axes.push_back({input.name,
                        name.empty() ? fmt::format("axis {} of {}", axis, input.name) : name,
                        static_cast<std::int64_t>(axis), now[axis], first[axis]});
    }
  }
  return axes;
}

// These causes describe the result, and an edit may say what in the graph gives it.
bool leaves_question(const Finding& fault) {
  return !fault.proven || fault.cause == Cause::layout || fault.cause == Cause::zeros ||
         fault.cause == Cause::offset || fault.cause == Cause::scale;
}

// Whether the edit is the better name for the fault.
bool says_more(const Proposal& edit, const Finding& fault) {
  if (edit.splice || fault.cause == Cause::kernel || fault.cause == Cause::epsilon) return false;
  if (fault.cause == Cause::unknown || edit.cause == Cause::training_mode ||
      edit.cause == Cause::traced_shape || edit.operation >= 0)
    return true;
  const bool of_axes = edit.kind.ends_with("perm") || edit.kind.ends_with("axis");
  const bool is_mode = edit.cause == Cause::operation || edit.kind.starts_with("bounds of") ||
                       edit.kind == "cleared targets" ||
                       (edit.cause == Cause::attribute && !of_axes && !edit.fitted);
  if (!fault.proven)
    return is_mode ||
           (edit.cause == Cause::weights) == (fault.cause == Cause::weights && fault.proof.empty());
  return is_mode && (fault.cause == Cause::layout || fault.cause == Cause::zeros);
}

std::string describe_operation(const Operation& operation) {
  std::vector<std::string> settings;
  for (const auto& [name, argument] : operation.arguments) {
    if (argument.numbers.size() == 1)
      settings.push_back(fmt::format("{}={:.6g}", name, argument.numbers[0]));
    if (argument.numbers.size() > 1)
      settings.push_back(fmt::format("{}={}", name, argument.numbers));
    if (!argument.text.empty()) settings.push_back(name + "=" + argument.text);
  }
  const std::string source = std::filesystem::path(operation.source).filename();
  return fmt::format("{}({}) at {}", operation.name, fmt::join(settings, ", "), source);
}

}  // namespace

void add_first_repair(Finding& fault, std::vector<Repair> repairs, const Mending* mending) {
  const auto untried = std::ranges::find_if(repairs, [&](const Repair& repair) {
    return mending != nullptr && !mending->failed.contains(repair.key);
  });
  if (untried == repairs.end()) return;
  untried->shown.module = fault.site.modules[0];
  untried->shown.error_before = fault.error;
  add_repair(fault, std::move(*untried));
}

Repairer::Repairer(Reference& reference, Alignment& alignment, WeightMap& weights,
                   const ObservedGraph& observed, const Mending* mending,
                   const std::map<std::string, Shape>& first_shapes)
    : shop_{reference, alignment,   weights,
            mending,   experience_, input_axes(observed, first_shapes)},
      weights_(weights),
      observed_(observed),
      written_(observed.written) {}

std::optional<Search::Found> Repairer::search(const Divergence& divergence, Search::Step step,
                                              Diagnosis* finding) {
  if (!observed_.run_span || divergence.expected.size() != divergence.end.tensor.size())
    return std::nullopt;
  try {
    TrialSpan span(shop_.alignment.window.stepper(), observed_.run_span, written_,
                   shop_.alignment.judge, divergence);
    Search looking(shop_, span);
    std::optional<Search::Found> found = step != nullptr ? looking.run(step) : looking.run();
    if (found && finding != nullptr && found->edits.size() == 1 &&
        says_more(found->edits[0], finding->fault))
      place(span, found->edits[0], *finding);
    return found;
  } catch (const Error&) {
    return std::nullopt;  // the nodes do not run alone
  }
}

bool Repairer::is_exchange(const Divergence& divergence) {
  const std::optional<Search::Found> found = search(divergence, try_exchanges, nullptr);
  if (found) exchanges_[divergence.end.name] = *found;
  return found.has_value();
}

void Repairer::remember(const Divergence& divergence) {
  Alignment& at = shop_.alignment;
  Earlier kept{divergence};
  std::vector<ValueId> values{divergence.end.value};
  for (const int index : divergence.operations) append(values, at.graph.operations[index].inputs);
  for (const ValueId value : values) {
    if (at.graph.is_activation(value) &&
        !contains(divergence.operations, at.graph.values[value].producer))
      kept.starts.values[value] = at.replay.evaluate(value, divergence.context);
  }
  std::vector<std::string> names{divergence.end.name};
  for (const int index : divergence.nodes) append(names, at.window.flow().reads(index));
  for (const std::string& name : names) {
    const Tensor* held = at.window.stepper().find(name);
    if (held != nullptr && !contains(divergence.nodes, at.window.flow().value(name).producer))
      kept.tensors[name] = *held;
  }
  earlier_ = std::move(kept);
}

// Two steps in the wrong order show as one that is missing, and a little later one that is extra.
std::optional<Search::Found> Repairer::search_with_earlier(const Divergence& divergence) {
  Alignment& at = shop_.alignment;
  const onnx::Flow& flow = at.window.flow();
  if (!earlier_ || earlier_->tensors.size() != 1 || earlier_->starts.values.size() != 1 ||
      divergence.read || earlier_->tensors.begin()->second.size() != divergence.expected.size())
    return std::nullopt;
  Divergence both{
      .end = divergence.end, .context = earlier_->starts, .agreement = {.error = HUGE_VAL}};
  both.nodes = flow.ancestors({&divergence.end.name, 1}, [&](const std::string& name) {
    return earlier_->tensors.contains(name) || flow.value(name).basis != Basis::activation;
  });
  Replay replay(shop_.reference, [&](ValueId value, const Operation& reader) {
    return weights_.substitute(value, reader);
  });
  both.operations = replay.span(both.end.value, both.context);
  if (std::max(both.nodes.size(), both.operations.size()) > kMostJoinedNodes) return std::nullopt;
  both.uncertainty = at.window.uncertainty(both.nodes);
  Judge judge(replay);
  try {
    both.expected = replay.evaluate(both.end.value, both.context);
    TrialSpan span(at.window.stepper(), observed_.run_span, written_, judge, both,
                   earlier_->tensors);
    return Search(shop_, span).run(try_other_order);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// An edit of a mask, table or integer lies outside the span's own operations.
void Repairer::place(TrialSpan& span, const Proposal& edit, Diagnosis& finding) const {
  const ReferenceGraph& graph = shop_.alignment.graph;
  Site& site = finding.fault.site;
  const auto blame = [&](int index) {
    const Operation& operation = graph.operations[index];
    site.modules = {operation.module};
    site.operation = operation.name;
    site.source = operation.source;
  };
  if (edit.operation >= 0) return blame(edit.operation);
  const onnx::Patch& patch = edit.patch;
  const onnx::Node* node = !patch.changes.empty() ? span.whole.producer(patch.changes[0].key)
                           : !patch.results.empty()
                               ? span.whole.producer(patch.results.begin()->first)
                               : nullptr;
  if (node == nullptr) return;
  // A module that does nothing in the reference has no operation there, only a result.
  for (const std::string& module : graph.values[span.found.end.value].leaves) {
    if (edit.cause == Cause::training_mode && !module.empty() &&
        ("." + node->module_path()).ends_with("." + module))
      site.modules = {module};
  }
  if (patch.shared.empty()) return;
  const std::optional<Tensor> mended = span.value(edit.patch, onnx::key_of(*node));
  for (const int index : span.found.operations) {
    const ValueId value = graph.operations[index].outputs[0];
    if (!mended || graph.is_activation(value) ||
        element_count(graph.values[value].shape) != mended->size() ||
        !std::ranges::equal(Floats(shop_.alignment.replay.evaluate(value)), Floats(*mended)))
      continue;
    return blame(index);
  }
  site.modules[0] = module_named_by(*node, graph).value_or(site.modules[0]);
}

void Repairer::adopt(const Search::Found& found, bool replaces, Finding& fault) const {
  const Proposal& first = found.edits[0];
  Repair repair{{.module = fault.site.modules[0],
                 .node = first.node,
                 .error_before = fault.error,
                 .error_after = found.agreement.error},
                "",
                observed_.file};
  for (const Proposal& edit : found.edits) {
    const char* gap = repair.patches.empty() ? "" : "; ";
    repair.shown.before += gap + edit.before;
    repair.shown.after += gap + edit.after;
    repair.shown.splice |= edit.splice;
    repair.key = key_of(edit);
    repair.patches.push_back(edit.patch);
  }
  if (replaces) {
    // An attribute of fused experts that mends a router proves that cause.
    if (fault.cause != Cause::routing || first.cause != Cause::attribute) fault.cause = first.cause;
    fault.proven = true;
    fault.summary = fmt::format("the graph has {}; {} matches", first.before,
                                first.after == "none" ? "without that it" : first.after);
    fault.explanation = first.cause == Cause::training_mode
                            ? "the model was exported in training mode, which an optimiser may hide"
                            : "";
    fault.parameters.clear();
    fault.proof = fmt::format("with that edit{}, the candidate matches here to {}",
                              first.fitted ? ", fitted on half of the values" : "",
                              scientific(found.agreement.error));
    if (first.patch.stored.empty()) fault.site.node = first.node;
  }
  add_repair(fault, std::move(repair));
}

void Repairer::show_both_sides(const Divergence& divergence, Finding& fault) const {
  const ReferenceGraph& graph = shop_.alignment.graph;
  for (const int index : divergence.operations) {
    if (graph.is_activation(graph.operations[index].outputs[0]))
      fault.reference_steps.push_back(describe_operation(graph.operations[index]));
  }
  for (const int index : divergence.nodes) {
    const onnx::Node& node = shop_.alignment.window.flow().node(index);
    if (node.origin.empty() || node.op != "Identity")
      fault.candidate_steps.push_back(describe_node(node) + " in " + node.label());
  }
  for (auto* steps : {&fault.reference_steps, &fault.candidate_steps}) {
    if (steps->size() <= kMostStepsShown) continue;
    const auto skipped = std::ssize(*steps) - static_cast<std::int64_t>(kMostStepsShown) + 1;
    steps->erase(steps->begin() + 1, steps->begin() + skipped);
    steps->front() = counted(skipped, "earlier one");
  }
}

bool Repairer::explain(const Divergence& divergence, Diagnosis& finding) {
  Finding& fault = finding.fault;
  Alignment& at = shop_.alignment;
  if (const auto exchange = exchanges_.extract(divergence.end.name); exchange && !fault.proven) {
    adopt(exchange.mapped(), true, fault);
    std::vector<std::string> modules;
    for (const std::string& name : exchange.mapped().edits[0].values) {
      const auto matched = at.window.matched().find(name);
      const Operation* maker =
          matched != at.window.matched().end() ? at.graph.producer(matched->second) : nullptr;
      if (maker != nullptr && at.graph.weight_of(*maker)) modules.push_back(maker->module);
    }
    if (modules.size() != 2) return false;
    std::ranges::sort(modules);
    fault.cause = Cause::weights;
    fault.site.modules = modules;
    fault.summary = fmt::format("the weights of {} and {} are exchanged", modules[0], modules[1]);
    return false;
  }
  if (const auto both = observed_.run_span ? search_with_earlier(divergence) : std::nullopt) {
    for (const int index : earlier_.value().divergence.operations)
      fault.site.modules[0] =
          common_module(fault.site.modules[0], at.graph.operations[index].module);
    earlier_.reset();
    adopt(*both, true, fault);
    return true;
  }
  remember(divergence);
  const bool slight = fault.error.value_or(1) <= kLessExact;  // it may yet prove to be only a cost
  const std::string place =
      fault.site.source + fault.site.operation + std::string(cause_name(fault.cause));
  const bool searches =
      shop_.mending != nullptr || (leaves_question(fault) && !slight && divergence.local);
  Diagnosis placed = finding;
  shop_.suspected = fault.cause;
  const std::optional<Search::Found> found =
      searches && !hopeless_.contains(place) ? search(divergence, nullptr, &placed) : std::nullopt;
  if (found) {
    const bool replaces = !slight && divergence.expected.size() > 1 && found->edits.size() == 1 &&
                          says_more(found->edits[0], fault);
    if (replaces) finding = std::move(placed);
    adopt(*found, replaces, fault);
  } else if (searches) {
    hopeless_.insert(place);
  }
  if (!observed_.run_span && shop_.mending != nullptr) {
    Facts facts(shop_.reference, divergence);
    add_first_repair(fault,
                     guess_weight_repairs(facts, observed_, weights_, divergence.end.name, fault),
                     shop_.mending);
  }
  if (observed_.run_span && !found)
    add_first_repair(fault, guess_other_operand(divergence), shop_.mending);
  if (fault.cause == Cause::unknown) show_both_sides(divergence, fault);
  return false;
}

// The candidate has the right tensor too, and reads another. Both may have been released by now.
std::vector<Repair> Repairer::guess_other_operand(const Divergence& divergence) const {
  const Window& window = shop_.alignment.window;
  const onnx::Flow& flow = window.flow();
  std::vector<Repair> repairs;
  const auto add = [&](const onnx::Node& node, std::size_t input, const std::string& name) {
    onnx::Patch patch;
    patch.change(node).inputs[input] = name;
    repairs.push_back({{.node = node.label(),
                        .before = node.op + " of " + node.inputs[input],
                        .after = node.op + " of " + name},
                       node.label() + "\n" + name,
                       observed_.file,
                       {patch}});
  };
  // Attention was right, so the node that extends the cache for it has the right rows.
  for (const int index : divergence.only_in_cache ? divergence.nodes : std::vector<int>()) {
    const onnx::Node& node = flow.node(index);
    if (node.inputs.size() < 2 || flow.value(node.inputs[0]).producer >= 0) continue;
    for (const int reader : flow.value(node.inputs[0]).consumers) {
      const onnx::Node& twin = flow.node(reader);
      if (twin.op == node.op && twin.inputs.back() != node.inputs.back())
        add(node, node.inputs.size() - 1, twin.inputs.back());
    }
  }
  if (divergence.used_for.empty()) return repairs;
  const auto is_end = [&](const std::string& name) {
    return name == divergence.end.name ||
           window.source_of(name) == window.source_of(divergence.end.name);
  };
  for (const int index : flow.ancestors({&divergence.used_for, 1}, [&](const std::string& name) {
         return is_end(name) || window.is_matched(name);
       })) {
    const onnx::Node& node = flow.node(index);
    const auto input = std::ranges::find_if(
        node.inputs, [&](const std::string& name) { return !name.empty() && is_end(name); });
    for (const auto& [name, value] : window.matched()) {
      if (input != node.inputs.end() && value == divergence.end.value && !is_end(name))
        add(node, input - node.inputs.begin(), name);
    }
  }
  return repairs;
}

void Repairer::mend_weight(const WeightPair& pair, Finding& fault) {
  if (shop_.mending == nullptr) return;
  if (auto repair = repair_weight(shop_.reference, observed_, written_, pair))
    add_first_repair(fault, {std::move(*repair)}, shop_.mending);
}

}  // namespace driftline
