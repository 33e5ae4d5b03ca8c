// The builder that runs a recipe's commands.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <nlohmann/json.hpp>

#include "formats/safetensors.h"
#include "graph/read.h"
#include "support/process.h"
#include "support/text.h"
#include "tune/builder.h"
#include "tune/recipe.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kBuildsKept = 2;  // beside the baseline
constexpr int kRounds = 3;              // of the bench command, which repeats its own runs
constexpr std::size_t kFewestProbeSamples = 16;
constexpr double kMostLayers = 100'000;

struct Build {
  Plan plan;
  fs::path path;
  std::string failure;
  std::vector<LayerFacts> layers;
  std::string reported;  // the precision that the artefact says it has
};

std::string reading_name(Metric metric) {
  return metric == Metric::device_memory ? "device_memory" : std::string(metric_name(metric));
}

std::string as_regex(const std::string& text) {
  std::string escaped;
  for (const char c : text)
    escaped +=
        (std::string_view(R"(\^$.|?*+()[]{})").find(c) != std::string_view::npos ? "\\" : "") +
        std::string(1, c);
  return escaped;
}

std::string failure_of(const char* step, const Finished& finished) {
  return fmt::format("the {} command {}: {}", step, finished.failure, finished.last_line());
}

class RecipeBuilder : public Builder {
 public:
  RecipeBuilder(const TuneRequest& request, const InputSources& inputs, fs::path work,
                const Clock& clock)
      : request_(request),
        work_(std::move(work)),
        clock_(clock),
        recipe_(load_recipe(request.recipe, request.variables)),
        samples_(inputs, {}, true, request.contract.samples.value_or(kDefaultSamples)),
        sets_(samples_.deal()) {
    if (!recipe_.builds_baseline) map_file(request.model);
    require_fit();
  }

  [[nodiscard]] Facts describe() const override {
    std::error_code ignored;
    std::string values;
    for (const auto& [name, value] : recipe_.variables)
      values += ", " + name + "=" + join_words(value);
    return {
        {"model", fs::is_regular_file(request_.model, ignored) ? "hash " + hash_file(request_.model)
                                                               : request_.model},
        {"build request", "recipe " + recipe_.name + ", hash " + hash_text(recipe_.text) + values},
        {"timing boundary", recipe_.bench.command.empty()
                                ? "nothing is timed"
                                : "that of " + join_words(recipe_.bench.command)}};
  }

  std::optional<CheckRequest> baseline_check() override {
    if (!recipe_.check) return std::nullopt;
    return check_on_first_samples(request_, samples_, work_);
  }

  Facts start() override {
    return {
        {"engine",
         recipe_.name + (recipe_.release_of_tools.empty() ? "" : ", " + recipe_.release_of_tools)},
        {"samples", describe_sets(sets_, samples_.made_up())}};
  }

  [[nodiscard]] std::string baseline_precision() const override { return recipe_.baseline; }

  [[nodiscard]] std::vector<Choice> choices() const override {
    std::vector<Choice> choices;
    for (const RecipePrecision& precision : recipe_.precisions) {
      const auto names_it = [&](const std::string& name) {
        return recipe_.precision(name) == &precision;
      };
      const bool allowed =
          request_.precisions.empty() || std::ranges::any_of(request_.precisions, names_it);
      if (precision.name != recipe_.baseline)
        choices.push_back({precision.name, allowed ? "" : "--precision does not name it"});
    }
    return choices;
  }

  [[nodiscard]] bool can_mix(const std::string& wide, const std::string& narrow) const override {
    return takes_layers(wide, narrow) || takes_layers(narrow, wide);
  }

  [[nodiscard]] std::size_t most_probes() const override { return recipe_.probes; }

  void build(Attempt& attempt) override {
    const Build& made = built(attempt.plan);
    attempt.failure = made.failure;
    if (!made.failure.empty()) return;
    attempt.bytes = static_cast<std::int64_t>(fs::file_size(made.path));
    attempt.digest = hash_file(made.path);
    std::vector<std::string> precisions;
    for (const LayerFacts& layer : made.layers) precisions.push_back(layer.precision);
    attempt.effective = precisions.empty()
                            ? (is_given(attempt.plan) ? "the original" : attempt.plan.precision)
                            : count_precisions(precisions);
    if (!made.reported.empty() && lower_case(made.reported) != lower_case(base_of(attempt.plan)))
      attempt.confounders.push_back("it says that it is " + made.reported);
  }

  void judge(Attempt& attempt) override {
    const RecipeStep& test = recipe_.test;
    if (test.command.empty()) return;
    const Bindings bindings = with_inputs(attempt.set, {{"out", {artifact(attempt.plan)}}});
    Finished finished = run(test, bindings);
    // On a busy machine, llama.cpp's programs can exit before their logging thread has printed.
    constexpr int kMostRuns = 6;
    const auto is_missing = [&](const auto& reading) {
      const auto [text, error] = test.find(reading.first, finished.output);
      return text.empty();
    };
    for (int runs = 1; runs < kMostRuns && finished.failure.empty() &&
                       std::ranges::any_of(test.readings, is_missing);
         ++runs)
      finished = run(test, bindings);
    if (!finished.failure.empty()) {
      attempt.failure = failure_of("test", finished);
      return;
    }
    Quality& quality = attempt.quality;
    quality = {figure(test, "error", finished), figure(test, "kl", finished),
               figure(test, "top1", finished)};
    if (quality.misses) {
      const auto [top1, spread] = *quality.misses;
      quality.misses = top1 < 1 ? Estimate{1 - top1, spread * top1 / (1 - top1)} : Estimate();
    }
  }

  void localize(Attempt& attempt) override {
    if (const std::string reason = why_not(recipe_.dump, "dump"); !reason.empty()) {
      attempt.mismatch = "not localized: " + reason;
      return;
    }
    const fs::path report = work_ / "compared.json";
    fs::remove(report);
    if (baseline_dump_.empty()) baseline_dump_ = dump({recipe_.baseline}, "baseline dump");
    const std::string own = dump(attempt.plan, "dump");
    if (!baseline_dump_.empty() && !own.empty())
      run_process(Words{own_executable(), "compare", baseline_dump_, own, "--json", report},
                  recipe_.timeout);
    const Json compared =
        fs::exists(report) ? Json::parse(MappedFile(report).text()) : Json::object();
    if (compared.value("faults", Json::array()).empty()) {
      attempt.mismatch = compared.contains("faults")
                             ? "no layer stands out"
                             : "not localized: the dumps could not be made or read";
      return;
    }
    const Json& fault = compared["faults"][0];
    Words places = fault["modules"];
    if (fault["node"].is_string()) places.push_back(fault["node"]);
    std::erase(places, "");
    attempt.mismatch = (places.empty() ? "" : places[0] + ": ") + fault.value("summary", "");
    for (const LayerFacts& layer : built(attempt.plan).layers) {
      const auto holds = [&](const std::string& place) {
        return pattern_matches(layer.name, place);
      };
      if (attempt.blamed.empty() && std::ranges::any_of(places, holds)) attempt.blamed = layer.name;
    }
  }

  std::vector<LayerFacts> layers(const std::string& precision, bool /*with_errors*/) override {
    if (!uniform_layers_.contains(precision)) {
      const Plan plan{precision};
      // The baseline that was given has no build's output to read, so one is made for that.
      const Build made = is_given(plan) ? run_build(plan) : built(plan);
      if (is_given(plan)) fs::remove(made.path);
    }
    return uniform_layers_[precision];
  }

  [[nodiscard]] bool measures(Metric metric) const override {
    return metric == Metric::size || (recipe_.bench.readings.contains(reading_name(metric)) &&
                                      why_not(recipe_.bench, "bench").empty());
  }

  std::pair<std::vector<double>, std::vector<double>> measure(const Plan& plan, Metric metric,
                                                              bool quick) override {
    const std::array paths{artifact({recipe_.baseline}), artifact(plan)};
    std::array<std::vector<double>, 2> samples;
    for (int turn = 0; turn < 2 * (quick ? 1 : kRounds); ++turn) {
      const int side = (turn + (turn / 2)) % 2;
      const Finished finished =
          run(recipe_.bench, with_inputs(kSearchSet, {{"out", {paths[side]}}}));
      if (!finished.failure.empty())
        throw Error(failure_of("bench", finished))
            .at(request_.recipe)
            .help("mend it, and run the same command again");
      const double value = figure(recipe_.bench, reading_name(metric), finished).value().value;
      if (!(value > 0 && std::isfinite(value)))
        throw Error("the bench command's figure is not above 0")
            .at(request_.recipe)
            .help("check its pattern");
      samples[side].push_back(value);
    }
    return {samples[0], samples[1]};
  }

  fs::path artifact(const Plan& plan) override {
    const Build& made = built(plan);
    if (!made.failure.empty())
      throw Error(made.failure)
          .at(request_.recipe)
          .help("it built before; run the same command again");
    return made.path;
  }

  void deliver(const Plan& plan) override { copy_to_output(artifact(plan), request_.output); }

  void conclude(TuneResult& result) override {
    Report& report = result.report;
    if (!recipe_.untested.empty())
      report.warnings.push_back("the " + recipe_.name + " recipe is untested: " + recipe_.untested);
    if (!recipe_.check)
      result.not_run.emplace_back("check of the baseline", "the recipe does not ask for it");
    if (!uses_inputs())
      result.not_run.emplace_back("qualification", "the recipe has no test that takes {inputs}");
    if (recipe_.release.command.empty()) return;
    if (const std::string reason = why_not(recipe_.release, "release"); !reason.empty()) {
      result.not_run.emplace_back("release comparison", reason);
      return;
    }
    const Finished finished = run(recipe_.release, {{"out", {fs::absolute(request_.output)}}});
    const std::string verdict = recipe_.release.readings.empty()
                                    ? "pass"
                                    : recipe_.release.find("verdict", finished.output).first;
    if (finished.failure.empty() && verdict == "pass") {
      report.notes.emplace_back("the release comparison passed");
      return;
    }
    report.verdict = Verdict::fail;
    report.headline +=
        ", but " + (finished.failure.empty() ? "the release comparison says `" + verdict + "`"
                                             : failure_of("release", finished));
  }

  [[nodiscard]] int unseen_sets() const override {
    return uses_inputs() ? static_cast<int>(sets_.size()) - 1 : 0;
  }
  [[nodiscard]] bool inputs_made_up() const override { return uses_inputs() && samples_.made_up(); }

 private:
  void require_fit() const {
    const auto require = [&](bool fits, const std::string& what, const std::string& help) {
      if (!fits) throw Error(what).at(request_.recipe).help(help);
    };
    const Gate& gate = request_.contract.gate;
    for (const auto& [name, limit] :
         {std::pair("kl", gate.max_kl), {"error", gate.max_error}, {"top1", gate.min_top1}}) {
      require(!limit || (recipe_.test.readings.contains(name) && !recipe_.test.command.empty()),
              fmt::format("the contract limits `{}`, which the recipe does not measure", name),
              "use another limit, or --test");
    }
    for (const RecipeStep* step :
         {&recipe_.build, &recipe_.inspect, &recipe_.prepare, &recipe_.test, &recipe_.bench}) {
      const std::string unset = step != &recipe_.bench || request_.objective != Metric::size
                                    ? recipe_.unset_variable(*step)
                                    : "";
      require(unset.empty(), "the recipe needs a value for `" + unset + "`",
              "add --set " + unset + "=VALUE");
    }
    require(measures(request_.objective),
            fmt::format("the recipe does not measure {}", metric_name(request_.objective)),
            "choose another objective");
    Words names;
    for (const RecipePrecision& precision : recipe_.precisions) names.push_back(precision.name);
    for (const std::string& name : request_.precisions)
      require(recipe_.precision(name) != nullptr, "precision `" + name + "` is not supported",
              "the recipe has " + listed(names, names.size()));
    require(request_.convert.keep_fp32.empty(), "--keep-fp32 is for ONNX files",
            "put the builder's own option in the recipe");
  }

  [[nodiscard]] std::string why_not(const RecipeStep& step, const std::string& name) const {
    if (step.command.empty()) return "the recipe has no " + name + " command";
    const std::string unset = recipe_.unset_variable(step);
    return unset.empty() ? "" : "it needs --set " + unset + "=VALUE";
  }

  [[nodiscard]] bool uses_inputs() const {
    return join_words(recipe_.test.command).find("{inputs}") != std::string::npos;
  }
  [[nodiscard]] bool is_given(const Plan& plan) const {
    return !recipe_.builds_baseline && plan == Plan{recipe_.baseline};
  }

  [[nodiscard]] bool takes_layers(const std::string& base, const std::string& other) const {
    return recipe_.precision(base)->mixes && !recipe_.precision(other)->layer.empty() &&
           !(recipe_.each_layer.empty() && recipe_.all_layers.empty());
  }

  // Some builders can only widen layers, and some only narrow them.
  [[nodiscard]] std::string base_of(const Plan& plan) const {
    return plan.layers.empty() || takes_layers(plan.precision, plan.layers.begin()->second)
               ? plan.precision
               : plan.layers.begin()->second;
  }

  Bindings with_common(Bindings bindings) const {
    const Schedule& schedule = request_.schedule;
    const auto number = [](int value) { return Words{std::to_string(value)}; };
    bindings.merge(Bindings{
        {"model", {request_.model}},
        {"reference", {request_.reference.name}},
        {"revision", {request_.reference.revision.empty() ? "main" : request_.reference.revision}},
        {"dir", {work_ / "step"}},
        {"driftline", {own_executable()}},
        {"threads", number(request_.engine.threads)},
        {"warmup", number(schedule.warmup)},
        {"iterations", number(schedule.iterations)},
        {"tokens", number(schedule.tokens)},
        {"seed", number(request_.inputs.seed)}});
    bindings.merge(Bindings(recipe_.variables));
    return bindings;
  }

  // Each command gets an empty {dir}.
  Finished run(const RecipeStep& step, Bindings own, bool reads = true) {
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
      if (fs::is_regular_file(file))
        finished.output = MappedFile(file).text().substr(0, kMaxCommandOutput);
      if (!fs::is_regular_file(file))
        finished.failure = "did not write " + file.filename().string();
    }
    return finished;
  }

  std::optional<Estimate> figure(const RecipeStep& step, const std::string& name,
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

  // Writes the set's inputs, and prepares for them, on first use.
  Bindings with_inputs(int set, Bindings bindings) {
    std::span<const std::size_t> samples = sets_.at(std::max(set, kSearchSet));
    if (set == kProbeSet)
      samples = samples.first(
          std::max(samples.size() / 2, std::min(samples.size(), kFewestProbeSamples)));
    const InputSources inputs = samples_.together(samples);
    const fs::path stem = work_ / fmt::format("set{}", set + 1);
    const fs::path file = stem.string() + (inputs.tensors.empty() ? ".txt" : ".safetensors");
    const Bindings own{{"inputs", {file}},
                       {"saved", {stem.string() + ".saved"}},
                       {"baseline", {artifact({recipe_.baseline})}}};
    bindings.merge(Bindings(own));
    if (fs::exists(file)) return bindings;
    std::string lines;
    for (const Words* list :
         {&inputs.request.prompts, &inputs.request.images, &inputs.request.sounds}) {
      for (const std::string& line : *list) lines += line + "\n";
    }
    inputs.tensors.empty() ? write_text(file, lines) : write_safetensors(file, inputs.tensors);
    try {
      const Finished finished =
          recipe_.prepare.command.empty() ? Finished() : run(recipe_.prepare, own);
      if (!finished.failure.empty())
        throw Error(failure_of("prepare", finished))
            .at(request_.recipe)
            .help("check that there are enough inputs");
    } catch (const OutOfTime&) {
      fs::remove(file);
      throw;
    }
    return bindings;
  }

  // The path of the dump; empty if the command failed.
  std::string dump(const Plan& plan, const std::string& folder) {
    const Bindings own =
        with_inputs(kProbeSet, {{"out", {artifact(plan)}}, {"dir", {work_ / folder}}});
    if (!run(recipe_.dump, own, false).failure.empty()) return "";
    return recipe_.dump.read.empty() ? own.at("dir")[0]
                                     : expand({&recipe_.dump.read, 1}, with_common(own)).at(0);
  }

  Words layer_options(const Plan& plan) {
    const std::string base = base_of(plan);
    Words options;
    Words items;
    for (const LayerFacts& layer : plan.layers.empty()
                                       ? std::vector<LayerFacts>()
                                       : layers(plan.layers.begin()->second, false)) {
      if (plan.of(layer.name) == base) continue;
      const Bindings own{{"layer", {layer.name}},
                         {"layer_regex", {as_regex(layer.name)}},
                         {"layer_precision", {recipe_.precision(plan.of(layer.name))->layer}}};
      std::ranges::move(expand(recipe_.each_layer, own), std::back_inserter(options));
      items.push_back(expand({&recipe_.item, 1}, own).at(0));
    }
    if (recipe_.all_layers.empty() || items.empty()) return options;
    return expand(recipe_.all_layers, {{"list", {fmt::format("{}", fmt::join(items, ","))}}});
  }

  void read_layers(const std::string& output, Build& made) const {
    std::vector<Words> found = match_lines(recipe_.layer_patterns, output);
    const double count =
        std::min(std::strtod(recipe_.inspect.find("layer_count", output).first.c_str(), nullptr),
                 kMostLayers);
    for (int layer = 0; layer < count; ++layer) found.push_back({std::to_string(layer)});
    if (recipe_.layers_from_onnx) {
      const onnx::Model model = onnx::read_model(request_.model);
      const Layers layers(model, request_.engine.threads);
      for (const Layer& layer : layers.all()) {
        for (const int node : layer.nodes) found.push_back({model.graph.nodes[node].name});
      }
      std::erase(found, Words{""});
    }
    const double even_share = static_cast<double>(fs::file_size(made.path)) /
                              static_cast<double>(std::max<std::size_t>(found.size(), 1));
    for (Words& groups : found) {
      groups.resize(3);
      const double size = groups[2].empty() ? even_share : std::strtod(groups[2].c_str(), nullptr);
      const double bytes = std::isfinite(size) ? size : 0;
      made.layers.push_back({groups[0], without_digits(groups[0]),
                             groups[1].empty() ? made.plan.of(groups[0]) : groups[1], bytes,
                             bytes});
    }
    made.reported = recipe_.inspect.find("precision", output).first;
  }

  Build run_build(const Plan& plan) {
    const RecipePrecision& base = *recipe_.precision(base_of(plan));
    const Words layers = layer_options(plan);
    Build made{plan, work_ / fmt::format("build{}{}", ++builds_made_, recipe_.suffix)};
    Finished finished = run(recipe_.build, {{"out", {made.path}},
                                            {"precision", {base.name}},
                                            {"options", expand(base.options, with_common({}))},
                                            {"layers", layers}});
    if (finished.failure.empty() && !fs::is_regular_file(made.path))
      finished.failure = "wrote no file at {out}";
    if (!finished.failure.empty()) made.failure = failure_of("build", finished);
    if (made.failure.empty() && !recipe_.inspect.command.empty()) {
      finished = run(recipe_.inspect, {{"out", {made.path}}});
      if (!finished.failure.empty()) made.failure = failure_of("inspect", finished);
    }
    if (made.failure.empty()) read_layers(finished.output, made);
    if (plan.layers.empty()) uniform_layers_[plan.precision] = made.layers;
    return made;
  }

  const Build& built(const Plan& plan) {
    if (plan == Plan{recipe_.baseline}) {
      if (!baseline_)
        baseline_ = is_given(plan) ? Build{plan, fs::absolute(request_.model)} : run_build(plan);
      if (!baseline_->failure.empty())
        throw Error(baseline_->failure)
            .at(request_.recipe)
            .help("the baseline must build; run that command yourself to see why");
      return *baseline_;
    }
    if (const auto found = std::ranges::find(builds_, plan, &Build::plan); found != builds_.end())
      return *found;
    Build made = run_build(plan);
    for (; builds_.size() >= kBuildsKept; builds_.pop_front()) fs::remove_all(builds_.front().path);
    return builds_.emplace_back(std::move(made));
  }

  const TuneRequest& request_;
  fs::path work_;
  const Clock& clock_;
  Recipe recipe_;
  SampleSet samples_;
  std::vector<SampleSet::Indices> sets_;
  std::optional<Build> baseline_;
  std::deque<Build> builds_;
  int builds_made_ = 0;
  std::map<std::string, std::vector<LayerFacts>> uniform_layers_;
  std::string baseline_dump_;
};

}  // namespace

std::unique_ptr<Builder> recipe_builder(const TuneRequest& request, const InputSources& inputs,
                                        const fs::path& work, const Clock& clock) {
  return std::make_unique<RecipeBuilder>(request, inputs, work, clock);
}

}  // namespace driftline
