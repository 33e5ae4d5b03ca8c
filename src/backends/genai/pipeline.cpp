#include "backends/genai/pipeline.h"

#include <algorithm>

#include "backends/genai/interfaces.h"
#include "support/lists.h"
#include "support/progress.h"

namespace driftline {
namespace {

std::string modality_of(const FolderPart& part, const std::vector<onnx::Port>& inputs) {
  if (part.name == "vision") return "image";
  if (part.name == "speech") return "audio";
  if (part.name != "encoder") return "text";
  for (const onnx::Port& input : inputs) {
    const auto dtype = onnx::dtype_of(input.type);
    if (dtype && is_float(*dtype) && input.name.find("mask") == std::string::npos)
      return input.name.find("pixel") != std::string::npos ? "image" : "audio";
  }
  return "text";
}

bool is_tower(const FolderPart& part) { return part.name == "vision" || part.name == "speech"; }

Tensor last_token(const Tensor& logits) {
  return logits.shape.size() == 3 ? contiguous(sliced(logits, 1, logits.shape[1] - 1, 1)) : logits;
}

}  // namespace

Pipeline::Pipeline(const CheckRequest& request, const Folder& folder, Reference& reference)
    : reference_(reference), no_inputs_{{.seed = request.inputs.seed}} {
  for (const char* name : {"vision", "speech", "encoder", "embedding", "decoder"}) {
    const FolderPart* part = folder.part(name);
    if (part == nullptr) continue;
    Member& member = members_.emplace_back(*part, request, folder, reference);
    const std::vector<onnx::Port>& inputs = member.check.engine().signature().inputs;
    member.stage = {modality_of(*part, inputs), part->name == "decoder"};
    for (const onnx::Port& input : inputs) {
      if (const std::string role = part->inputs.find(input.name).role; !role.empty())
        member.stage.roles[input.name] = role;
    }
  }
}

Pipeline::Member* Pipeline::find(std::string_view name) {
  const auto found = std::ranges::find_if(
      members_, [&](const Member& member) { return member.part.name == name; });
  return found != members_.end() ? &*found : nullptr;
}

bool Pipeline::holds(const std::string& part) const {
  return std::ranges::any_of(members_, [&](const Member& one) { return one.part.name == part; });
}

std::vector<std::string> Pipeline::modalities() const {
  std::vector<std::string> found;
  if (!holds("encoder")) found.emplace_back("text");
  for (const Member& member : members_) {
    if (is_tower(member.part) || member.part.name == "encoder")
      found.push_back(member.stage.modality);
  }
  return found;
}

std::string Pipeline::reader_of(const std::string& modality) const {
  const auto reader = std::ranges::find_if(
      members_, [&](const Member& member) { return member.stage.modality == modality; });
  return reader == members_.end() || modality == "text" ? "decoder" : reader->part.name;
}

const std::vector<onnx::Port>& Pipeline::inputs_of(const std::string& part) const {
  const auto named = [&](const Member& member) { return member.part.name == part; };
  return std::ranges::find_if(members_, named)->check.engine().signature().inputs;
}

bool Pipeline::is_sound() const {
  return members_.back().check.can_run() && members_.back().check.evidence().faults.empty();
}

bool Pipeline::is_another_model() const {
  return contains(members_.back().check.evidence().doubts, Cause::another_model, &Finding::cause);
}

bool Pipeline::rounds() const {
  return std::ranges::any_of(members_,
                             [](const Member& one) { return one.check.engine().traits().rounds; });
}

const Pipeline::Member* Pipeline::maker_of(const Member& reader, const std::string& input,
                                           std::string& output) const {
  for (const Member& maker : members_) {
    if (&maker == &reader) break;
    for (const onnx::Port& port : maker.check.engine().signature().outputs) {
      output = port.name;
      if (feeds(maker.part, output, reader.part, input)) return &maker;
    }
  }
  return nullptr;
}

void Pipeline::tie_inputs(Member& member) {
  member.stage.takes.clear();
  for (const onnx::Port& input : member.check.engine().signature().inputs) {
    std::string output;
    const Member* maker = maker_of(member, input.name, output);
    std::string place = is_tower(member.part) || member.part.name == "encoder"
                            ? ""
                            : usual_place(member.part.inputs.find(input.name));
    if (maker != nullptr && maker->driven && maker->stage.gives.contains(output)) {
      place = maker->stage.gives.at(output);
    } else if (maker != nullptr && is_tower(maker->part)) {
      place = maker->stage.modality;
    }
    if (!place.empty()) member.stage.takes[input.name] = place == "tokens" ? "embeddings" : place;
  }
}

// An embedding keeps the places that it had with text alone, where the least can go wrong.
bool Pipeline::tie_outputs(Member& member, Stages& stages) {
  const bool embeds = member.part.name == "embedding";
  if (embeds && !member.stage.gives.empty()) return true;
  member.stage.gives.clear();
  for (const auto& [name, result] : member.check.engine().results().outputs) {
    std::string usual = usual_place(member.part.outputs.find(name));
    if (usual == "embeddings" && member.stage.takes.empty()) usual = "tokens";  // the caller merges
    if (usual.empty() && name.ends_with("hidden_state") && member.part.name == "encoder")
      usual = "encoder_last_hidden_state";
    const std::string family = embeds ? "embeddings" : member.stage.modality;
    if (const auto place = find_place(stages, result, usual, family, embeds || usual.empty())) {
      member.stage.gives[name] = *place;
    } else if (const auto fault = misfit(stages, member.part.name, name, result, usual)) {
      member.check.give_up(*fault);
      return false;
    }
  }
  stages.enter(member.stage);
  return true;
}

void Pipeline::judge_lone_decoder(const InputSources& sources,
                                  const std::function<void()>& meanwhile) {
  members_.back().check.judge(sources, {.meanwhile = meanwhile});
}

void Pipeline::judge_parts(Stages& stages, const std::set<std::string>& modalities) {
  for (Member& member : members_) {
    member.driven = !is_tower(member.part) || modalities.contains(member.stage.modality);
    if (!member.driven) continue;
    tie_inputs(member);
    stages.enter(member.stage);
    PartCheck::Hooks hooks{.staged = true};
    if (!member.stage.decodes) hooks.after_run = [&] { return tie_outputs(member, stages); };
    if (modalities.contains("image")) hooks.input = "a prompt with a picture";
    if (modalities.contains("audio")) hooks.input = "a prompt with a sound";
    member.check.judge(no_inputs_, hooks);
  }
}

void Pipeline::hand_over(const Member& reader, PreparedInputs& inputs) const {
  for (auto& [input, fed] : inputs.feeds) {
    std::string output;
    const Member* maker = maker_of(reader, input, output);
    if (maker == nullptr || !maker->driven || fed.size() == 0) continue;
    const Tensor& given = maker->check.engine().results().outputs.at(output);
    if (given.size() == fed.size()) fed = converted(reshaped(given, fed.shape), fed.dtype);
  }
}

// Where the embedding takes no features, the program around the graphs puts them in.
void Pipeline::merge_features(Stages& stages, PreparedInputs& inputs) {
  const Member* embedding = find("embedding");
  const auto embeds = inputs.feeds.find(members_.back().part.inputs.name("inputs_embeds"));
  if (embedding == nullptr || !embedding->stage.takes.empty() || embeds == inputs.feeds.end())
    return;
  for (const Member& tower : members_) {
    if (!is_tower(tower.part) || !tower.driven) continue;
    const Engine& engine = tower.check.engine();
    embeds->second = with_rows(embeds->second, stages.tensor("placeholders"),
                               engine.results().outputs.at(engine.signature().outputs[0].name));
  }
}

bool Pipeline::embed(Stages& stages, int step, TensorMap& prefill) {
  Member* member = find("embedding");
  if (member == nullptr) return true;
  stages.enter(member->stage);
  PreparedInputs inputs = reference_.present_inputs(member->check.engine().signature().inputs);
  hand_over(*member, inputs);
  if (!member->check.run(inputs, Phase::prefill)) return false;
  const TensorMap& results = member->check.engine().results().outputs;
  if (step == 0) prefill = results;
  for (const auto& [output, place] : member->stage.gives) {
    if (step == 0) break;
    const Tensor own = stages.tensor(place);
    if (member->check.is_within_rounding(output, own)) continue;
    if (const auto fault = reuse_of_prefill(output, results.at(output), prefill.at(output), own)) {
      member->check.give_up(*fault);
      return false;
    }
    member->check.judge_last_run(inputs);
    break;
  }
  stages.enter(members_.back().stage);
  return member->check.can_run();
}

std::optional<WholeRun> Pipeline::run_whole(Stages& stages, const std::vector<TensorMap>& imposed) {
  if (std::ranges::any_of(members_,
                          [](const Member& one) { return one.driven && !one.check.can_run(); }))
    return std::nullopt;
  show_progress("running the parts together");
  Member& decoder = members_.back();
  const Engine& engine = decoder.check.engine();
  const std::string logits = decoder.part.outputs.name("logits");
  WholeRun whole{.agreement = {logits, true}};
  for (const Member& member : members_) {
    if (member.driven && member.stage.modality != "text") whole.media = member.check.inputs().feeds;
  }
  stages.enter(decoder.stage);
  TensorMap embedded;
  for (int step = 0; step <= decoder.check.evidence().coverage.steps; ++step) {
    PreparedInputs inputs =
        step == 0
            ? reference_.prepare(no_inputs_, &engine.signature().inputs, engine.traits().convention)
            : reference_.advance(&engine.signature(Phase::decode).inputs, 1, true, {});
    if (!embed(stages, step, embedded)) return std::nullopt;
    hand_over(decoder, inputs);
    if (step == 0) {
      merge_features(stages, inputs);
      whole.ids = stages.tensor("input_ids");
      whole.placeholders = std::ranges::count(Floats(stages.tensor("placeholders")), 1.0F);
    } else {
      whole.tokens.push_back(static_cast<std::int64_t>(stages.tensor("input_ids").at(0)));
    }
    for (const auto& [name, tensor] : step < std::ssize(imposed) ? imposed[step] : TensorMap())
      inputs.feeds[name] = tensor;
    if (!decoder.check.run(inputs, step > 0 ? Phase::decode : Phase::prefill) ||
        !engine.results().outputs.contains(logits))
      return std::nullopt;
    const Tensor& result = engine.results().outputs.at(logits);
    Tensor own = stages.tensor("logits");
    if (own.size() != result.size()) own = last_token(own);
    if (own.size() != result.size()) return std::nullopt;
    // Logits are [rows, tokens, vocabulary].
    const Axes axes{.rows = {.axis = 0}, .tokens = {.axis = 1, .length = own.size(), .mask = 0}};
    const auto padded =
        own.shape.size() == 3 && !holds("encoder")
            ? padded_entries(own.shape, resized(axes, own.shape, inputs.token_masks),
                             inputs.token_masks)
            : std::vector<std::uint8_t>();
    whole.agreement += measure_output(logits, own, result, padded, true);
    for (const std::string& state : inputs.states) inputs.feeds.erase(state);
    const Tensor last = last_token(result);
    whole.passes.push_back({last, profile_error(last_token(own), last).error(), inputs.feeds});
  }
  return whole;
}

std::vector<std::pair<std::string, Evidence>> Pipeline::finish() {
  std::vector<std::pair<std::string, Evidence>> all;
  for (Member& member : members_) all.emplace_back(member.part.name, member.check.finish());
  return all;
}

}  // namespace driftline
