// The scalar constants that a reference uses, and the forms in which an exporter may store them.
#pragma once
#include <optional>
#include <vector>

#include "reference/reference.h"

namespace driftline {

class KnownConstants {
 public:
  explicit KnownConstants(Reference& reference);

  // The one known constant that `dtype` would store as `value`, if there is exactly one.
  [[nodiscard]] std::optional<double> original(double value, DType dtype) const;

  [[nodiscard]] bool is_known(double value) const;

 private:
  std::vector<double> values_;
};

}  // namespace driftline
