// What the reference has around a divergence, for edits to take their values from.
#pragma once
#include <optional>
#include <string>
#include <vector>

#include "align/divergence.h"
#include "reference/reference.h"

namespace driftline {

// A weight, buffer, mask or table of the reference.
struct Given {
  ValueId value = -1;
  std::string name;  // for people
  Tensor tensor;
  bool fixed = false;  // it is the same for all inputs
};

// A convolution's weight and bias, with the batch norm after it folded in.
struct Folded {
  std::string name;
  Tensor weight;
  Tensor bias;
  int norm = -1;  // its operation
};

class Facts {
 public:
  // Borrows both.
  Facts(Reference& reference, const Divergence& divergence);

  std::vector<double> numbers;  // the operations' arguments and scalars, nearest first
  std::vector<Shape> lists;     // and their lists of integers

  // The numbers with their reciprocals and roots, as exporters store them.
  [[nodiscard]] std::vector<double> forms() const;
  [[nodiscard]] Shape integers() const;
  // Those that the operations on activations read come first.
  const std::vector<Given>& tensors();
  const std::vector<Folded>& folded();

 private:
  Reference& reference_;
  const Divergence& found_;
  std::optional<std::vector<Given>> tensors_;
  std::optional<std::vector<Folded>> folded_;
};

}  // namespace driftline
