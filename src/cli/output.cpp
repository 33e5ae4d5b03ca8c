#include "cli/output.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <system_error>

#include "formats/open.h"
#include "reference/inputs.h"
#include "report/json_report.h"
#include "report/redactor.h"
#include "report/terminal.h"
#include "support/files.h"
#include "support/lists.h"
#include "support/progress.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> values_of(const Option& option) {
  if (const auto* one = std::get_if<std::string*>(&option.target)) return {**one};
  if (const auto* path = std::get_if<fs::path*>(&option.target)) return {(*path)->string()};
  const auto* several = std::get_if<std::vector<std::string>*>(&option.target);
  return several != nullptr ? **several : std::vector<std::string>();
}

std::vector<std::string> prompts_in(const std::string& file) {
  try {
    return read_inputs({.file = file}).request.prompts;
  } catch (const Error&) {
    return {};  // the command itself reports it
  }
}

void hide_option(const Option& option, const std::string& value, Redactor& redactor) {
  const auto is = [&](std::initializer_list<std::string_view> kinds) {
    return contains(kinds, option.value);
  };
  if (is({"TEXT", "'COMMAND {}'"})) redactor.hide_text(value);
  if (is({"", "PATH", "FILE", "DIR", "OUT", "PREFIX", "REFERENCE"})) redactor.hide_path(value);
  if (option.value.ends_with("=VALUE") && value.find('/') != std::string::npos)
    redactor.hide_path(value.substr(value.find('=') + 1));
  if (option.name != "--inputs") return;
  for (const std::string& prompt : prompts_in(value)) redactor.hide_text(prompt);
}

std::FILE* text_stream(const CommonOptions& options) {
  const auto takes_it = [&](const ReportFile& file) { return options.*file.path == "/dev/stdout"; };
  return std::ranges::any_of(kReportFiles, takes_it) ? stderr : stdout;
}

void write_out(std::string_view text, const CommonOptions& options) {
  clear_progress();
  std::FILE* stream = text_stream(options);
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0;
  if (!written && errno != EPIPE) {  // a reader such as `head` may leave early
    throw Error("cannot write to standard output").note(std::generic_category().message(errno));
  }
}

}  // namespace

void print(std::string_view text, const CommonOptions& options) {
  write_out(options.redactor ? options.redactor->text(std::string(text)) : text, options);
}

void print_report(const Report& report, const CommonOptions& options) {
  Report shown = report;
  if (options.redactor) options.redactor->apply(shown);
  write_out(render_terminal(shown, wants_colour(fileno(text_stream(options)))), options);
}

void write_result(const char* command, const Json& keys, const CommonOptions& options) {
  if (options.json.empty()) return;
  Json json{{"schema", kJsonSchema}, {"command", command}};
  json.update(keys);
  write_json(options.json, json);
}

void require_report_writable(const ReportFile& file, const CommonOptions& options,
                             const Command& command) {
  const fs::path path = options.*file.path;
  std::vector<fs::path> inputs = command.inputs();
  std::error_code ignored;
  for (std::size_t i = 0, given = inputs.size(); i < given; ++i) {
    for (const fs::directory_entry& entry : fs::directory_iterator(run_path(inputs[i]), ignored))
      inputs.push_back(entry.path());
  }
  if (fs::is_directory(path, ignored))
    throw Error(std::string(file.flag) + " names a folder")
        .at(path)
        .help("give the path of a file");
  // An earlier report that lies among the inputs is none of them, unless it was named as one.
  if (is_report(path)) {
    inputs.clear();
    for (const Option& option : command.options) {
      if (!option.name.starts_with('-') || option.name == "--again")
        std::ranges::copy(values_of(option), std::back_inserter(inputs));
    }
  }
  require_writable(path, inputs);
  const auto resolved = [&](const fs::path& given) {
    return given.parent_path() == "/dev" ? given
                                         : fs::weakly_canonical(fs::absolute(given), ignored);
  };
  for (const ReportFile& other : kReportFiles) {
    if (other.path == file.path) break;
    if (!(options.*other.path).empty() && resolved(options.*other.path) == resolved(path) &&
        path != "/dev/null")
      throw Error("each output needs a file of its own").at(path).help("choose another path");
  }
}

std::shared_ptr<const Redactor> redactor_for(const Command& command, const CommonOptions& options) {
  auto redactor = std::make_shared<Redactor>();
  for (const Option& option : command.options) {
    for (const std::string& value : values_of(option)) hide_option(option, value, *redactor);
  }
  for (const fs::path& input : command.inputs()) redactor->hide_path(input);
  for (const ReportFile& file : kReportFiles) redactor->hide_path(options.*file.path);
  return redactor;
}

Json shown_json(Report report, const CommonOptions& options) {
  if (options.redactor) options.redactor->apply(report);
  return report_json(report);
}

void write_reports(Document document, Json more, const CommonOptions& options) {
  document.command_line = options.command_line;
  if (options.redactor) {
    options.redactor->apply(document);
    options.redactor->apply(more);
    more["redacted"] = true;
  }
  for (const ReportFile& file : kReportFiles) {
    const std::string& path = options.*file.path;
    if (path.empty()) continue;
    if (file.render != nullptr) {
      write_text(path, file.render(document));
      continue;
    }
    Json json = document.error ? error_json(*document.error) : report_json(document.report);
    if (more.is_object()) json.update(more);
    write_json(path, json);
  }
}

void report_error(const Error& error, const std::string& command, const CommonOptions& options) {
  const auto show = [&](const Error& shown) {
    const std::string text = render_error(options.redactor ? options.redactor->error(shown) : shown,
                                          wants_colour(STDERR_FILENO));
    (void)std::fputs(text.c_str(), stderr);
  };
  clear_progress();
  show(error);
  try {
    write_reports({.report = {.command = command}, .error = error}, {}, options);
  } catch (const Error& second) {
    if (second.where() != error.where()) show(second);
  }
}

}  // namespace driftline
