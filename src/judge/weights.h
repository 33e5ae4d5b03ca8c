// Judges a stored weight against the reference's, by the step that the reference's data needs.
#pragma once
#include <optional>
#include <vector>

#include "graph/stored_weights.h"

namespace driftline {

// A stored weight and the reference's, both as [rows, columns] in the reference's order.
struct WeightViews {
  Tensor reference;
  Tensor values;
  std::optional<Tensor> groups;  // quantized only
};

struct WeightRelation {
  enum class Kind : std::uint8_t {
    same,        // up to fp32 rounding
    rounded,     // up to the rounding that its precision needs
    too_coarse,  // quantized with a far larger step than it needs
    clipped,     // quantized with a far smaller range than it needs
    different,
  };

  Kind kind = Kind::different;
  // A folded norm or calibration multiplies rows or columns. Whether the rest of the graph makes
  // up for that is for the replay to say. Empty means ones.
  std::vector<float> row_scales;
  std::vector<float> column_scales;
  double error = 0;        // relative L2, after those scales
  double needed = 0;       // the same measure, for right rounding
  double uncertainty = 0;  // how well the scales are known
  double step_ratio = 1;   // the step or range used, over the one needed
  double squares = 0;      // of the reference, which those errors are relative to
  std::vector<std::int64_t> bad_rows;

  [[nodiscard]] bool faithful() const { return kind == Kind::same || kind == Kind::rounded; }
  [[nodiscard]] bool misquantized() const {
    return kind == Kind::too_coarse || kind == Kind::clipped;
  }
  [[nodiscard]] bool rescaled() const { return !row_scales.empty() || !column_scales.empty(); }

  // The stored values with the scales divided out.
  [[nodiscard]] Tensor unscaled(const WeightViews& views) const;
};

WeightRelation relate(const WeightViews& views, const onnx::StoredWeight& stored);

// The relative rounding that a weight with no known original may carry. The
// candidate's own step counts only up to the margin over what the values' range needs.
// `narrow_step` is that of the graph's narrow floats, from which an fp32 table may have been
// folded.
double own_uncertainty(const onnx::StoredWeight& stored, double narrow_step);

}  // namespace driftline
