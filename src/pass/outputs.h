// Pairs the candidate's outputs with the reference's, and tells whether they can be judged.
#pragma once

#include "align/walk.h"
#include "verdict/evidence.h"

namespace driftline {

struct Outputs {
  std::vector<OutputPair> pairs;
  std::vector<OutputError> errors;    // one for each pair
  std::vector<std::string> unpaired;  // the candidate's, described
};

// Pairs by name, then by value, then by shape and order. The reference has recorded its pass.
Outputs pair_outputs(Reference& reference, const std::vector<onnx::Port>& ports,
                     const TensorMap& results);

// Measures a recorded output. What a mask calls padding is left out only if it behaves so; if not,
// the graph forgets its padding.
OutputError measure_recorded(Reference& reference, const ReferenceOutput& output,
                             const std::string& name, const Tensor& result);

// For a candidate none of whose outputs could be paired.
Finding doubt_shapes(const ReferenceGraph& graph);

// A doubt, if the analysed pass is random or needs weights that its checkpoint lacks.
std::optional<Finding> doubt_reference(Reference& reference);

// For a value that is all NaN on both sides.
std::string describe_vacuous(const ReferenceGraph& graph, ValueId value);

}  // namespace driftline
