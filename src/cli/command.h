// What a subcommand is made of. Only main.cpp sees the argument parser, which is slow to compile.
#pragma once
#include <filesystem>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "driftline/report.h"

namespace driftline {

struct Option {
  std::string name;  // "--flag", "-o,--output", or "POSITIONAL" (always required)
  std::variant<std::string*, std::vector<std::string>*, int*, double*, bool*> target;
  std::string value;  // what --help calls the value, such as "FILE"
  std::string help;
  bool required = false;
};

// Options that every command takes.
struct CommonOptions {
  std::string json;
  int threads = 0;  // 0: one per usable core
};

struct Command {
  std::string name;
  std::string summary;
  std::string examples;
  std::vector<Option> options;  // targets point into state that `run` keeps alive
  // Paths the command reads, which no output may overwrite.
  std::function<std::vector<std::filesystem::path>()> inputs;
  std::function<int(const CommonOptions&)> run;  // returns the exit code
};

Command check_command();
Command compare_command();
Command capture_command();
Command inspect_command();
Command demo_command();

}  // namespace driftline
