#include "cli/command.h"

#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <system_error>

#include "report/json_report.h"
#include "report/terminal.h"
#include "support/progress.h"

namespace driftline {
namespace {

std::FILE* text_stream(const CommonOptions& options) {
  return options.json == "/dev/stdout" ? stderr : stdout;
}

}  // namespace

void print(std::string_view text, const CommonOptions& options) {
  clear_progress();
  std::FILE* stream = text_stream(options);
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
  if (!written && errno != EPIPE) {  // a reader such as `head` may leave early
    throw Error("cannot write to standard output").note(std::generic_category().message(errno));
  }
}

void print_report(const Report& report, const CommonOptions& options) {
  print(render_terminal(report, wants_colour(fileno(text_stream(options)))), options);
}

int finish(const Report& report, const CommonOptions& options) {
  print_report(report, options);
  if (!options.json.empty()) write_json(options.json, report_json(report));
  return exit_code(report.verdict);
}

}  // namespace driftline
