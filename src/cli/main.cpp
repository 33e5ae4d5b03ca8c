// The command line: parses arguments, runs one command, and turns failures into exit code 2.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <new>
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "engines/ort.h"
#include "formats/open.h"
#include "report/json_report.h"
#include "report/terminal.h"
#include "support/cleanup.h"
#include "support/files.h"
#include "support/parallel.h"
#include "support/progress.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

constexpr int kCouldNotRun = 2;
constexpr int kMostThreads = 4096;
constexpr const char* kExitCodes =
    "Exit codes: 0 pass, 1 finding, 2 could not run, 3 inconclusive or incomparable.";

// In the order that --help lists them.
std::vector<Command> all_commands() {
  std::vector<Command> commands;
  commands.push_back(demo_command());
  commands.push_back(check_command());
  commands.push_back(compare_command());
  commands.push_back(capture_command());
  commands.push_back(with_runs_and_ledgers(inspect_command()));
  commands.push_back(convert_command());
  commands.push_back(bench_command());
  commands.push_back(tune_command());
  return commands;
}

// Keeps the line breaks and indents of examples.
class HelpFormatter : public CLI::Formatter {
 public:
  std::string make_help(const CLI::App* app, std::string name,
                        CLI::AppFormatMode mode) const override {
    std::string help = Formatter::make_help(app, std::move(name), mode);
    if (mode == CLI::AppFormatMode::Sub) return help;
    help.erase(help.find_last_not_of('\n') + 1);
    return help + "\n\n" + app->get_footer() + "\n";
  }

  std::string make_footer(const CLI::App* /*app*/) const override { return {}; }
};

void add_option(CLI::App& parser, const Option& option) {
  const auto add = [&]<typename T>(T* target) {
    if constexpr (std::is_same_v<T, bool>) {
      return parser.add_flag(option.name, *target, option.help);
    } else {
      return parser.add_option(option.name, *target, option.help)->type_name(option.value);
    }
  };
  CLI::Option* added = std::visit(add, option.target);
  const bool positional = !option.name.starts_with('-');
  added->required(option.required || positional);
  // One value each time, so that a repeatable option cannot swallow a positional argument.
  if (!positional) added->allow_extra_args(false);
}

void add_command(CLI::App& app, const Command& command, CommonOptions& common) {
  CLI::App& parser = *app.add_subcommand(command.name, command.summary);
  for (const Option& option : command.options) add_option(parser, option);
  add_option(parser, {"--json", &common.json, "FILE",
                      "Also write the result, or the error, as JSON; - is standard output"});
  add_option(parser, {"--threads", &common.threads, "N", "Threads to use (default: every core)"});
  std::string examples = command.examples;
  examples.erase(examples.find_last_not_of('\n') + 1);
  parser.footer("Examples:\n" + examples + "\n\n" + kExitCodes);
}

// Refuses a --json path that would replace an input, or a file that a folder of them holds.
void require_json_writable(const fs::path& json, const Command& command) {
  std::vector<fs::path> inputs = command.inputs ? command.inputs() : std::vector<fs::path>();
  std::error_code ignored;
  for (std::size_t i = 0, given = inputs.size(); i < given; ++i) {
    for (const fs::directory_entry& entry : fs::directory_iterator(run_path(inputs[i]), ignored)) {
      if (!is_json_report(entry.path())) inputs.push_back(entry.path());
    }
  }
  if (fs::is_directory(json, ignored)) {
    throw Error("--json names a folder").at(json).help("give the path of a file");
  }
  require_writable(json, inputs);
}

int report_failure(const Error& error, const std::string& json) {
  const auto show = [](const Error& shown) {
    (void)std::fputs(render_error(shown, wants_colour(STDERR_FILENO)).c_str(), stderr);
  };
  clear_progress();
  show(error);
  try {
    if (!json.empty()) write_json(json, error_json(error));
  } catch (const Error& second) {
    if (second.where() != error.where()) show(second);
  }
  return kCouldNotRun;
}

int run_command(const Command& command, CommonOptions options) {
  std::string json;  // stays empty until the path is known to be safe
  try {
    if (!options.json.empty()) require_json_writable(options.json, command);
    json = options.json;
    if (options.threads < 0 || options.threads > kMostThreads) {
      throw Error("--threads is out of range")
          .help("give a number from 1 to " + std::to_string(kMostThreads));
    }
    options.threads = thread_count(options.threads);
    return command.run(options);
  } catch (const Error& error) {
    return report_failure(error, json);
  } catch (const std::bad_alloc&) {
    return report_failure(Error("out of memory").help("use smaller inputs, or free memory"), json);
  } catch (const fs::filesystem_error& error) {
    return report_failure(Error(error.code().message()).at(error.path1()), json);
  } catch (const std::exception& error) {
    return report_failure(Error("internal error")
                              .note(error.what())
                              .help("this is a bug in driftline; please report it"),
                          json);
  }
}

// Empty if there is none. Works even when parsing stopped at another argument.
std::string json_argument(const CLI::App& app) {
  if (app.get_subcommands().empty()) return {};
  const CLI::results_t& given = app.get_subcommands().front()->get_option("--json")->results();
  if (given.empty()) return {};
  return given.back() == "-" ? "/dev/stdout" : given.back();
}

Error usage_error(const CLI::App& app, const CLI::ParseError& error) {
  if (!app.get_subcommands().empty()) {
    return Error(error.what())
        .help("see `driftline " + app.get_subcommands().front()->get_name() + " --help`");
  }
  const std::vector<std::string> rest = app.remaining();
  return Error(rest.empty() ? "no command given" : "unknown command `" + rest.front() + "`")
      .help("`driftline --help` lists the commands");
}

int run(int argc, char** argv) {
  if (argc == 2 && argv[1] == kOrtWorkerArgument) return serve_onnxruntime();
  CLI::App app("Finds where an inference engine's port of a PyTorch model goes wrong.",
               "driftline");
  app.formatter(std::make_shared<HelpFormatter>());
  app.set_version_flag("--version", "driftline " DRIFTLINE_VERSION);
  app.require_subcommand(1);
  app.footer(std::string("Start with `driftline demo`. Each command has its own --help.\n\n") +
             kExitCodes);
  const std::vector<Command> commands = all_commands();
  CommonOptions options{.threads = 0};
  for (const Command& command : commands) add_command(app, command, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    // The inputs are unknown here, so only an earlier report may be replaced.
    std::error_code ignored;
    const std::string json = json_argument(app);
    const bool safe = json == "/dev/stdout" || !fs::exists(json, ignored) || is_json_report(json);
    return report_failure(usage_error(app, error), safe ? json : "");
  }
  options.json = json_argument(app);
  clean_up_on_signals();
  enable_progress();
  const std::string& chosen = app.get_subcommands().front()->get_name();
  return run_command(*std::ranges::find(commands, chosen, &Command::name), options);
}

}  // namespace
}  // namespace driftline

int main(int argc, char** argv) { return driftline::run(argc, argv); }
