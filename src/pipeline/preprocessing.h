// Judges a runtime's pixels or audio features against the reference processor's.
//
// The floor is what the input's own rounding explains: one level of an 8-bit picture, or the last
// bit of a 16-bit sound. Past that, the reference's processor is made to commit each known fault,
// and the cause is the one after which the two agree to the floor.
#pragma once
#include <optional>

#include "pipeline/stages.h"
#include "verdict/finding.h"

namespace driftline {

struct MediaDifference {
  Finding fault;
  bool named = false;   // a known fault accounts for most of it
  bool slight = false;  // it is within the margin that two decoders of one file may need
};

// The largest float tensor, which holds the pixels or features; null if there is none.
const std::pair<const std::string, Tensor>* main_tensor(const TensorMap& tensors);

// `actual` is of the prompt that `stages` composed last. Both are empty if the two agree.
std::optional<MediaDifference> compare_pixels(Stages& stages, const Tensor& actual);
std::optional<MediaDifference> compare_sound(Stages& stages, const Tensor& actual);

}  // namespace driftline
