// Decides which value of the reference each dumped tensor is. Nothing is judged here.
//
// The reference runs through, and each tensor goes to the value that it resembles most. That fails
// after a gross fault, so the run goes on from the dump's own tensor wherever one is known to be a
// certain value: by its name, or because feeding it in as that value reproduces a later tensor,
// which cannot happen by chance.
#pragma once
#include "align/observations.h"
#include "reference/replay.h"

namespace driftline {

// In the order of their values. Tensors that resemble nothing are left out.
std::vector<TensorMatch> place(Reference& reference, const Replay::Substitute& substitute,
                               const std::vector<Observation>& observations);

// How far the tensors are, on average, from the values that they resemble most.
double misfit(Reference& reference, const Replay::Substitute& substitute,
              const std::vector<Observation>& observations);

// As sample_distance, between a placed tensor and what the reference makes of its value.
double distance_to(const TensorMatch& match, const Tensor& expected);

}  // namespace driftline
