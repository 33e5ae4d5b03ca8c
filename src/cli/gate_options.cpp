#include "cli/gate_options.h"

#include "driftline/error.h"
#include "support/process.h"

namespace driftline {

void GateOptions::add_to(std::vector<Option>& options) {
  options.insert(
      options.end(),
      {{"--max-kl", &max_kl_, "X", "Fail a model whose mean KL per token, in nats, is higher"},
       {"--max-error", &max_error_, "X", "Fail a model whose output error (relative L2) is higher"},
       {"--min-top1", &min_top1_, "X", "Fail a model whose top-1 agreement, from 0 to 1, is lower"},
       {"--test", &tests_, "'COMMAND {}'",
        "Fail a model unless this exits with 0; {} is its path, and no shell is used"},
       {"--contract", &file_, "FILE", "A TOML file of these limits, a test, inputs and a seed"}});
}

Contract GateOptions::contract(InputRequest& inputs) const {
  const auto limit = [](const char* flag, double value, double most) {
    return value == kUnset ? std::nullopt : std::optional(checked_limit(flag, value, most));
  };
  Contract contract = file_.empty() ? Contract() : read_contract(file_);
  tighten(contract.gate,
          {limit("--max-kl", max_kl_, -kUnset), limit("--max-error", max_error_, -kUnset),
           limit("--min-top1", min_top1_, 1)});
  for (const std::string& test : tests_) contract.tests.push_back(split_words(test));
  for (const std::vector<std::string>& test : contract.tests) {
    if (test.empty()) throw Error("the test is empty").help("give it as 'COMMAND {}'");
  }
  apply_inputs(contract, inputs);
  return contract;
}

std::vector<std::filesystem::path> GateOptions::with_files(
    std::vector<std::filesystem::path> paths) const {
  if (file_.empty()) return paths;
  paths.emplace_back(file_);
  try {
    paths.emplace_back(read_contract(file_).inputs);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the command itself reports it
  }
  return paths;
}

}  // namespace driftline
