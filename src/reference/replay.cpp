#include "reference/replay.h"

#include <algorithm>

namespace driftline {

Change Change::with(const Change& other) const {
  Change both = *this;
  for (const auto& [value, tensor] : other.values) both.values[value] = tensor;
  both.edits.insert(both.edits.end(), other.edits.begin(), other.edits.end());
  return both;
}

void Replay::pin(ValueId value, const Tensor& tensor) {
  held_[value] = tensor;
  pinned_.insert(value);
}

void Replay::drop(ValueId value) {
  held_.erase(value);
  pinned_.erase(value);
}

void Replay::keep_only(const std::set<ValueId>& values) {
  std::erase_if(held_, [&](const auto& item) { return !values.contains(item.first); });
  std::erase_if(pinned_, [&](ValueId value) { return !values.contains(value); });
}

std::vector<int> Replay::ancestors(const std::vector<ValueId>& targets, const Stop& stop) const {
  std::set<int> operations;
  std::vector<ValueId> waiting = targets;
  while (!waiting.empty()) {
    const ValueId value = waiting.back();
    waiting.pop_back();
    const int index = graph_.values[value].producer;
    if (index < 0 || stop(value) || !operations.insert(index).second) continue;
    waiting.insert(waiting.end(), graph_.operations[index].inputs.begin(),
                   graph_.operations[index].inputs.end());
  }
  return {operations.begin(), operations.end()};
}

std::vector<int> Replay::span(ValueId target, const Change& change) const {
  return ancestors(
      {target}, [&](ValueId value) { return is_pinned(value) || change.values.contains(value); });
}

std::vector<Tensor> Replay::evaluate(const std::vector<ValueId>& targets, const Change& change) {
  // A held value is still good unless the change lies behind it.
  std::set<ValueId> stale;
  if (!change.values.empty() || !change.edits.empty()) {
    const auto changed = [&](ValueId value) { return change.values.contains(value); };
    for (const int index :
         ancestors(targets, [&](ValueId value) { return is_pinned(value) || changed(value); })) {
      const Operation& operation = graph_.operations[index];
      const bool edited =
          std::ranges::find(change.edits, index, &Edit::operation) != change.edits.end();
      if (edited || std::ranges::any_of(operation.inputs, [&](ValueId value) {
            return changed(value) || stale.contains(value);
          })) {
        stale.insert(operation.outputs.begin(), operation.outputs.end());
      }
    }
  }
  const auto known = [&](ValueId value) {
    return change.values.contains(value) || is_pinned(value) ||
           (is_held(value) && !stale.contains(value));
  };
  if (targets.size() == 1 && known(targets[0])) {
    const auto changed = change.values.find(targets[0]);
    return {changed != change.values.end() ? changed->second : held_.at(targets[0])};
  }
  return run(ancestors(targets, known), targets, change, {}, 0);
}

std::optional<Tensor> Replay::attempt(ValueId target, const Change& change) {
  try {
    return evaluate(target, change);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::vector<Tensor> Replay::disturbed(const std::vector<ValueId>& targets, const Change& change,
                                      const Disturb& disturb, int seed) {
  const auto given = [&](ValueId value) {
    return is_pinned(value) || change.values.contains(value);
  };
  return run(ancestors(targets, given), targets, change, disturb, seed);
}

std::vector<Tensor> Replay::run(const std::vector<int>& operations,
                                const std::vector<ValueId>& targets, const Change& change,
                                const Disturb& disturb, int seed) {
  std::map<ValueId, Tensor> feeds;
  std::map<ValueId, std::size_t> last_reader;
  const auto supply = [&](ValueId value) {
    const bool made_here = std::ranges::binary_search(operations, graph_.values[value].producer);
    if (const auto changed = change.values.find(value); changed != change.values.end()) {
      feeds[value] = changed->second;
    } else if (is_pinned(value) || (is_held(value) && !made_here)) {
      feeds[value] = held_.at(value);
    }
  };
  std::vector<Step> steps;
  for (const int index : operations) {
    const Operation& operation = graph_.operations[index];
    for (const ValueId input : operation.inputs) {
      last_reader[input] = steps.size();
      supply(input);
      if (!substitute_ || feeds.contains(input) || graph_.values[input].basis != Basis::fixed)
        continue;
      if (const auto rounded = substitute_(input, operation)) feeds[input] = *rounded;
    }
    Step& step = steps.emplace_back(Step{index});
    std::ranges::copy_if(change.edits, std::back_inserter(step.edits),
                         [&](const Edit& edit) { return edit.operation == index; });
    if (disturb) disturb(step);
  }
  for (const ValueId target : targets) {
    supply(target);
    last_reader.erase(target);
  }
  for (const auto& [value, step] : last_reader) steps[step].drop.push_back(value);
  return reference_.run(steps, feeds, targets, seed);
}

}  // namespace driftline
