#include "backends/genai/interfaces.h"

#include <fmt/format.h>

#include <algorithm>

#include <cmath>
#include "judge/profile.h"
#include "pipeline/audit.h"

namespace driftline {

std::string usual_place(const Roles::Match& match) {
  if (match.role == "image_features") return "image";
  if (match.role == "audio_features") return "audio";
  if (match.role == "inputs_embeds") return "embeddings";
  if (match.role == "encoder_hidden_states" || match.role == "encoder_outputs")
    return "encoder_last_hidden_state";
  if (!match.role.starts_with("cross_")) return "";
  return fmt::format("present.{}.encoder.{}", match.layer,
                     match.role.ends_with("key_names") ? "key" : "value");
}

std::optional<std::string> find_place(Stages& stages, const Tensor& result,
                                      const std::string& usual, const std::string& family,
                                      bool by_value) {
  std::vector<std::string> options;
  for (const auto& [place, shape] : stages.places()) {
    if (element_count(shape) == result.size() && (place == usual || place.starts_with(family)))
      options.insert(place == usual ? options.begin() : options.end(), place);
  }
  if (options.empty()) return std::nullopt;
  if (!by_value) return options[0];
  std::string best;
  double least = HUGE_VAL;
  for (const std::string& option : options) {
    const double error = profile_error(stages.tensor(option), result).error();
    const bool better = best == usual ? displaces(error, least) : error < least;
    if (best.empty() || better) std::tie(best, least) = std::pair(option, error);
    if (least < kUnmistakable * 1e-3) break;
  }
  return best;
}

std::optional<Finding> misfit(const Stages& stages, const std::string& part,
                              const std::string& output, const Tensor& result,
                              const std::string& usual) {
  const auto place =
      std::ranges::find(stages.places(), usual, &std::pair<std::string, Shape>::first);
  if (place == stages.places().end()) return std::nullopt;
  const Shape& own = place->second;
  Finding fault = folder_fault(part, output, Cause::layout,
                               fmt::format("`{}` is {}, and the reference's is {}", output,
                                           describe(result.shape), describe(own)),
                               "the next part cannot take it");
  if ((usual == "image" || usual == "audio") && !result.shape.empty() &&
      result.shape.back() == own.back()) {
    const std::int64_t rows = result.size() / own.back();
    const std::int64_t placeholders = element_count(own) / own.back();
    fault.summary = fmt::format("{} gives {} rows of features for {} placeholder tokens", part,
                                rows, placeholders);
    fault.explanation = "each placeholder takes one row; check the pooling and the patch size";
    fault.parameters = {{"rows", {static_cast<double>(rows)}},
                        {"placeholders", {static_cast<double>(placeholders)}}};
  }
  return fault;
}

std::optional<Finding> reuse_of_prefill(const std::string& output, const Tensor& result,
                                        const Tensor& prefill, const Tensor& own) {
  Finding fault = folder_fault("embedding", output, Cause::stale,
                               "a decode step is given the embeddings of the prefill", "");
  if (result.size() != own.size()) {
    if (result.shape != prefill.shape) return std::nullopt;
    fault.explanation = fmt::format("`{}` keeps the prefill's shape, {}, for one token", output,
                                    describe(result.shape));
    return fault;
  }
  const Floats now(result);
  const Floats before(prefill);
  for (std::int64_t start = 0; start + now.size() <= before.size(); start += now.size()) {
    if (!std::equal(now.begin(), now.end(), before.begin() + start)) continue;
    fault.explanation = fmt::format("`{}` is row {} of the prefill's, not the new token's", output,
                                    start / now.size());
    fault.proof = "the two agree in every bit";
    fault.error = profile_error(own, result).error();
    return fault;
  }
  return std::nullopt;
}

Tensor with_rows(const Tensor& embeddings, const Tensor& marked, const Tensor& features) {
  std::vector<float> merged = Floats(embeddings).copy();
  const Floats rows(features);
  const std::int64_t width = embeddings.shape.back();
  const float* next = rows.begin();
  for (std::int64_t token = 0; token < marked.size() && rows.end() - next >= width; ++token) {
    if (marked.at(token) == 0) continue;
    std::copy_n(next, width, merged.begin() + (token * width));
    next += width;
  }
  return converted(make_tensor(embeddings.shape, std::move(merged)), embeddings.dtype);
}

}  // namespace driftline
