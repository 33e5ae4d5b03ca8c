// The candidate's stored weights, each as it could stand in for one of the reference's.
#pragma once
#include <functional>

#include "diagnose/inquiry.h"

namespace driftline {

struct StandIn {
  int operation = -1;
  ValueId value = -1;
  const onnx::StoredWeight* stored = nullptr;
  Layout layout;
  Tensor expected;  // the reference's weight, with any BatchNorm that the candidate folds into it
  Change change;    // puts the candidate's in its place, less any BatchNorm folded into it
};

// Visits those that explain the divergence, until `visit` returns true. Biases are left out.
void for_each_stand_in(Inquiry& inquiry, const std::function<bool(const StandIn&)>& visit);

// What the relation says is wrong with a weight, for a report; cause is `weights` or
// `quantization`.
Finding weight_fault(const WeightRelation& relation, const onnx::StoredWeight& stored,
                     const std::string& name);

}  // namespace driftline
