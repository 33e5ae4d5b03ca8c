// Reads the candidate's cache as the reference's.
//
// A port may order the axes otherwise, stack or join keys with values, stack layers, permute the
// channels of a head, drop the rows behind a window, or write into a longer buffer. Each is an
// explicit map, fitted once on the prefill's values, that must then hold at every step.
#pragma once
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "graph/model.h"
#include "reference/graph.h"

namespace driftline {

// One tensor of the reference's cache, after the prefill.
struct ReferenceState {
  std::string name;
  StateKind kind;
  Tensor tensor;
};

// Where the candidate holds one tensor of the reference's cache.
struct CacheMapping {
  std::string output;  // the candidate's
  std::string name;    // the reference's
  StateKind kind;
  int axis = -1;  // of the candidate's rows
  // With the axis of rows taken out of both: the candidate's position for each of the reference's.
  std::vector<std::int64_t> source;
  bool permuted = false;
  bool confirmed = false;  // values have shown the order of the channels
  bool wraps = true;       // token t is in row t modulo the length; otherwise the last is last
  bool settled = false;    // values have shown which of the two it is
};

// The tokens of a generation so far.
struct Tokens {
  Tensor mask;             // [rows, tokens]; zero marks padding
  std::int64_t added = 0;  // by the present pass
  bool compact = false;    // the candidate's cache has no rows for padding
};

// `likely` are the outputs that are a cache for certain, with their axis of rows if that is known
// and -1 if not. Where values cannot pair those, names and order do.
std::vector<CacheMapping> map_cache(std::span<const ReferenceState> states,
                                    const std::vector<std::string>& outputs,
                                    const TensorMap& results,
                                    const std::map<std::string, int>& likely, const Tokens& tokens);

// The candidate's values in place of `expected`, which is the whole tensor or its last rows. What
// the candidate does not hold keeps its value. Empty if the shape no longer fits.
std::optional<Tensor> read_cache(CacheMapping& mapping, const Tensor& candidate,
                                 const Tensor& expected, const Tokens& tokens);

struct RowChanges {
  bool earlier = false;          // a row of an earlier token changed
  std::set<std::int64_t> stray;  // rows of no token that were written
};
RowChanges changed_rows(const CacheMapping& mapping, const Tensor& past, const Tensor& present,
                        const Tokens& tokens);

}  // namespace driftline
