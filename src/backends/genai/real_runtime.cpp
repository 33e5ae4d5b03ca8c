#include "backends/genai/real_runtime.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include <array>
#include "backends/genai/runnable.h"
#include "backends/genai/sampler.h"
#include "pipeline/audit.h"
#include "pipeline/preprocessing.h"
#include "pipeline/tokenizer.h"
#include "support/lists.h"
#include "support/progress.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr int kOtherRate = 44100;

Shape integers(const Tensor& tensor) {
  Shape values(tensor.size());
  for (std::int64_t i = 0; i < tensor.size(); ++i)
    values[i] = static_cast<std::int64_t>(tensor.at(i));
  return values;
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return text;
}

Tensor count_of(std::int64_t count) {
  return make_tensor(DType::i64, {1}, std::array{static_cast<double>(count)});
}

std::int64_t bos_of(const Folder& folder) {
  return folder.sizes.contains("bos_token_id") ? folder.sizes.at("bos_token_id") : -1;
}

bool has_file(const Folder& folder, const std::string& name) {
  std::error_code ignored;
  return std::filesystem::exists(folder.path / name, ignored);
}

}  // namespace

RealRuntime::RealRuntime(const CheckRequest& request, const Folder& folder, Reference& reference,
                         Pipeline& pipeline, Stages& stages, Evidence& evidence)
    : request_(request),
      folder_(folder),
      reference_(reference),
      pipeline_(pipeline),
      stages_(stages),
      evidence_(evidence),
      genai_([&] {
        const OrtSettings settings =
            ort_settings(request.engine, [&]() -> Reference& { return reference; });
        return Genai(reference.arena(), runnable_folder(folder, settings, scratch_.path()),
                     settings);
      }()) {}

void RealRuntime::add(Finding fault, const std::string& part) {
  fault.site.stream = part;
  if (!has_same_fault(evidence_.faults, fault)) evidence_.faults.push_back(std::move(fault));
}

void RealRuntime::leave_open(const std::string& what, const Error& refusal) {
  const std::string gap = fmt::format("{} in onnxruntime-genai ({})", what, refusal.reason());
  if (folder_.parts.size() > 1) return evidence_.doubt(Cause::not_run, gap);
  evidence_.coverage.unexercised.push_back(gap);
}

// A crash is a fault. A refusal may be the runtime's own limit, so it leaves the matter open.
void RealRuntime::attempt(const std::string& what, const std::string& part,
                          const std::function<void()>& work) {
  try {
    work();
  } catch (const WorkerLost& lost) {
    add({.site = {.node = "onnxruntime-genai"},
         .summary = fmt::format("onnxruntime-genai {} in {}", lost.what(), what)},
        part);
  } catch (const Error& error) {
    leave_open(what, error);
  }
}

bool RealRuntime::load() {
  show_progress("loading the folder in onnxruntime-genai");
  attempt("loading the folder", "decoder", [&] { genai_.load(); });
  return !genai_.version().empty();
}

void RealRuntime::check_template(const Composed& composed) {
  if (composed.messages->empty()) return;
  std::string rendered;
  try {
    rendered = genai_.render(*composed.messages);
  } catch (const WorkerLost&) {
    throw;
  } catch (const Error& error) {
    evidence_.warnings.push_back("onnxruntime-genai cannot apply the chat template: " +
                                 error.reason());
    return;
  }
  if (without_spaces(rendered) == without_spaces(composed.text)) return;
  const std::vector<Shape> ids = genai_.tokenize({composed.text, rendered}, false);

  Finding fault = other_ids(ids[0], ids[1], bos_of(folder_), "the chat template");
  fault.site.node = "chat template";
  if (folder_.parts.size() > 1) return add(fault, "decoder");
  evidence_.warnings.push_back("in onnxruntime-genai, " + fault.summary);
}

void RealRuntime::check_ids(const Prompt& prompt, const Shape& expected, const Shape& actual) {
  if (expected == actual) return;
  const std::string own_text = stages_.spell(expected);
  const std::string their_text = stages_.spell(actual);
  if (prompt.modality != "text" && own_text != their_text &&
      without_spaces(own_text) == without_spaces(their_text)) {
    evidence_.warnings.push_back(fmt::format(
        "onnxruntime-genai puts other white space around {} than the reference's processor does",
        prompt.modality == "image" ? "a picture" : "a sound"));
    return;
  }

  if (std::exchange(other_ids_, true)) return;
  add(other_ids(expected, actual, bos_of(folder_), "the tokenizer"),
      pipeline_.holds("encoder") ? "decoder" : pipeline_.reader_of(prompt.modality));
}

// The processor keys its tensors by role.
void RealRuntime::check_types(const std::string& part, const TensorMap& made) {
  const Roles& roles = folder_.part(part)->inputs;
  for (const onnx::Port& input : pipeline_.inputs_of(part)) {
    auto given = made.find(input.name);
    if (given == made.end()) given = made.find(roles.find(input.name).role);
    if (given == made.end() || onnx::dtype_of(input.type) == given->second.dtype ||
        !is_float(given->second.dtype))
      continue;
    add(folder_fault(
            part, input.name, Cause::preprocessing,
            fmt::format("the processor gives `{}` as {}, and the graph takes {}", input.name,
                        dtype_name(given->second.dtype), onnx::element_name(input.type)),
            "the runtime adds no cast; export this input in the processor's type"),
        part);
  }
}

// Returns whether it found no fault.
bool RealRuntime::check_media(const Prompt& prompt, bool users) {
  const std::string part = pipeline_.reader_of(prompt.modality);
  Composed composed = stages_.compose(prompt);
  const auto compare = [&](const TensorMap& made) {
    if (main_tensor(made) == nullptr) throw Error("its processor gives no features");
    const auto& [name, tensor] = *main_tensor(made);
    auto found = prompt.modality == "image" ? compare_pixels(stages_, tensor)
                                            : compare_sound(stages_, tensor);
    if (found) found->fault.site.node = name;
    return found;
  };
  const TensorMap made = genai_.process(composed.text, prompt.modality, composed.file);
  check_types(part, made);
  const TensorMap own = stages_.alter({});
  std::optional<MediaDifference> found = compare(made);
  if (found && prompt.modality == "audio") {
    composed = stages_.silence_ends();
    const std::string error = scientific(found->fault.error.value_or(1));
    found = compare(genai_.process(composed.text, prompt.modality, composed.file));
    if (!found && !composed.resampled && !users)
      evidence_.notes.push_back(
          "onnxruntime-genai pads the first and last frames of a sound in its own way; that moves "
          "the features by " +
          error);
  }
  if (found && (found->named || !(found->slight || composed.resampled))) {
    if (users) found->fault.site.input = composed.file;
    add(found->fault, part);
    return false;
  }
  if (found && (users || !composed.resampled)) {
    evidence_.warnings.push_back(fmt::format("{} by {}, as two {} may", found->fault.summary,
                                             scientific(found->fault.error.value_or(1)),
                                             composed.resampled ? "resamplers" : "decoders"));
  }
  const std::string ids = own.contains("decoder_input_ids") ? "decoder_input_ids" : "input_ids";
  if (!found && own.contains(ids) && made.contains("input_ids"))
    check_ids(prompt, integers(own.at(ids)), integers(made.at("input_ids")));
  return true;
}

void RealRuntime::check_preprocessing(const Prompt& prompt) {
  show_progress("comparing the processors");
  const std::string part = pipeline_.reader_of(prompt.modality);
  if (!stages_.has_processor() || !has_file(folder_, "tokenizer.json")) {
    evidence_.coverage.unexercised.push_back(
        fmt::format("onnxruntime-genai's preprocessing: the {} has no tokenizer",
                    stages_.has_processor() ? "folder" : "reference"));
    return;
  }
  attempt("the chat template", "decoder", [&] { check_template(stages_.compose(prompt)); });
  if (prompt.modality == "text") {
    return attempt("the tokenizer", part, [&] {
      const Composed composed = stages_.compose(prompt);
      check_ids(prompt, integers(stages_.alter({}).at("input_ids")),
                genai_.tokenize({composed.text}, pipeline_.holds("encoder"))[0]);
    });
  }
  bool sound = std::ranges::none_of(
      evidence_.faults, [&](const Finding& fault) { return fault.site.stream == part; });
  attempt("the processor", part, [&] {
    if (!probed_.insert(prompt.modality).second) return;
    sound = false;
    sound =
        check_media({prompt.modality, prompt.words}, false) &&
        (prompt.modality != "audio" || check_media({"audio", prompt.words, "", kOtherRate}, false));
  });
  if (!sound || prompt.file.empty()) return;
  try {
    check_media(prompt, true);
  } catch (const Error& error) {
    evidence_.warnings.push_back(
        fmt::format("onnxruntime-genai cannot read {}: {}", prompt.file, error.reason()));
  }
}

// The reference's own tensors, so that a fault in preprocessing is not found a second time.
TensorMap RealRuntime::inputs_of(const Prompt& prompt, const WholeRun& whole) const {
  TensorMap inputs = whole.media;
  inputs["input_ids"] = converted(whole.ids, DType::i32);
  if (pipeline_.holds("encoder")) return inputs;
  if (prompt.modality == "image") inputs["num_image_tokens"] = count_of(whole.placeholders);
  if (prompt.modality == "audio")
    inputs[folder_.part("speech")->inputs.name("audio_sizes")] = count_of(whole.placeholders);
  return inputs;
}

// Both run the same graphs, so they may differ by no more than either does from the reference.
bool RealRuntime::agrees(const WholeRun::Pass& expected, const TensorMap& actual) const {
  const Tensor& logits = actual.at("logits");
  const double floor = kFloatMargin * kFloatMargin * kFloatStep;
  const double rounding = pipeline_.rounds() ? expected.error : 0;
  return logits.size() == expected.logits.size() &&
         profile_error(expected.logits, logits).error() <=
             kCoarseMargin * std::max(rounding, floor);
}

Finding RealRuntime::explain(const WholeRun& whole, const std::vector<TensorMap>& actual) {
  const std::size_t step = actual.size() - 1;
  const Tensor& logits = actual[step].at("logits");
  Finding fault{.site = {.node = "onnxruntime-genai", .step = static_cast<int>(step)},
                .summary = "onnxruntime-genai gives other logits than its graphs do",
                .explanation =
                    "on the same inputs and tokens, so the cause is in its cache, its session "
                    "options or its config"};
  if (logits.size() == whole.passes[step].logits.size())
    fault.error = profile_error(whole.passes[step].logits, logits).error();
  const Roles& roles = folder_.part("decoder")->inputs;
  for (const auto& [role, cause] : {std::pair("position_ids", Cause::position),
                                    {"attention_mask", Cause::mask},
                                    {"inputs_embeds", step > 0 ? Cause::stale : Cause::layout}}) {
    const std::string name = roles.name(role);
    std::vector<TensorMap> imposed;
    for (std::size_t at = 0; at <= step; ++at) {
      const TensorMap& fed = whole.passes[at].fed;
      if (fed.contains(name) && actual[at].contains(name) &&
          fed.at(name).shape == actual[at].at(name).shape)
        imposed.push_back({{name, actual[at].at(name)}});
    }
    const auto again = imposed.size() > step ? pipeline_.run_whole(stages_, imposed) : std::nullopt;
    if (!again || !agrees(again->passes[step], actual[step])) continue;
    fault.site.node = name;
    fault.cause = cause;
    fault.proven = true;
    fault.summary =
        fmt::format("onnxruntime-genai feeds the decoder other {} than the reference has", role);
    fault.explanation =
        "it derives them from the model's type and the token ids and sizes in its config";
    fault.proof = "fed the same, our own run of the graphs gives its logits";
    break;
  }
  return fault;
}

// With no picture the runtime feeds features of rank 2, whatever the graph declares.
bool RealRuntime::takes_text_alone() const {
  if (!pipeline_.holds("embedding")) return true;
  const std::string name = folder_.part("embedding")->inputs.name("image_features");
  return std::ranges::none_of(pipeline_.inputs_of("embedding"), [&](const onnx::Port& input) {
    return input.name == name && input.shape && input.shape->size() == 3;
  });
}

void RealRuntime::check_generation(const Prompt& prompt, const WholeRun& whole) {
  show_progress("generating with onnxruntime-genai");
  const TensorMap inputs = inputs_of(prompt, whole);
  std::vector<std::string> watch;
  for (const char* role : {"position_ids", "attention_mask", "inputs_embeds"}) {
    const std::string name = folder_.part("decoder")->inputs.name(role);
    const auto fed = whole.passes[0].fed.find(name);
    if (fed != whole.passes[0].fed.end() && fed->second.dtype != DType::bf16) watch.push_back(name);
  }
  std::vector<TensorMap> actual;
  const std::int64_t longest = whole.ids.size() + std::ssize(whole.tokens) + 1;
  try {
    for (std::size_t step = 0; step < whole.passes.size(); ++step) {
      TensorMap state = step == 0 ? genai_.start(inputs, longest, {{"do_sample", false}}, watch)
                                  : genai_.force(whole.tokens[step - 1], watch);
      if (state.empty()) break;
      if (!agrees(whole.passes[step], actual.emplace_back(std::move(state))))
        return add(explain(whole, actual), "decoder");
    }
  } catch (const Error& error) {
    const bool lost = dynamic_cast<const WorkerLost*>(&error) != nullptr;
    if (!lost && actual.empty() && prompt.modality != "image" && !takes_text_alone()) {
      evidence_.warnings.emplace_back(
          "onnxruntime-genai runs this folder only on prompts with a picture; declare the "
          "embedding's image features as [rows, width] to lift that");
      return;
    }
    if (folder_.parts.size() == 1 && !lost) return leave_open("generating", error);
    return add(
        {.site = {.node = "onnxruntime-genai", .step = static_cast<int>(actual.size())},
         .summary = fmt::format("onnxruntime-genai {} on a prompt with {}, which the graphs run on",
                                lost ? error.what() : "fails", prompt.modality),
         .explanation = error.note_text()},
        pipeline_.reader_of(actual.empty() ? prompt.modality : "text"));
  }
  if (first_inputs_.empty()) first_inputs_ = inputs;
  vocabulary_ = whole.passes[0].logits.shape.back();
}

void RealRuntime::check_sampler() {
  if (first_inputs_.empty()) return;
  show_progress("trying the sampler");
  Shape special;
  for (const auto& [key, value] : reference_.config()) {
    if (key.ends_with("_token_id") || key.ends_with("_token_index"))
      special.push_back(static_cast<std::int64_t>(value));
  }
  driftline::check_sampler(genai_, first_inputs_, *folder_.config, vocabulary_, special,
                           request_.inputs.seed, evidence_);
  evidence_.stages.push_back("onnxruntime-genai " + genai_.version());
}

}  // namespace driftline
