// Decides which tensor of the candidate stands for which of the reference. Pairs never cross
// streams, steps or ranks.
#pragma once
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "driftline/trace.h"

namespace driftline {

// Why two tensors are taken to be the same place; the surest first.
enum class PairedBy : std::uint8_t { name, module, value };

std::string_view basis_name(PairedBy basis);

struct RecordPair {
  const Record* reference = nullptr;
  const Record* candidate = nullptr;
  PairedBy basis = PairedBy::name;
  // The first of the reference tensors just before this one that have no pair; null if none.
  const Record* first_unpaired = nullptr;
};

// Points into both traces.
struct Pairing {
  std::vector<RecordPair> pairs;  // by stream, then in execution order
  std::vector<const Record*> reference_only;
  std::vector<const Record*> candidate_only;
  // The first tensor of a reference run that goes on past its last pair while the candidate's does
  // too, so that nothing vouches for how the runs end. Null if there is none.
  const Record* loose_end = nullptr;
};

// Pairs by name, then by module, then by size and value. Two lone tensors are always a pair.
Pairing pair_records(const Trace& reference, const Trace& candidate);

// The name, with the stream, step and rank where those are not the default.
std::string label_of(const Record& record);

}  // namespace driftline
