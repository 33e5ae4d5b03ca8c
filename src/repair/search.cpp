#include "repair/search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "diagnose/least_squares.h"
#include "support/lists.h"
#include "support/progress.h"

namespace driftline {
namespace {

// In runs of a small span, which take a few milliseconds.
constexpr std::int64_t kCheckBudget = 600;
constexpr std::int64_t kFixBudget = 1500;
constexpr std::size_t kMostEdits = 3;

using NodeStep = void (*)(Search&, const onnx::Node&);

void for_nodes(Search& search, Work work, std::initializer_list<NodeStep> steps) {
  const std::vector<onnx::Node> nodes = search.span.nodes(work);
  for (const NodeStep step : steps) {
    for (const onnx::Node& node : nodes) step(search, node);
  }
}

// Whether the reference has a value like each that the node reads, and none like its result.
bool parts_ways(Search& search, const onnx::Node& node) {
  const auto is_known = [&](const std::string& name) {
    const Tensor* own = search.span.tensor(name);
    if (own == nullptr || own->size() < 2) return true;
    const Floats values(*own);
    return std::ranges::any_of(search.facts.tensors(), [&](const Given& given) {
      return given.tensor.size() == own->size() &&
             std::ranges::equal(Floats(given.tensor), values, [](float a, float b) {
               return a == b || std::max(a, b) <= kMaskFill ||
                      std::abs(a - b) <= kLeastRounding * std::abs(a);
             });
    });
  };
  return std::ranges::all_of(node.inputs, is_known) && !is_known(onnx::key_of(node));
}

}  // namespace

std::string key_of(const Proposal& proposal) {
  return proposal.node + "\n" + proposal.before + "\n" + proposal.after;
}

Search::Search(Workshop& workshop, TrialSpan& span)
    : shop(workshop),
      span(span),
      facts(workshop.reference, span.found),
      error_(span.found.agreement.error) {
  facts.numbers.insert(facts.numbers.begin(), shop.experience.numbers.begin(),
                       shop.experience.numbers.end());
}

bool Search::is_over() const { return found_ || span.cost() > budget_; }

bool Search::wants(const std::string& kind) const {
  return !is_over() && (!recalled_ || *recalled_ == shop.experience.kinds.contains(kind));
}

void Search::offer(Proposal proposal) {
  if (!wants(proposal.kind) ||
      (shop.mending != nullptr && shop.mending->failed.contains(key_of(proposal))))
    return;
  const std::optional<Tensor> result = span.result(proposal.patch);
  if (!result) return;
  const double error = span.distance(*result);
  // An error may be all in a few rows, and the rest of it rounding.
  if (!(error < error_)) return;
  const Agreement agreement = span.judge(*result);
  proposal.patch = span.completed(std::move(proposal.patch));
  if (agreement.agrees()) {
    found_ = {taken_, agreement};
    found_->edits.push_back(std::move(proposal));
    for (const Proposal& edit : found_->edits) shop.experience.kinds.insert(edit.kind);
  } else if (!proposal.fitted && !proposal.splice &&
             error < kPartialCure * (partial_ ? partial_->first : error_)) {
    partial_ = {error, std::move(proposal)};
  }
}

void Search::offer_fitted(const std::function<Proposal(double)>& propose,
                          const std::vector<double>& starts) {
  // Some number fits any one value.
  if (!wants(propose(starts[0]).kind) || span.found.expected.size() == 1) return;
  const std::optional<double> best = least_squares(
      [&](double number) {
        const std::optional<Tensor> result = span.result(propose(number).patch);
        return result ? std::optional(span.residual(*result)) : std::nullopt;
      },
      starts);
  if (!best || is_over()) return;
  Proposal proposal = propose(*best);
  proposal.fitted = true;
  offer(std::move(proposal));
  if (found_) add_new(shop.experience.numbers, {*best});
}

void Search::try_usual_edits() {
  for_nodes(*this, Work::signal, {try_attributes});
  if (shop.suspected == Cause::activation) {
    for_nodes(*this, Work::signal, {try_siblings});
    try_functions(*this);
  }
  try_weights(*this);
  for_nodes(*this, Work::signal,
            {try_stated_constants, try_removal, try_constants, try_siblings, try_operands});
  for (const Step step :
       {try_equal_constants, try_exchanges, try_functions, try_missing_terms, try_other_order})
    step(*this);
  for_nodes(*this, Work::signal, {try_transposes, try_attribute_pairs});
  // Masks and counts have few values, so an edit downstream of their fault may fit by chance.
  std::vector<onnx::Node> tables = span.nodes(Work::tables);
  if (!tables.empty() && !is_over())
    std::ranges::stable_partition(tables,
                                  [&](const onnx::Node& node) { return parts_ways(*this, node); });
  for (const onnx::Node& node : tables) {
    for (const NodeStep step :
         {try_attributes, try_removal, try_siblings, try_constants, try_operands})
      step(*this, node);
  }
  for_nodes(*this, Work::shapes, {try_constants, try_siblings});
}

std::optional<Search::Found> Search::run() {
  show_progress("trying edits of the candidate");
  const auto attempt = [&](std::optional<bool> recalled, bool usual) {
    budget_ = span.cost() + (shop.mending != nullptr ? kFixBudget : kCheckBudget);
    recalled_ = recalled;
    if (usual) try_usual_edits();
    if (!usual && shop.mending != nullptr) try_splice(*this);
  };
  // Of all the edits that are tried, some fit one value by chance. So only what the reference
  // itself holds may go in: its operations, its weights, or one more term with a number of its own.
  if (span.found.expected.size() == 1) {
    attempt(std::nullopt, false);
    budget_ = span.cost() + kCheckBudget;
    try_weights(*this);
    try_missing_terms(*this);
    return found_;
  }
  attempt(true, true);
  attempt(true, false);
  attempt(false, true);
  if (shop.mending == nullptr || found_) return found_;
  // A splice replaces all of the span, so it is tried on the nodes as they are.
  const auto partial = std::exchange(partial_, std::nullopt);
  attempt(false, false);
  const std::optional<Found> spliced = std::exchange(found_, std::nullopt);
  for (partial_ = partial; partial_ && !found_ && taken_.size() + 1 < kMostEdits;) {
    error_ = partial_->first;
    span.take(taken_.emplace_back(std::move(partial_->second)).patch);
    partial_.reset();
    attempt(std::nullopt, true);
  }
  if (found_ && spliced) shop.experience.kinds.erase(spliced->edits[0].kind);
  return found_ ? found_ : spliced;
}

std::optional<Search::Found> Search::run(Step step) {
  budget_ = span.cost() + kCheckBudget;
  step(*this);
  return found_;
}

}  // namespace driftline
