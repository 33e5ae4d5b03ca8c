// The options that make up a contract.
#pragma once
#include <limits>
#include <string>
#include <vector>

#include "cli/command.h"
#include "verdict/contract.h"

namespace driftline {

class GateOptions {
 public:
  // The options point into this object.
  void add_to(std::vector<Option>& options);

  // The file's terms and the flags' together. Gives `inputs` the file's inputs and seed.
  [[nodiscard]] Contract contract(InputRequest& inputs) const;

  // Adds the contract and its inputs to the files that a command reads.
  [[nodiscard]] std::vector<std::filesystem::path> with_files(
      std::vector<std::filesystem::path> paths) const;

 private:
  static constexpr double kUnset = -std::numeric_limits<double>::max();

  double max_kl_ = kUnset;
  double max_error_ = kUnset;
  double min_top1_ = kUnset;
  std::vector<std::string> tests_;
  std::string file_;
};

}  // namespace driftline
