#include "backends/genai/sampler.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>
#include <ranges>

#include "pipeline/audit.h"

namespace driftline {
namespace {

constexpr std::int64_t kDraws = 8;
constexpr std::int64_t kLikely = 64;  // tokens of each row that hold nearly all its probability

struct Trial {
  std::string name;
  Json search;
  bool used = false;  // by the config
};

// In every other row the likely tokens are the vocabulary's last, which a kernel with too small a
// grid never reaches. A special token is never among them.
std::vector<float> make_scores(std::int64_t vocabulary, const Shape& special, int seed) {
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> spread(0, 4);
  std::vector<float> scores(kDraws * vocabulary);
  for (float& score : scores) score = spread(generator);
  for (std::int64_t row = 0; row < kDraws; ++row) {
    const std::span own = std::span(scores).subspan(row * vocabulary, vocabulary);
    for (std::int64_t i = 0; i < std::min(kLikely, vocabulary); ++i)
      own[row % 2 == 0 ? vocabulary - 1 - i : generator() % vocabulary] = 20 + spread(generator);
    for (const std::int64_t token : special) {
      if (token >= 0 && token < vocabulary) own[token] = -1e9;
    }
  }
  return scores;
}

// Whether the options allow that token. Temperature is 1, and top-p gets a little slack.
bool is_allowed(std::span<const float> scores, std::int64_t token, const Json& search) {
  if (token < 0 || token >= std::ssize(scores)) return false;
  double above = 0;
  double total = 0;
  std::int64_t rank = 0;
  for (const float score : scores) {
    total += std::exp(score);
    above += score > scores[token] ? std::exp(score) : 0;
    rank += score > scores[token] ? 1 : 0;
  }
  const std::int64_t most = search.value("do_sample", false) ? search.value("top_k", 0) : 1;
  const double share = search.value("top_p", 1.0);
  return (most <= 0 || rank < most) && (share <= 0 || above / total < share + 1e-3);
}

std::vector<Trial> trials(const Json& config, std::int64_t vocabulary) {
  const auto sampling = [](std::int64_t top_k, double top_p) {
    return Json{{"do_sample", true}, {"top_k", top_k}, {"top_p", top_p}};
  };
  const std::int64_t few = std::min<std::int64_t>(vocabulary, 20);
  std::vector<Trial> all{{"greedy search", {{"do_sample", false}}, true},
                         {"top-k", sampling(few, 1)},
                         {"top-p alone", sampling(0, 0.5)},
                         {"top-k with top-p", sampling(few, 0.5)}};
  if (const Json own = config.value("search", Json::object()); own.value("do_sample", false))
    all.push_back({"the config's own search",
                   sampling(own.value("top_k", 50), own.value("top_p", 0.0)), true});
  return all;
}

}  // namespace

void check_sampler(Genai& runtime, const TensorMap& inputs, const Json& config,
                   std::int64_t vocabulary, Shape special, int seed, Evidence& evidence) {
  const Json ends = config.at("model").value("eos_token_id", Json());
  for (const Json& end : ends) {  // a lone number is a range of one
    if (end.is_number_integer()) special.push_back(end);
  }
  const std::vector<float> scores = make_scores(vocabulary, special, seed);
  for (Trial& trial : trials(config, vocabulary)) {
    Json& search = trial.search;
    const std::string where = fmt::format("{} over {} tokens", trial.name, vocabulary);
    Finding fault =
        folder_fault("decoder", "sampler", Cause::kernel, "", "its options were " + search.dump());
    search.update({{"temperature", 1.0}, {"random_seed", seed}});
    try {
      runtime.start(inputs, inputs.at("input_ids").size() + kDraws + 1, search, {});
      const Shape tokens = runtime.sample(make_tensor({kDraws, vocabulary}, scores));
      const auto is_right = [&](std::int64_t row) {
        return is_allowed(std::span(scores).subspan(row * vocabulary, vocabulary), tokens.at(row),
                          search);
      };
      if (std::ranges::all_of(std::views::iota(0L, kDraws), is_right)) continue;
      fault.summary = "the sampler picks tokens that " + where + " rules out";
      if (!trial.used) {
        evidence.warnings.push_back("in onnxruntime-genai, " + fault.summary +
                                    "; this config does not search so");
        continue;
      }
    } catch (const WorkerLost& lost) {
      fault.summary = fmt::format("the sampler {} in {}", lost.what(), where);
    } catch (const Error& error) {
      fault.summary = "the sampler fails in " + where;
      fault.explanation = error.note_text();
    }
    evidence.faults.push_back(fault);
    return;
  }
}

}  // namespace driftline
