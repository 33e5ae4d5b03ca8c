#include "generate/step_judge.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "pass/reading.h"
#include "support/lists.h"
#include "support/memory.h"
#include "support/text.h"
#include "verdict/decide.h"

namespace driftline {
namespace {

// With `noisy`, a row that is further than `usual` from the expected one there counts for less.
double worst_row(const Tensor& expected, const std::optional<Tensor>& result,
                 std::span<const std::uint8_t> padded, const Tensor* noisy, double usual) {
  if (!result || result->size() != expected.size()) return HUGE_VAL;
  if (!is_float(expected.dtype))
    return identical(expected, converted(reshaped(*result, expected.shape), expected.dtype)) ? 0
                                                                                             : 1;
  Profile profile = profile_error(expected, *result, {.padded = padded});
  profile.columns.clear();
  Floor floor{.least = usual, .margin = 1};
  if (noisy != nullptr && noisy->size() == expected.size())
    floor.noise = profile_error(expected, *noisy, {.padded = padded});
  return usual * floor.excess(profile);
}

// A row of padding may hold anything finite; a NaN there must not reach the reference too.
Tensor finite_or(const Tensor& got, const Tensor& expected) {
  std::vector<float> values = Floats(got).copy();
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    if (!std::isfinite(values[i])) values[i] = static_cast<float>(expected.at(i));
  }
  return make_tensor(expected.shape, std::move(values));
}

}  // namespace

Tokens StepJudge::tokens() const {
  return {at_.inputs.sequence, at_.inputs.added, at_.engine.traits().convention.compacts};
}

std::vector<CacheMapping*> StepJudge::written() {
  std::vector<CacheMapping*> found;
  for (CacheMapping& mapping : mappings_) {
    if (at_.phase == Phase::prefill || !mapping.kind.fixed) found.push_back(&mapping);
  }
  return found;
}

std::optional<Tensor> StepJudge::read(CacheMapping& mapping, const TensorMap& results,
                                      const Tensor& expected) const {
  const auto result = results.find(mapping.output);
  return result != results.end() ? read_cache(mapping, result->second, expected, tokens())
                                 : std::nullopt;
}

std::vector<std::uint8_t> StepJudge::padded(const Watched& watched, const Shape& shape) const {
  const std::vector<TokenMask>& masks = at_.inputs.token_masks;
  return padded_entries(shape, resized(watched.axes, shape, masks), masks);
}

void StepJudge::map_states(const std::function<Tensor(const Watched&)>& value_of) {
  std::vector<ReferenceState> states;
  for (const std::string& name : state_order_)
    states.push_back({name, states_.at(name).state.value(), value_of(states_.at(name))});
  const Results& results = at_.engine.results();
  mappings_ = map_cache(states, names_of(at_.engine.signature().outputs), results.carried,
                        results.cache_axes, tokens());
}

void StepJudge::judge_first(const Gate& gate, bool more) {
  std::map<std::string, ValueId> values;
  for (const ReferenceOutput& output : at_.reference.graph().outputs) {
    if (!output.state || at_.inputs.added == 0) continue;
    states_[output.name] = {output.name, {"", output.name}, {}, "", output.state};
    state_order_.push_back(output.name);
    values[output.name] = output.value;
  }
  map_states([&](const Watched& state) { return at_.reference.read(values[state.name]); });
  PassResult result = judge_in_full(more, gate);
  only_in_cache_ = result.only_in_cache;
  at_.evidence.add(std::move(result.evidence));
  if (at_.evidence.stopped() != nullptr) return;
  if (contains(mappings_, true, &CacheMapping::permuted))
    at_.evidence.notes.emplace_back(
        "the candidate's cache has its channels in another order; it was read through that map");
  if (std::ranges::any_of(at_.engine.signature().outputs,
                          [&](const Port& port) { return is_unread_cache(port.name); }))
    at_.evidence.coverage.unexercised.emplace_back(
        "the rows of a cache that has another form than the reference's; steps judge their use");
  if (!more) return;
  run_reference();
  if (at_.evidence.faults.empty() || may_have_own_form()) calibrate();
}

// As where the reference keeps latent keys, and the candidate their expansion for each head.
bool StepJudge::is_unread_cache(const std::string& output) const {
  return !shows_whole_cache() && at_.cached && at_.engine.results().cache_axes.contains(output) &&
         !contains(mappings_, output, &CacheMapping::output);
}

Outputs StepJudge::pair_up() {
  const ReferenceGraph& graph = at_.reference.graph();
  std::vector<Port> ordinary = at_.engine.signature(at_.phase).outputs;
  std::erase_if(ordinary, [&](const Port& port) {
    return contains(mappings_, port.name, &CacheMapping::output) || is_unread_cache(port.name);
  });
  Outputs outputs = pair_outputs(at_.reference, ordinary, at_.engine.results().outputs);
  for (CacheMapping* mapping : written()) {
    const ValueId value =
        std::ranges::find(graph.outputs, mapping->name, &ReferenceOutput::name)->value;
    const Tensor expected = at_.reference.read(value);
    const auto rows = read(*mapping, at_.engine.results().carried, expected);
    if (!rows) {
      outputs.unpaired.push_back("output " + mapping->output +
                                 " (it no longer has the shape of a cache)");
      continue;
    }
    outputs.errors.push_back(
        measure_output(mapping->output, expected, *rows, graph.padded(value), false));
    const auto reader = [mapping, now = tokens()](const Tensor& actual, const Tensor& expected) {
      return read_cache(*mapping, actual, expected, now).value();
    };
    outputs.pairs.push_back({mapping->output, value, reader, mapping->axis});
  }
  return outputs;
}

PassResult StepJudge::judge_in_full(bool more, const Gate& gate) {
  Outputs outputs = pair_up();
  ReferenceGraph& graph = at_.reference.graph();
  if (outputs.pairs.empty())
    return {{.doubts = {at_.engine.explain_misfit().value_or(doubt_shapes(graph))}}};
  require_gate_applies(gate, outputs.errors);
  std::vector<ValueId> compared;
  for (const OutputPair& pair : outputs.pairs) compared.push_back(pair.value);
  graph.analyse(compared);
  const std::vector<std::string> readings =
      measure_as_read(at_.reference, at_.engine.results().outputs, outputs);
  at_.reference.forget_outputs();

  outputs_.clear();
  for (const OutputPair& pair : outputs.pairs) {
    const auto expected = std::ranges::find_if(graph.outputs, [&](const ReferenceOutput& output) {
      return output.value == pair.value && (!pair.read || output.state);
    });
    Watched& watched =
        pair.read ? states_[expected->name]
                  : outputs_.emplace_back(Watched{pair.name, {expected->module, expected->name}});
    const Shape& shape = graph.values[pair.value].shape;
    if (!pair.read && first_input_ && at_.phase == Phase::prefill) {
      if (const Shape& given = at_.engine.results().outputs.at(pair.name).shape; given != shape)
        at_.evidence.warnings.push_back(
            fmt::format("output {} has shape {}, and the reference's has {}", pair.name,
                        describe(given), describe(shape)));
    }
    if (at_.phase == Phase::prefill) watched.axes = graph.values[pair.value].axes;
    if (graph.producer(pair.value) != nullptr) watched.module = graph.producer(pair.value)->module;
  }
  if (const auto doubt = doubt_reference(at_.reference))
    return {{.doubts = {*doubt}, .outputs = outputs.errors}};

  const Traits& traits = at_.engine.traits();
  const auto observed = std::get<std::unique_ptr<ObservedGraph>>(at_.engine.observe());
  PassResult result = judge_graph({at_.reference, *observed, outputs, memory_, traits.name,
                                   more && traits.rounds && has_trigger(), at_.request.charts,
                                   traits.rounds, at_.request.allow, at_.request.mending.get()});
  result.evidence.outputs = measure_against(result.taken_on, outputs);
  if (!result.taken_on.empty()) taken_on_ = result.evidence.outputs;
  result.evidence.rounds = traits.rounds;
  append(result.evidence.notes, readings);
  for (const std::string& output : outputs.unpaired)
    result.evidence.doubt(Cause::not_judged, output);
  return result;
}

std::vector<OutputError> StepJudge::measure_against(const std::map<ValueId, Tensor>& taken_on,
                                                    const Outputs& outputs) {
  std::vector<OutputError> errors = outputs.errors;
  const Results& results = at_.engine.results();
  for (std::size_t i = 0; i < errors.size(); ++i) {
    const OutputPair& pair = outputs.pairs[i];
    if (!taken_on.contains(pair.value)) continue;
    const Tensor& expected = taken_on.at(pair.value);
    const Tensor actual = pair.read ? pair.read(results.carried.at(pair.name), expected)
                                    : results.outputs.at(pair.name);
    errors[i] = measure_output(pair.name, expected, actual,
                               at_.reference.graph().padded(pair.value), errors[i].logits);
  }
  return errors;
}

// The first pass gives the figures. A later one adds only what it found.
void StepJudge::add_later(Evidence found) {
  const int step = at_.reference.steps_taken();
  // No output of a picture or sound has the right shape, though they did at the first size.
  if (const Finding* misfit = found.stopped();
      misfit != nullptr && misfit->cause == Cause::unaligned && at_.inputs.added == 0) {
    found.faults.push_back({.summary = misfit->summary});
    found.doubts.clear();
  }
  for (Finding& doubt : found.doubts) {
    doubt.site.step = step;
    doubt.stops = false;
    if (step > 0 && !contains(at_.evidence.doubts, doubt.summary, &Finding::summary))
      doubt.summary.insert(0, fmt::format("step {}: ", step));
  }
  for (const OutputError& output : found.outputs) {
    if (output.total.nans > 0) found.doubt(Cause::no_values, *doubt_values(output));
    if (first_input_ || found.rounds || !found.faults.empty() || !memory_.blamed.empty()) continue;
    if (const auto doubt = doubt_float_error(output))
      found.doubt(Cause::noise, *doubt + " on a later input");
  }
  if (!first_input_) found.charts.steps.clear();
  found.outputs.clear();
  found.costs.clear();
  found.coverage = {};
  at_.evidence.add(std::move(found));
}

void StepJudge::run_reference() {
  taken_on_.clear();
  expected_.clear();
  expected_ = results_of(Lane::local);
}

StepJudge::Tensors StepJudge::results_of(Lane lane, double noise) {
  std::vector<OutputName> wants;
  for (const Watched& output : outputs_) wants.push_back(output.in_reference);
  for (const auto& [name, watched] : states_) {
    if (at_.phase == Phase::prefill || !watched.state->fixed) wants.push_back(watched.in_reference);
  }
  const std::vector<Tensor> results = at_.reference.step(lane, at_.with_cache, wants, noise);
  Tensors named;
  for (std::size_t i = 0; i < wants.size(); ++i) named[wants[i]] = results[i];
  return named;
}

// A port that rounds is measured twice: its real run, and its structure in fp32, which is as sharp
// as an fp32 port.
StepJudge::Errors StepJudge::measure(const TensorMap& exact, bool outputs_only,
                                     const Tensors& noisy) {
  Errors errors;
  const auto add = [&](const std::string& name, const Watched& watched,
                       const std::optional<Tensor>& result) {
    const Tensor& expected = expected_.at(watched.in_reference);
    const auto moved = noisy.find(watched.in_reference);
    errors[name] = worst_row(expected, result, padded(watched, expected.shape),
                             moved != noisy.end() ? &moved->second : nullptr, usual_rounding(name));
  };
  const auto measure_run = [&](const TensorMap& results, const std::string& run) {
    for (const Watched& output : outputs_) {
      if (results.contains(output.name)) add(run + output.name, output, results.at(output.name));
    }
    for (CacheMapping* mapping : written()) {
      if (outputs_only || !results.contains(mapping->output)) continue;
      const Watched& state = states_.at(mapping->name);
      add(run + state.name, state, read(*mapping, results, expected_.at(state.in_reference)));
    }
  };
  measure_run(exact, "");
  if (at_.engine.traits().rounds) measure_run(at_.engine.results().outputs, "real ");
  return errors;
}

double StepJudge::usual_rounding(const std::string& name) {
  return std::max(rounding_[name], kLeastRounding);
}

bool StepJudge::within_trigger(const Errors& errors) {
  const bool within = !errors.empty() && std::ranges::all_of(errors, [&](const auto& item) {
    return item.second <= kTrigger * usual_rounding(item.first);
  });
  if (!within || !at_.request.charts || !first_input_) return within;
  const auto chart = [&](const Watched& watched) {
    if (errors.contains(watched.name))
      at_.evidence.charts.steps.push_back(
          {"", watched.module, at_.reference.steps_taken(), errors.at(watched.name)});
  };
  for (const auto& [name, state] : states_) chart(state);
  std::ranges::for_each(outputs_, chart);
  return true;
}

// Under a memory limit the reference has no room for the candidate's rounded weights. Only a replay
// can tell their rounding from a fault then, so each pass gets one.
bool StepJudge::has_trigger() const { return !at_.engine.traits().rounds || memory_limit() == 0; }

bool StepJudge::ends_agree(bool outputs_only) {
  if (!has_trigger()) return false;
  const std::optional<TensorMap> exact = at_.engine.exact_outputs();
  if (!exact) return false;
  const Errors errors = measure(*exact, outputs_only);
  if (within_trigger(errors)) return true;
  if (at_.phase != Phase::prefill || at_.inputs.added <= kLongPrompt ||
      at_.engine.traits().rounds ||
      !std::ranges::all_of(errors, [](const auto& item) { return item.second <= kMostMagnified; }))
    return false;
  return within_trigger(measure(*exact, outputs_only, results_of(Lane::free, kProductNoise)));
}

// An allowed difference is no rounding. It sets off the trigger, so each pass is judged in full.
void StepJudge::calibrate() {
  if (!memory_.allowed.empty() || !has_trigger()) return;
  const std::optional<TensorMap> exact = at_.engine.exact_outputs();
  if (!exact) return;
  for (const auto& [name, error] : measure(*exact, false)) {
    if (std::isfinite(error)) rounding_[name] = std::max(rounding_[name], error);
  }
}

// A fault, if the step wrote rows of no token. Sets `changed` if it touched any that it should not.
std::optional<Finding> StepJudge::check_rows(bool& changed) {
  const Results& results = at_.engine.results();
  Site site{.modules = {}, .step = at_.reference.steps_taken()};
  std::set<std::int64_t> stray;
  for (const CacheMapping* mapping : written()) {
    const std::string& output = mapping->output;
    if (!results.past.contains(output) || !results.carried.contains(output)) continue;
    const RowChanges changes =
        changed_rows(*mapping, results.past.at(output), results.carried.at(output), tokens());
    changed |= changes.earlier || !changes.stray.empty();
    if (changes.stray.empty()) continue;
    stray.insert(changes.stray.begin(), changes.stray.end());
    if (site.node.empty()) site.node = at_.engine.maker_of(output);
    add_new(site.modules, {states_.at(mapping->name).module});
  }
  if (stray.empty()) return std::nullopt;
  return Finding{.site = site,
                 .cause = Cause::stale,
                 .proven = true,
                 .summary = "cache rows change that the step should not touch",
                 .explanation = fmt::format("row {} is written while there are {} tokens",
                                            *stray.begin(), at_.inputs.sequence.shape[1]),
                 .proof = "they belong to no token yet, and differ in their bits from what went in",
                 .parameters = {{"rows", {stray.begin(), stray.end()}}}};
}

void StepJudge::judge_step() {
  std::vector<Finding>& faults = at_.evidence.faults;
  const std::size_t known = faults.size();
  bool changed = false;
  const std::optional<Finding> stray = check_rows(changed);
  if (!changed && ends_agree(false)) return;
  at_.reference.record(at_.with_cache);
  add_later(judge_in_full(true).evidence);
  if (faults.empty() && !stray) calibrate();
  if (stray && faults.size() == known) faults.push_back(*stray);
}

void StepJudge::judge_prefill(bool outputs_only) {
  first_input_ = false;
  if (!own_form_)
    map_states([&](const Watched& state) { return expected_.at(state.in_reference); });
  if (ends_agree(outputs_only)) return;
  at_.reference.record(at_.with_cache);
  PassResult result = judge_in_full(true);
  if (result.only_in_cache && (outputs_only || own_form_)) return;
  if (result.evidence.faults.empty() && !outputs_only) calibrate();
  add_later(std::move(result.evidence));
}

void StepJudge::judge_in_full_again() {
  first_input_ = false;
  at_.reference.record(at_.with_cache);
  add_later(judge_in_full(false).evidence);
}

void StepJudge::add_outputs(bool replace) {
  std::vector<OutputName> wants;
  for (const Watched& output : outputs_) wants.push_back(output.in_reference);
  const bool rounds = at_.engine.traits().rounds;
  const auto free =
      rounds ? at_.reference.step(Lane::free, at_.with_cache, wants) : std::vector<Tensor>();
  const TensorMap& results = at_.engine.results().outputs;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const Watched& output = outputs_[i];
    for (OutputError& known : at_.evidence.outputs) {
      if (replace && known.name == output.name) known = {known.name, known.logits};
    }
    const Tensor& expected = rounds ? free[i] : expected_.at(output.in_reference);
    if (const auto taken = std::ranges::find(taken_on_, output.name, &OutputError::name);
        taken != taken_on_.end()) {
      at_.evidence.add_output(*taken);
      continue;
    }
    if (!results.contains(output.name) || results.at(output.name).size() != expected.size())
      continue;
    at_.evidence.add_output(measure_output(
        output.name, expected, results.at(output.name), padded(output, expected.shape),
        are_logits(output.name, output.in_reference.second, expected.shape),
        at_.request.engine.threads));
  }
}

TensorMap StepJudge::new_rows() {
  TensorMap rows;
  for (CacheMapping* mapping : written()) {
    const Tensor& expected = expected_.at({"", mapping->name});
    if (const auto found = read(*mapping, at_.engine.results().carried, expected))
      rows[mapping->name] = finite_or(*found, expected);
  }
  return rows;
}

// A buffer of fixed length is full at its end, unless it is as long as the reference's sliding
// window, give or take the new token: then it is meant to wrap around.
std::int64_t StepJudge::room() const {
  const Results& results = at_.engine.results();
  std::int64_t room = std::numeric_limits<std::int64_t>::max();
  for (const CacheMapping& mapping : mappings_) {
    const std::string& output = mapping.output;
    if (!mapping.kind.grows || !results.past.contains(output) || !results.carried.contains(output))
      continue;
    const std::int64_t rows = results.past.at(output).shape.at(mapping.axis);
    const bool wraps = std::ranges::any_of(at_.reference.config(), [&](const auto& setting) {
      return is_window(setting.first) && std::abs(static_cast<double>(rows) - setting.second) <= 1;
    });
    if (rows == results.carried.at(output).shape.at(mapping.axis) && !wraps &&
        rows >= at_.inputs.sequence.shape[1])
      room = std::min(room, rows);
  }
  return room;
}

bool StepJudge::may_have_own_form() const {
  return first_input_ && at_.cached && only_in_cache_ && !at_.engine.traits().rounds &&
         !contains(at_.evidence.faults, Cause::position, &Finding::cause);
}

bool StepJudge::outputs_agree() {
  return within_trigger(measure(at_.engine.results().outputs, true));
}

void StepJudge::accept_own_form() {
  Evidence& evidence = at_.evidence;
  evidence.faults.clear();
  evidence.blamed = 0;
  evidence.notes.emplace_back(
      "the candidate keeps its cache in a form of its own, so steps were judged by their logits "
      "alone");
  std::erase_if(evidence.outputs, [&](const OutputError& output) {
    return contains(mappings_, output.name, &CacheMapping::output);
  });
  mappings_.clear();
  own_form_ = true;
}

}  // namespace driftline
