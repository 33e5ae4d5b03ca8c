#include "compare/pairing.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>

#include "compare/match_values.h"
#include "compare/order.h"
#include "support/text.h"

namespace driftline {
namespace {

using PassKey = std::tuple<std::string_view, int, int>;  // stream, step, rank

std::map<PassKey, Pass> passes_of(const Trace& reference, const Trace& candidate) {
  std::map<PassKey, Pass> passes;
  for (const Record* record : in_execution_order(reference)) {
    passes[{record->stream, record->step, record->rank}].reference.push_back(record);
  }
  for (const Record* record : in_execution_order(candidate)) {
    passes[{record->stream, record->step, record->rank}].candidate.push_back(record);
  }
  for (auto& [key, pass] : passes) pass.matches.resize(pass.reference.size());
  return passes;
}

// Exporters number their tensors, so one name can stand for different nodes in two graphs.
bool name_is_coincidence(const Record& reference, const Record& candidate) {
  return reference.role == Role::intermediate && !reference.node.empty() &&
         !candidate.node.empty() && reference.operation != candidate.operation;
}

// The nth use of a name pairs with its nth use on the other side.
void match_names(Pass& pass) {
  std::unordered_map<std::string_view, std::vector<std::size_t>> unused(pass.candidate.size());
  for (std::size_t i = pass.candidate.size(); i-- > 0;) {
    unused[pass.candidate[i]->name].push_back(i);
  }
  for (std::size_t i = 0; i < pass.reference.size(); ++i) {
    const auto found = unused.find(pass.reference[i]->name);
    if (found == unused.end() || found->second.empty()) continue;
    const std::size_t index = found->second.back();
    found->second.pop_back();
    if (!name_is_coincidence(*pass.reference[i], *pass.candidate[index])) {
      pass.matches[i] = RecordMatch{index, PairedBy::name};
    }
  }
}

struct PlacedPair {
  std::size_t position;
  RecordPair pair;
};

void collect(const Pass& pass, bool by_candidate, std::vector<PlacedPair>& placed,
             Pairing& pairing) {
  std::vector<bool> used(pass.candidate.size());
  const Record* trailing = nullptr;
  bool ends_paired = false;
  for (std::size_t i = 0; i < pass.reference.size(); ++i) {
    const Record* reference = pass.reference[i];
    if (const std::optional<RecordMatch>& match = pass.matches[i]) {
      used[match->index] = true;
      const Record* candidate = pass.candidate[match->index];
      placed.push_back(
          {by_candidate ? match->index : i, {reference, candidate, match->basis, trailing}});
      ends_paired |= reference->role == Role::output || candidate->role == Role::output;
      trailing = nullptr;
    } else {
      pairing.reference_only.push_back(reference);
      if (trailing == nullptr) trailing = reference;
    }
  }
  for (std::size_t i = 0; i < used.size(); ++i) {
    if (!used[i]) pairing.candidate_only.push_back(pass.candidate[i]);
  }
  if (pairing.loose_end == nullptr && !ends_paired && !used.empty() && !used.back()) {
    pairing.loose_end = trailing;
  }
}

}  // namespace

std::string_view basis_name(PairedBy basis) {
  if (basis == PairedBy::name) return "name";
  return basis == PairedBy::module ? "module" : "value";
}

Pairing pair_records(const Trace& reference, const Trace& candidate) {
  Pairing pairing;
  if (reference.records.size() == 1 && candidate.records.size() == 1 &&
      reference.records[0].stream == candidate.records[0].stream) {
    pairing.pairs.push_back({reference.records.data(), candidate.records.data()});
    return pairing;
  }
  std::vector<PlacedPair> placed;
  for (auto& [key, pass] : passes_of(reference, candidate)) {
    match_names(pass);
    match_values(pass);
    collect(pass, !reference.ordered && candidate.ordered, placed, pairing);
  }
  // Ranks run side by side and feed each other, so their tensors interleave.
  std::ranges::stable_sort(placed, {}, [](const PlacedPair& entry) {
    const Record& record = *entry.pair.reference;
    return std::tuple(std::string_view(record.stream), record.step, entry.position);
  });
  pairing.pairs.reserve(placed.size());
  for (const PlacedPair& entry : placed) pairing.pairs.push_back(entry.pair);
  return pairing;
}

std::string label_of(const Record& record) {
  std::string label = record.name;
  if (!record.stream.empty()) label += " in " + record.stream;
  if (record.step != 0) label += fmt::format(" at step {}", record.step);
  if (record.rank != 0) label += fmt::format(" on rank {}", record.rank);
  return label;
}

}  // namespace driftline
