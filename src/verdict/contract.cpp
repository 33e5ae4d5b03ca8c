#include "verdict/contract.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "driftline/error.h"
#include "support/process.h"
#include "support/progress.h"
#include "support/toml.h"
#include "verdict/allowance.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

std::optional<double> limit_in(const Json& table, const std::string& key, double most) {
  if (!table.contains(key)) return std::nullopt;
  if (!table[key].is_number())
    throw Error("`" + key + "` is not a number").help("write it without quotes, as in 0.01");
  return checked_limit("`" + key + "`", table[key], most);
}

std::optional<int> count_in(const Json& table, const std::string& key, int least) {
  if (!table.contains(key)) return std::nullopt;
  const Json& value = table[key];
  if (!value.is_number_integer() || value < least || value > std::numeric_limits<int>::max()) {
    throw Error("`" + key +
                (value.is_number_integer() ? "` is out of range" : "` is no whole number"))
        .help("give a whole number from " + std::to_string(least) + " up");
  }
  return value.get<int>();
}

std::vector<std::string> allowances_in(const Json& list) {
  if (!list.is_array() || !std::ranges::all_of(list, &Json::is_string))
    throw Error("`allow` is not a list of texts").help(R"(write it as allow = ["activation"])");
  for (const std::string text : list) require_allowance(text);
  return list;
}

Contract contract_of(const Json& table, const fs::path& path) {
  if (count_in(table, "version", 1).value_or(1) != 1)
    throw Error("the contract is of a later version than 1").help("update driftline");
  require_keys(
      table,
      {"version", "max_kl", "max_error", "min_top1", "test", "inputs", "seed", "samples", "allow"},
      path);
  constexpr double kAny = std::numeric_limits<double>::max();
  Contract contract{.gate = {limit_in(table, "max_kl", kAny), limit_in(table, "max_error", kAny),
                             limit_in(table, "min_top1", 1)},
                    .seed = count_in(table, "seed", 0),
                    .samples = count_in(table, "samples", 1)};
  if (table.contains("test")) contract.tests.push_back(command_words(table["test"], path));
  if (table.contains("inputs")) {
    if (!table["inputs"].is_string()) throw Error("`inputs` is not a path").help("quote it");
    contract.inputs = path.parent_path() / table["inputs"].get<std::string>();
  }
  if (table.contains("allow")) contract.allow = allowances_in(table["allow"]);
  if (!has_limits(contract.gate) && contract.tests.empty() && contract.allow.empty())
    throw Error("the contract asks for nothing").help("give max_kl, max_error, min_top1 or test");
  return contract;
}

// A test with no `{}` gets the path as its last argument.
std::vector<std::string> with_path(std::vector<std::string> words, const std::string& path) {
  bool placed = false;
  for (std::string& word : words) {
    for (std::size_t at = word.find("{}"); at != std::string::npos;
         at = word.find("{}", at + path.size())) {
      word.replace(at, 2, path);
      placed = true;
    }
  }
  if (!placed && !words.empty()) words.push_back(path);
  return words;
}

}  // namespace

Contract read_contract(const fs::path& path) {
  const Json table = read_toml(path);
  try {
    return contract_of(table, path);
  } catch (Error& error) {
    throw std::move(error).at(path);
  }
}

double checked_limit(const std::string& name, double value, double most) {
  if (value >= 0 && value <= most) return value;
  throw Error(name + " is out of range")
      .help(most == 1 ? "give a share from 0 to 1" : "give a number from 0 up");
}

void tighten(Gate& gate, const Gate& other) {
  for (const auto limit : {&Gate::max_kl, &Gate::max_error}) {
    if (other.*limit && (!(gate.*limit) || other.*limit < gate.*limit)) gate.*limit = other.*limit;
  }
  gate.min_top1 = std::max(gate.min_top1, other.min_top1);
}

void apply_inputs(const Contract& contract, InputRequest& inputs) {
  std::error_code ignored;
  const bool others =
      !inputs.prompts.empty() || !inputs.images.empty() || !inputs.sounds.empty() ||
      (!inputs.file.empty() && !fs::equivalent(inputs.file, contract.inputs, ignored));
  if (!contract.inputs.empty() && others) {
    throw Error("the contract names its own inputs")
        .at(contract.inputs)
        .help("leave the inputs off the command line");
  }
  if (contract.seed && inputs.seed != 0 && inputs.seed != *contract.seed)
    throw Error("the contract names its own seed").help("leave out --seed");
  if (!contract.inputs.empty()) inputs.file = contract.inputs;
  inputs.seed = contract.seed.value_or(inputs.seed);
}

std::string failed_test(const Contract& contract, const fs::path& model, double seconds) {
  for (const std::vector<std::string>& test : contract.tests) {
    show_progress("running the test");
    // An absolute path cannot be taken for an option.
    const Finished finished = run_process(with_path(test, fs::absolute(model)), seconds);
    if (finished.failure.empty()) continue;
    const std::string said = finished.last_line();
    return "the test " + finished.failure + (said.empty() ? "" : ": " + said);
  }
  return "";
}

void add_tests(const Contract& contract, const fs::path& model, double seconds, Report& report) {
  if (contract.tests.empty()) return;
  const std::string failure = failed_test(contract, model, seconds);
  if (failure.empty()) {
    report.notes.emplace_back("the test passed");
  } else if (report.verdict == Verdict::fail) {
    report.notes.push_back(failure);
  } else {
    report.notes.push_back(report.headline);
    report.headline = "no fault found, but " + failure;
    report.verdict = Verdict::fail;
  }
}

}  // namespace driftline
