#include "pass/graph_walk.h"

#include <fmt/format.h>

#include <algorithm>

#include "diagnose/kernel.h"
#include "diagnose/stand_in.h"
#include "repair/repairer.h"
#include "support/lists.h"
#include "support/text.h"
#include "verdict/allowance.h"

namespace driftline {
namespace {

// Whether a candidate's tensor agreed with the operation's result, or with a part of it.
bool is_confirmed(const ReferenceGraph& graph, const WalkSummary& summary, int index) {
  const std::vector<int>& readers = graph.values[graph.operations[index].outputs[0]].consumers;
  return summary.confirmed.contains(index) || std::ranges::any_of(readers, [&](int next) {
           return graph.operations[next].is_data_movement() && is_confirmed(graph, summary, next);
         });
}

// The replay reads only some rows of a table, and a zero input hides a row of a matmul. Weights
// that differ there are faults too. A rewrite changes a weight all over, and its result with it.
void add_unreached_weights(const ReferenceGraph& graph, const WeightMap& weights,
                           const WalkSummary& summary, const std::set<int>& blamed,
                           Repairer& repairer, GraphWalk& result) {
  const auto is_another = [&](const WeightPair& pair) {
    return std::ranges::any_of(weights.pairs(), [&](const WeightPair& other) {
      const bool apart = other.layout.offset != pair.layout.offset &&
                         element_count(other.layout.shape) < element_count(other.stored->shape) &&
                         element_count(pair.layout.shape) < element_count(pair.stored->shape);
      return other.stored == pair.stored && other.relation.faithful() && !apart;
    });
  };
  std::set<ValueId> paired;
  for (const WeightPair& pair : weights.pairs()) {
    const Value& value = graph.values[pair.value];
    if (pair.relation.faithful()) paired.insert(pair.value);
    if (pair.relation.faithful() || value.kind != Value::Kind::weight || is_another(pair)) continue;
    const auto reader = std::ranges::find_if(value.consumers, [&](int index) {
      return graph.operations[index].is_matmul() != pair.stored->lookup;
    });
    if (reader == value.consumers.end() || blamed.contains(*reader)) continue;
    const Operation& operation = graph.operations[*reader];
    const bool few = std::ssize(pair.relation.bad_rows) * 4 <= value.shape[0];
    const bool confirmed = is_confirmed(graph, summary, *reader);
    const bool quantizer = pair.relation.misquantized();
    // A result is allowed the rounding of a quantized weight with no faithful pair, which hides
    // much.
    const bool hidden = few || pair.stored->quantization;
    if (!quantizer && !(operation.is_matmul() ? hidden && confirmed : few || confirmed)) continue;
    Finding fault = weight_fault(pair.relation, *pair.stored, value.name);
    fault.site.modules = {operation.module};
    fault.site.node = pair.stored->readers[0];
    fault.site.nodes = {fault.site.node};
    fault.site.operation = operation.name;
    fault.site.source = operation.source;
    fault.proven = quantizer;
    fault.error = pair.relation.error;
    fault.floor = pair.relation.needed;
    fault.arithmetic = pair.stored->precision();
    if (quantizer)
      fault.proof = "with the candidate's weight in the reference, the replay agrees again";
    fault.evidence = "in the stored weight, where these inputs or its rounding hide it";
    repairer.mend_weight(pair, fault);
    result.findings.push_back({fault, *reader});
    paired.insert(pair.value);
  }
  for (const ValueId value : weights.unexplained()) {
    const auto& readers = graph.values[value].consumers;
    const bool table = std::ranges::any_of(readers, [&](int index) {
      return graph.operations[index].is({"embedding"}) && !blamed.contains(index);
    });
    if (table && !paired.contains(value))
      result.evidence.coverage.unexercised.push_back("the rows of " + graph.values[value].name +
                                                     " that these inputs do not read");
  }
}

// Whether a cache only stores the result of an operation that has been blamed, such as a key that a
// fused attention rotated wrongly.
bool follows_blamed(const ReferenceGraph& graph, const Divergence& divergence,
                    const std::set<int>& blamed) {
  const auto is_blamed = [&](ValueId value) {
    return blamed.contains(graph.values[value].producer);
  };
  return is_blamed(divergence.end.value) ||
         std::ranges::any_of(divergence.operations, [&](int index) {
           return std::ranges::any_of(graph.operations[index].inputs, is_blamed);
         });
}

// A span that was judged with another fault still inside it shows that one again, as experts do
// their router's. A slight one may yet prove to be only a cost, and so hides none. `spans` has the
// operations of each finding.
void drop_echoes(const std::vector<std::vector<int>>& spans, std::vector<Diagnosis>& findings) {
  std::vector<Diagnosis> kept;
  for (std::size_t i = 0; i < findings.size(); ++i) {
    bool echoes = false;
    for (std::size_t other = 0; other < findings.size(); ++other) {
      echoes |= contains(spans[i], findings[other].operation) &&
                !contains(spans[other], findings[i].operation) &&
                findings[other].operation < findings[i].operation &&
                findings[other].fault.error > kPlainlyWrong;
      // An edit of one node that changes its shape also mends what broadcasts its result.
      const Finding& mended = findings[other].fault;
      const Finding& fault = findings[i].fault;
      echoes |= other < i && mended.proven && !mended.repairs.empty() && fault.repairs.empty() &&
                mended.site.node == fault.site.node && mended.site.source == fault.site.source;
    }
    if (!echoes) kept.push_back(findings[i]);
  }
  findings = std::move(kept);
}

bool are_plain(const onnx::Flow& flow, const std::vector<int>& nodes) {
  return std::ranges::all_of(nodes, [&](int index) { return is_plain(flow.node(index)); });
}

bool is_first_fault(const Diagnosis& finding, const std::vector<Diagnosis>& others,
                    std::span<const std::string> allowances) {
  return !is_allowed(allowances, finding.fault) &&
         std::ranges::all_of(others, [&](const Diagnosis& other) {
           return finding.operation < other.operation || is_allowed(allowances, other.fault);
         });
}

// Adds a doubt where alignment was lost. No floor is known across such a gap, so only a gross error
// is surely a fault too; returns whether it is.
bool doubt_gap(const Divergence& divergence, const Site& site, const Window& window,
               Evidence& evidence) {
  evidence.doubts.push_back(
      {.site = site,
       .cause = Cause::unaligned,
       .summary = "the two sides could not be matched up after " + place_name(site)});
  return !(divergence.agreement.error <=
           std::max(kMostFloatError, kCoarseMargin * window.largest_uncertainty()));
}

void survey_fault(ChartRecorder* recorder, const Divergence& divergence, const Finding& fault,
                  const Judge& judge) {
  if (recorder == nullptr) return;
  recorder->note(
      {divergence.end.value, divergence.end.name, divergence.expected, divergence.end.tensor,
       Standing::fault, divergence.agreement.floor, divergence.agreement.excess,
       judge.padded(divergence.end.value, divergence.expected.shape), fault.site.modules[0]});
}

// Notes the experts of each router that no token chose, while its choices are held.
class ExpertWatch {
 public:
  explicit ExpertWatch(const ReferenceGraph& graph) : graph_(graph) {
    std::ranges::copy_if(graph.live, std::back_inserter(waiting_),
                         [&](int index) { return graph.operations[index].is({"topk"}); });
  }

  void look(Replay& replay, std::vector<std::string>& unexercised) {
    std::erase_if(waiting_, [&](int index) {
      const Operation& choice = graph_.operations[index];
      if (!replay.is_held(choice.outputs[1])) return false;
      const Floats chosen(replay.evaluate(choice.outputs[1]));
      const std::int64_t unused = graph_.values[choice.inputs[0]].shape.back() -
                                  std::ssize(std::set<float>(chosen.begin(), chosen.end()));
      if (unused > 0)
        unexercised.push_back(fmt::format("{} of {}", counted(unused, "choice"), choice.module));
      return true;
    });
  }

 private:
  const ReferenceGraph& graph_;
  std::vector<int> waiting_;
};

bool stands_alone(const Divergence& divergence, const Tensor* actual) {
  return divergence.local && !divergence.nodes.empty() &&
         actual->size() >= divergence.expected.size() && !divergence.only_in_cache;
}

Reproduction cut_span(Stepper& stepper, const Divergence& divergence, const Tensor& actual) {
  const auto is_start = [&](const std::string& name) {
    return !contains(divergence.nodes, stepper.flow().value(name).producer);
  };
  return cut_out(stepper, divergence.end.name, is_start,
                 divergence.end.layout.scatter(divergence.expected, actual));
}

// By source line and operation, and the cause that was found first.
using SecondOpinions = std::map<std::pair<std::string, Cause>, Cause>;

void ask_specification(const GraphPass& pass, const Reproduction& cut, const Tensor& actual,
                       SecondOpinions& opinions, Finding& fault) {
  const auto [earlier, first] =
      opinions.try_emplace({fault.site.source + fault.site.operation, fault.cause});
  if (first || earlier->second == Cause::kernel)
    test_against_specification(pass.reference, cut, actual, pass.engine, fault);
  if (first) earlier->second = fault.cause;
}

}  // namespace

GraphWalk walk_graph(const GraphPass& pass, WeightMap& weights, const KnownConstants& constants) {
  Reference& reference = pass.reference;
  const ReferenceGraph& graph = reference.graph();
  const ObservedGraph& observed = pass.observed;
  const onnx::Flow flow(observed.structure);
  Stepper stepper(observed.run_span, flow, observed.tensors);
  Window window(stepper, observed.uncertainties);
  Replay replay(reference, [&](ValueId value, const Operation& reader) {
    return weights.substitute(value, reader);
  });
  Judge judge(replay);
  Matcher matcher(graph, judge, window);
  const Patterns patterns = find_patterns(graph);
  Alignment alignment{graph, patterns, replay, judge, window, matcher};
  Diagnoser diagnoser(alignment, weights, constants, reference.config());
  Repairer repairer(reference, alignment, weights, observed, pass.mending,
                    pass.memory.first_shapes);
  alignment.is_one_fault = [&](const Divergence& found) { return repairer.is_exchange(found); };
  ExpertWatch experts(graph);
  const auto recorder = pass.charts ? std::make_unique<ChartRecorder>(reference, replay) : nullptr;

  GraphWalk result;
  std::set<std::pair<int, std::string>> seen;
  std::set<int> blamed;
  std::vector<std::vector<int>> spans;
  SecondOpinions second_opinions;
  const auto on_divergence = [&](const Divergence& divergence) {
    const auto key = divergence.local ? std::pair(divergence.end.value, divergence.end.name)
                                      : std::pair(divergence.operations[0], std::string());
    if (!seen.insert(key).second ||
        (divergence.only_in_cache && follows_blamed(graph, divergence, blamed)))
      return;
    Diagnosis finding = diagnoser.diagnose(divergence);
    if (finding.acquitted) return;
    if (divergence.faint && !finding.fault.proven && divergence.agreement.excess < kFaintExcess)
      return;

    blamed.insert(divergence.operations.begin(), divergence.operations.end());
    if (!divergence.local && !doubt_gap(divergence, finding.fault.site, window, result.evidence))
      return;
    const Tensor* actual = stepper.find(divergence.end.name);
    if (observed.run_span && stands_alone(divergence, actual)) {
      const Reproduction cut = cut_span(stepper, divergence, *actual);
      ask_specification(pass, cut, *actual, second_opinions, finding.fault);
      if (is_first_fault(finding, result.findings, pass.allow)) result.reproduction = cut;
    }
    if (repairer.explain(divergence, finding)) {
      finding.operation = result.findings.back().operation;
      finding.shift.reset();
      result.findings.pop_back();
      spans.pop_back();
    }
    if (are_plain(flow, divergence.nodes)) result.plain.insert(finding.fault.site.node);
    survey_fault(recorder.get(), divergence, finding.fault, judge);
    result.findings.push_back(std::move(finding));
    spans.push_back(divergence.operations);
  };
  const WalkSummary summary = walk(
      alignment, pass.outputs.pairs, on_divergence,
      [&] {
        experts.look(replay, result.evidence.coverage.unexercised);
        weights.forget_substitutes();
      },
      recorder.get());
  if (pass.allow.empty()) drop_echoes(spans, result.findings);
  if (recorder) result.evidence.charts = recorder->finish(graph.step);
  add_unreached_weights(graph, weights, summary, blamed, repairer, result);
  result.evidence.coverage.compared = summary.operations;
  if (summary.vacuous >= 0)
    result.evidence.doubt(Cause::no_values, describe_vacuous(graph, summary.vacuous));
  if (const auto& broken = summary.broken) {
    result.evidence.doubt(
        Cause::not_judged,
        fmt::format("what follows {} at {}, which cannot run on the candidate's values ({})",
                    graph.operations[broken->first].name, graph.operations[broken->first].source,
                    broken->second));
  }
  result.matched = summary.matched;
  for (const onnx::Port& output : observed.structure.graph.outputs) {
    if (const Tensor* tensor = stepper.find(output.name)) result.outputs[output.name] = *tensor;
  }
  return result;
}

}  // namespace driftline
