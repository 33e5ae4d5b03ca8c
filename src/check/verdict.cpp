#include "check/verdict.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>

#include "graph/operators.h"
#include "support/text.h"

namespace driftline {
namespace {

// With no gate, an output that is this wrong cannot be told from a fault that we missed.
constexpr double kUseless = 0.5;
constexpr std::size_t kCostsKept = 20;

// Finds the reference's operation for a tensor of the candidate.
class Locator {
 public:
  explicit Locator(const Evidence& evidence) : evidence_(evidence), flow_(evidence.candidate) {}

  // The maker of the first aligned tensor at or after it; for a table, the maker of its own.
  [[nodiscard]] int operation(const std::string& tensor) const {
    const auto& aligned = evidence_.port.aligned;
    std::string source = tensor;
    while (!aligned.contains(source) && flow_.producer(source) != nullptr &&
           onnx::is_movement(*flow_.producer(source))) {
      source = flow_.producer(source)->input(0);
    }
    std::deque<std::string> waiting{aligned.contains(source) ? source : tensor};
    for (std::set<int> seen; !waiting.empty(); waiting.pop_front()) {
      const auto found = aligned.find(waiting.front());
      if (found != aligned.end() && evidence_.graph.values[found->second].producer >= 0)
        return evidence_.graph.values[found->second].producer;
      for (const int index : flow_.value(waiting.front()).consumers) {
        if (seen.insert(index).second) waiting.push_back(flow_.node(index).outputs[0]);
      }
    }
    return evidence_.graph.live.empty() ? -1 : evidence_.graph.live.back();
  }

  [[nodiscard]] std::string module(const std::string& tensor) const {
    const int index = operation(tensor);
    return index < 0 ? "" : evidence_.graph.operations[index].module;
  }

  [[nodiscard]] Finding place(const EngineFinding& found) const {
    Finding finding{found.fault, operation(found.tensor)};
    const onnx::Node* maker = flow_.producer(found.tensor);
    if (maker != nullptr && onnx::is_one_of(*maker, {"Sin", "Cos"})) {
      const auto angles = std::ranges::find_if(evidence_.graph.live, [&](int index) {
        return evidence_.graph.operations[index].is({"sin", "cos", "polar"});
      });
      if (angles != evidence_.graph.live.end()) finding.operation = *angles;
    }
    const Operation operation =
        finding.operation < 0 ? Operation() : evidence_.graph.operations[finding.operation];
    finding.fault.modules = {operation.module};
    finding.fault.operation = operation.name;
    finding.fault.source = operation.source;
    return finding;
  }

  [[nodiscard]] std::string node(const std::string& tensor) const {
    return flow_.producer(tensor)->label();
  }

 private:
  const Evidence& evidence_;
  onnx::Flow flow_;
};

std::vector<PrecisionCost> costs_of(const Evidence& evidence, const Locator& locator) {
  std::vector<PrecisionCost> costs;
  for (const WeightPair& pair : evidence.weights.pairs()) {
    const Value& value = evidence.graph.values[pair.value];
    if (pair.relation.kind != WeightRelation::Kind::rounded || value.shape.size() < 2 ||
        pair.relation.error < 1e-6)
      continue;
    const auto reader = std::ranges::find_if(value.consumers, [&](int index) {
      return evidence.graph.operations[index].is_product() != pair.stored->lookup;
    });
    costs.push_back(
        {evidence.graph.operations[reader != value.consumers.end() ? *reader : value.consumers[0]]
             .module,
         pair.stored->precision() + " weights", pair.relation.error});
  }
  for (const auto& [tensor, source, error] : evidence.probe.precision.costs)
    costs.push_back({locator.module(tensor), source, error});
  std::ranges::stable_sort(costs, std::greater<>(), &PrecisionCost::error);
  costs.resize(std::min(costs.size(), kCostsKept));
  return costs;
}

void append(std::vector<std::string>& to, const std::vector<std::string>& more) {
  to.insert(to.end(), more.begin(), more.end());
}

void decide(const Evidence& evidence, const Gate& gate, std::int64_t blamed, Report& report) {
  const std::string operations =
      counted(std::max<std::int64_t>(evidence.port.operations - blamed, 0), "operation");
  const bool complete = report.coverage.unmatched.empty();
  const bool gated = gate.max_error || gate.max_kl || gate.min_top1;
  const std::string violation = gate_violation(gate, report.outputs);
  report.verdict = Verdict::inconclusive;
  if (!report.faults.empty()) {
    report.verdict = Verdict::fail;
    report.headline = counted(std::ssize(report.faults), "fault") +
                      (complete ? "; the other " + operations + " are within rounding"
                                : "; not everything could be judged");
  } else if (!violation.empty()) {
    report.verdict = Verdict::fail;
    report.headline = "no fault found, but the precision costs too much: " + violation;
  } else if (!complete) {
    report.headline = "no fault found, but not everything could be judged";
  } else if (const double worst = evidence.outputs.worst_error();
             !(worst <= kUseless) && !(gated && std::isfinite(worst))) {
    report.headline =
        "no fault found, yet an output is more than half wrong; the precision is too low to tell";
  } else {
    report.verdict = Verdict::pass;
    report.headline = "no fault; all " + operations + " are within rounding";
  }
}

}  // namespace

bool is_another_checkpoint(const WeightMap& weights) {
  return std::ssize(weights.unexplained()) * 2 > weights.matrix_count() &&
         weights.matrix_count() > 1;
}

void report_another_checkpoint(const ReferenceGraph& graph, const WeightMap& weights,
                               Report& report) {
  report.verdict = Verdict::inconclusive;
  report.headline = fmt::format(
      "the candidate is another model or checkpoint: it lacks {} of the reference's {} weight "
      "matrices",
      weights.unexplained().size(), weights.matrix_count());
  for (const ValueId value : weights.unexplained())
    report.coverage.unmatched.push_back(graph.values[value].name);
  report.notes.emplace_back("check the reference's name and --revision against what was exported");
}

void conclude(const Evidence& evidence, const Gate& gate, Report& report) {
  const Locator locator(evidence);
  const Probe& probe = evidence.probe;
  std::vector<Finding> findings = evidence.port.findings;
  for (const EngineFinding& found : probe.findings) findings.push_back(locator.place(found));
  // After a fault, activations leave the range that they were calibrated for; that is no new one.
  const int first = findings.empty()
                        ? std::numeric_limits<int>::max()
                        : std::ranges::min(findings, {}, &Finding::operation).operation;
  std::int64_t later = 0;
  std::optional<Fault> earlier;
  for (const EngineFinding& found : probe.precision.findings) {
    const Finding finding = locator.place(found);
    const bool repeats =
        earlier && without_digits(earlier->modules[0]) == without_digits(finding.fault.modules[0]);
    if (found.fault.arithmetic == "integer" &&
        (finding.operation >= first || (earlier && !repeats))) {
      ++later;
      continue;
    }
    findings.push_back(finding);
    if (!earlier) earlier = finding.fault;
  }
  if (later > 0)
    report.notes.push_back(
        counted(later, "later quantizer") +
        " also had a poor range, perhaps only because of the fault; check again once it is fixed");
  report.faults = group_findings(findings, evidence.graph);
  report.costs = costs_of(evidence, locator);
  report.coverage.compared = evidence.port.operations;
  append(report.coverage.unmatched, evidence.port.unjudged);
  append(report.coverage.unmatched, probe.blind_spots);
  append(report.coverage.unexercised, evidence.port.unexercised);
  append(report.notes, probe.notes);
  const bool overflows = std::ranges::count(report.faults, "overflow", &Fault::cause) > 0;
  if (!probe.precision.too_large.empty() && !overflows) {
    const auto& [tensor, largest] = probe.precision.too_large[0];
    report.warnings.push_back(fmt::format(
        "{} (node {}) reaches {:.3g}; a device that really computes in fp16 will overflow there",
        locator.module(tensor), locator.node(tensor), largest));
  }
  decide(evidence, gate, std::ssize(findings), report);
}

std::vector<std::string> unreached_limits(const std::map<std::string, double>& config,
                                          const PreparedInputs& inputs) {
  std::int64_t tokens = 0;
  bool padded = false;
  std::vector<std::string> unreached;
  for (const auto& [name, tensor] : inputs.feeds) {
    if (!is_float(tensor.dtype) && tensor.shape.size() == 2)
      tokens = std::max(tokens, tensor.shape[1]);
    if (tensor.size() == 0 && unreached.empty()) unreached.emplace_back("decoding with a cache");
  }
  for (const Tensor& mask : inputs.token_masks)
    padded |= !padded_entries(mask.shape, {&mask, 1}).empty();
  if (!inputs.token_masks.empty() && !padded) unreached.emplace_back("padding");
  for (const auto& [key, limit] : config) {
    const bool switches = key.ends_with("sliding_window") || key.ends_with("window_size") ||
                          key.ends_with("attention_chunk_size") ||
                          key.ends_with("original_max_position_embeddings");
    if (switches && tokens > 0 && limit >= static_cast<double>(tokens))
      unreached.push_back(fmt::format("lengths past {} {:g}", key, limit));
  }
  return unreached;
}

}  // namespace driftline
