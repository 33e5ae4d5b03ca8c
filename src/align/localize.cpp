#include "align/localize.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "graph/operators.h"
#include "support/lists.h"

namespace driftline {
namespace {

constexpr std::size_t kOptionsEach = 5;
constexpr std::size_t kOptionsPaired = 4;
constexpr std::size_t kMostValues = 48;

}  // namespace

struct Localizer::Search {
  const Divergence& found;
  std::vector<std::string> names;  // the candidate's tensors before the end, latest first
  std::optional<Trial> best;
};

Divergence Localizer::compare(const Pair& end, const std::vector<Pair>& given) const {
  Divergence found{end};
  std::set<std::string> starts;
  const auto start_from = [&](const Pair& pair) {
    if (pair.value == end.value) return;
    found.context.values[pair.value] = pair.tensor;
    starts.insert(pair.name);
  };
  for (const auto& [value, pair] : paired_) start_from(pair);
  std::ranges::for_each(given, start_from);
  found.expected = at_.replay.evaluate(end.value, found.context);
  found.operations = at_.replay.span(end.value, found.context);
  found.nodes = at_.window.span(end.name, starts);
  found.uncertainty = at_.window.uncertainty(found.nodes);
  found.agreement =
      at_.judge.judge(end.value, found.expected, end.tensor, found.uncertainty, found.context);
  return found;
}

void Localizer::explain(const Pair& end, int reader, bool faint, const std::string& used_for) {
  std::vector<Pair> given;
  Divergence found = compare(end, given);
  while (!found.agreement.agrees()) {
    const std::optional<Trial> trial = best_substitution(found);
    const bool several = trial && (trial->pairs.size() > 1 || !trial->clears);
    if (!trial || (several && given.empty() && at_.is_one_fault && at_.is_one_fault(found))) {
      found.reader = reader;
      found.used_for = used_for;
      found.faint = faint;
      // To bound memory, the walk pins old values that never matched, and drops what they were made
      // from. If this span starts at one, the fault may lie before it, so it cannot be localized.
      const auto lose_place = [&](ValueId value) {
        const Provenance& state = at_.provenance[value];
        if (!state.unconfirmed || !at_.replay.is_pinned(value) ||
            found.context.values.contains(value) || state.depth < 2)
          return;
        if (found.local || state.origin < found.operations[0])
          found.operations.insert(found.operations.begin(), state.origin);
        found.local = false;
      };
      lose_place(end.value);
      for (const int index : std::vector(found.operations))
        std::ranges::for_each(at_.graph.operations[index].inputs, lose_place);
      handler_(found);
      break;
    }
    for (const Pair& pair : trial->pairs) {
      const auto reads = [&](int index) {
        return contains(at_.graph.operations[index].inputs, pair.value);
      };
      explain(pair, *std::ranges::find_if(found.operations, reads), faint, end.name);
      given.push_back(pair);
    }
    found = compare(end, given);
  }
  if (is_unconfirmed(end.value)) paired_.emplace(end.value, end);
}

std::vector<Pair> Localizer::options(const Search& search, ValueId value, std::size_t most) {
  const Divergence& found = search.found;
  const Tensor expected = at_.replay.evaluate(value, found.context);
  // The disagreeing tensor is no stand-in for its own operand, unless the operation is an identity.
  const Operation& last = *at_.graph.producer(found.end.value);
  const bool same = contains(last.inputs, value) &&
                    (last.is_data_movement() || identical(expected, found.expected));
  const std::string end_source = at_.window.source_of(found.end.name);
  std::vector<Pair> pairs;
  for (const Guess& guess :
       at_.matcher.guesses(value, expected, search.names, is_unconfirmed(value))) {
    if (pairs.size() == most) break;
    if (!same && at_.window.source_of(guess.name) == end_source) continue;
    Pair pair = at_.matcher.pair(value, expected, guess);
    // Nor is a copy of it: a norm of its own result changes nothing, and would seem to clear it.
    if (!same && !is_unconfirmed(value) && identical(pair.tensor, found.end.tensor)) continue;
    if (!is_unconfirmed(value) &&
        (at_.judge.distance(value, expected, pair.tensor) == 0 || is_miswired(pair, found)))
      continue;
    pairs.push_back(std::move(pair));
  }
  return pairs;
}

// Whether an aligned value would be replaced by a tensor that is aligned with another value. That
// is a wrong operand of the operation under test, not an error in either tensor.
bool Localizer::is_miswired(const Pair& pair, const Divergence& found) const {
  const std::string source = at_.window.source_of(pair.name);
  if (!at_.window.is_matched(source)) return false;
  ValueId root = pair.value;
  while (!at_.replay.is_pinned(root) && !found.context.values.contains(root) &&
         at_.graph.producer(root) != nullptr) {
    const std::vector<ValueId>& inputs = at_.graph.producer(root)->inputs;
    root = *std::ranges::find_if(inputs,
                                 [&](ValueId input) { return at_.graph.is_activation(input); });
  }
  const Tensor expected = at_.replay.evaluate(root, found.context);
  const auto guesses = at_.matcher.guesses(root, expected, {&source, 1}, true);
  return guesses.empty() || guesses[0].error > 0;
}

// Returns true once a substitution clears the end. With `subtle`, one that merely does no harm
// counts: beside a gross fault, repairing a slight one changes next to nothing.
bool Localizer::try_out(Search& search, std::vector<Pair> pairs, bool subtle) {
  const Divergence& found = search.found;
  Change change = found.context;
  for (const Pair& pair : pairs) change.values[pair.value] = pair.tensor;
  const auto result = at_.replay.attempt(found.end.value, change);
  if (!result) return false;
  const double error = at_.judge.distance(found.end.value, *result, found.end.tensor);
  const double before = found.agreement.error;
  if (!(error < std::min(kPartialCure * before, kNoCure)) && !(subtle && error < 1.05 * before))
    return false;
  std::set<std::string> starts;
  for (const Pair& pair : pairs) starts.insert(pair.name);
  std::vector<int> between = at_.window.span(found.end.name, starts);
  std::erase_if(between,
                [&](int index) { return !std::ranges::binary_search(found.nodes, index); });
  const bool clears = at_.judge
                          .judge(found.end.value, *result, found.end.tensor,
                                 at_.window.uncertainty(between), change)
                          .agrees();
  if (!clears && (!is_unconfirmed(found.end.value) || result->size() < kFewestValues)) return false;
  if (clears || !search.best || error < 0.5 * search.best->error)
    search.best = {std::move(pairs), error, clears};
  return clears;
}

std::optional<Localizer::Trial> Localizer::best_substitution(const Divergence& found) {
  // Where the reference only moves values, the fault is here unless the candidate computes.
  const auto moves = [&](int index) {
    return onnx::is_data_movement(at_.window.flow().node(index));
  };
  const bool only_moves =
      std::ranges::all_of(found.nodes, moves) || at_.window.is_matched(found.end.name);
  if (!is_unconfirmed(found.end.value) && only_moves) return std::nullopt;
  if (only_lacks_past(found)) return std::nullopt;
  Search search{found, {found.end.name}};
  for (const int index : std::views::reverse(found.nodes)) {
    for (const std::string& name : at_.window.flow().reads(index)) {
      const bool signal = at_.window.flow().value(name).basis == Basis::activation;
      if (signal && !contains(search.names, name)) search.names.push_back(name);
    }
  }
  if (!try_singly(search)) try_in_pairs(search);
  return search.best;
}

// Whether zeroing a recurrent state explains the divergence. That is tried first: in `state *
// decay`, any tiny tensor in place of `decay` would seem to explain a lost state too.
bool Localizer::only_lacks_past(const Divergence& found) const {
  for (const int index : found.operations) {
    for (const ValueId input : at_.graph.operations[index].inputs) {
      const Value& value = at_.graph.values[input];
      if (!value.is_past() || at_.graph.operations[index].is({"cat"})) continue;
      const Change lost = found.context.with(
          input, make_tensor(value.shape, std::vector<float>(element_count(value.shape))));
      const auto result = at_.replay.attempt(found.end.value, lost);
      if (result &&
          at_.judge.judge(found.end.value, *result, found.end.tensor, found.uncertainty, lost)
              .agrees())
        return true;
    }
  }
  return false;
}

bool Localizer::is_open(const Search& search, ValueId value) const {
  return at_.graph.is_activation(value) && !at_.patterns.inner.contains(value) &&
         !search.found.context.values.contains(value);
}

bool Localizer::try_singly(Search& search) {
  const Divergence& found = search.found;
  std::set<ValueId> tried;
  for (const int index : std::views::reverse(found.operations)) {
    for (const ValueId value : at_.graph.operations[index].inputs) {
      if (!is_open(search, value) || tried.size() == kMostValues || !tried.insert(value).second)
        continue;
      bool closest = true;
      for (const Pair& pair : options(search, value, kOptionsEach)) {
        bool subtle = false;
        if (std::exchange(closest, false) && is_unconfirmed(value) &&
            !at_.window.is_matched(at_.window.source_of(pair.name))) {
          const double distance =
              at_.judge.distance(value, at_.replay.evaluate(value, found.context), pair.tensor);
          subtle = distance < 0.1 * std::min(found.agreement.error, 1.0);
        }
        if (try_out(search, {pair}, subtle)) return true;
      }
    }
  }
  return false;
}

// Both operands may be wrong, so that neither helps alone.
void Localizer::try_in_pairs(Search& search) {
  const auto open = [&](ValueId value) { return is_open(search, value); };
  for (const int index : std::views::reverse(search.found.operations)) {
    const std::vector<ValueId>& inputs = at_.graph.operations[index].inputs;
    if (inputs.size() != 2 || !std::ranges::all_of(inputs, open)) continue;
    const std::vector<Pair> seconds = options(search, inputs[1], kOptionsPaired);
    std::optional<Trial> partial = std::exchange(search.best, std::nullopt);
    for (const Pair& first : options(search, inputs[0], kOptionsPaired)) {
      for (const Pair& second : seconds) {
        if (try_out(search, {first, second}, false)) return;
      }
    }
    search.best = std::move(partial);
  }
}

}  // namespace driftline
