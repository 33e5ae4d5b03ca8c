// The forward passes of a stored run, and the tokens that each was fed.
#pragma once
#include <span>
#include <string_view>
#include <vector>

#include "driftline/trace.h"

namespace driftline {

// The ranks that ran one step on the same inputs. Points into the trace.
struct ForwardPass {
  int step = 0;
  std::vector<NamedTensor> inputs;
  std::vector<const Record*> records;  // all but the inputs, in execution order on each rank

  [[nodiscard]] const Tensor* input(std::initializer_list<std::string_view> names) const;
  // The token ids, and their positions; null if the pass has none.
  [[nodiscard]] const Tensor* ids() const;
  [[nodiscard]] const Tensor* positions() const { return input({"positions", "position_ids"}); }
};

// The passes of one stream, by step. `records` are in execution order, and `is_input` marks inputs.
std::vector<ForwardPass> passes_of(std::span<const Record* const> records, std::string_view stream,
                                   bool (*is_input)(const Record&));

// The trace's streams, with `draft` last; "" stands for tensors that are in none.
std::vector<std::string> streams_of(const Trace& trace);

// For Edge-LLM's EDGELLM_FORCE_TOKENS_FILE: a line for each sequence, of the tokens that followed
// its prompt. Throws Error if the trace does not hold them.
std::string forced_tokens(const Trace& trace);

}  // namespace driftline
