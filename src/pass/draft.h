// What a speculative draft is fed: the hidden states of its target, on the same tokens.
#pragma once

#include "diagnose/recorded.h"
#include "trace/sequences.h"

namespace driftline {

// What enters each layer, what leaves the last, and what the head reads.
std::vector<ValueId> hidden_states(const ReferenceGraph& graph);

class TargetStates {
 public:
  using Ids = std::vector<std::int64_t>;

  // `states` are the hidden_states() of a sequence of the target's.
  void add(Ids ids, std::vector<Carried> states) {
    targets_.emplace_back(std::move(ids), std::move(states));
  }

  // The draft's sequences that follow one of the target's.
  [[nodiscard]] Sequences thread_draft(const std::vector<ForwardPass>& passes) const;

  // For one of those. `layers` may count from the end. Throws Error, at `draft`, if one is not
  // there.
  [[nodiscard]] Features features(const Ids& ids, std::vector<int> layers,
                                  const std::string& draft) const;

 private:
  [[nodiscard]] const std::vector<Carried>* states_for(const Ids& ids) const;

  std::vector<std::pair<Ids, std::vector<Carried>>> targets_;
};

}  // namespace driftline
