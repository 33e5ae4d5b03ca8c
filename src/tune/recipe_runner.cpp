#include "tune/recipe_runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "driftline/program.h"

namespace driftline {

namespace fs = std::filesystem;

std::string failure_of(const char* step, const Finished& finished) {
  return fmt::format("the {} command {}: {}", step, finished.failure, finished.last_line());
}

Bindings RecipeRunner::with_common(Bindings bindings) const {
  const Schedule& schedule = request_.schedule;
  const auto number = [](int value) { return Words{std::to_string(value)}; };
  bindings.merge(Bindings{
      {"model", {request_.model}},
      {"reference", {request_.reference.name}},
      {"revision", {request_.reference.revision.empty() ? "main" : request_.reference.revision}},
      {"dir", {work_ / "step"}},
      {"driftline", {program_path()}},
      {"threads", number(request_.engine.threads)},
      {"warmup", number(schedule.warmup)},
      {"iterations", number(schedule.iterations)},
      {"tokens", number(schedule.tokens)},
      {"seed", number(request_.inputs.seed)}});
  bindings.merge(Bindings(recipe_.variables));
  return bindings;
}

Finished RecipeRunner::run(const RecipeStep& step, Bindings own, bool reads) const {
  const Bindings bindings = with_common(std::move(own));
  fs::remove_all(bindings.at("dir")[0]);
  fs::create_directory(bindings.at("dir")[0]);
  const double left = std::max(clock_.deadline - clock_.elapsed(), 1e-3);
  const bool budgeted = clock_.deadline > 0 && (recipe_.timeout <= 0 || left < recipe_.timeout);
  Finished finished =
      run_process(expand(step.command, bindings), budgeted ? left : recipe_.timeout);
  if (finished.timed_out && budgeted) throw OutOfTime();
  if (reads && finished.failure.empty() && !step.read.empty()) {
    const fs::path file = expand({&step.read, 1}, bindings).at(0);
    if (fs::is_regular_file(file)) {
      finished.output = MappedFile(file).text().substr(0, kMaxCommandOutput);
    } else {
      finished.failure = "did not write " + file.filename().string();
    }
  }
  return finished;
}

std::optional<Estimate> RecipeRunner::figure(const RecipeStep& step, const std::string& name,
                                             const Finished& finished) const {
  if (!step.readings.contains(name)) return std::nullopt;
  const auto [text, error] = step.find(name, finished.output);
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (end == text.c_str()) {
    throw Error("the output of `" + step.command[0] + "` has no " + name)
        .at(request_.recipe)
        .note("it ends: " + finished.last_line())
        .help("check the recipe's pattern, and that there are enough inputs");
  }
  if (std::isnan(value)) return Estimate{name == "top1" ? 0 : HUGE_VAL};
  const double spread = std::strtod(error.c_str(), nullptr) / value;
  return Estimate{std::max(value, 0.0) * step.readings.at(name).scale,
                  spread > 0 && std::isfinite(spread) ? spread : 0};
}

}  // namespace driftline
