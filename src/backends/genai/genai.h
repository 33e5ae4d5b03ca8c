// The user's onnxruntime-genai, in a Python process of its own: it has its own processors, cache,
// positions and sampler, which no run of the graphs alone can show.
#pragma once
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "backends/onnxruntime/ort.h"

namespace driftline {

// Every method throws WorkerLost if the runtime crashes or hangs, and the next call loads the
// folder again. Errors that the runtime reports are thrown as Error.
class Genai {
 public:
  Genai(Arena& arena, std::filesystem::path folder, OrtSettings settings)
      : arena_(arena), folder_(std::move(folder)), settings_(std::move(settings)) {}

  void load();
  void close() { worker_.reset(); }
  [[nodiscard]] const std::string& version() const { return version_; }

  // With `special`, the tokenizer adds what it would, such as a BOS.
  std::vector<Shape> tokenize(const std::vector<std::string>& texts, bool special);
  // Applies the folder's chat template.
  std::string render(const Json& messages);
  // What its processor makes of a prompt, and of a picture or sound if `modality` names one.
  TensorMap process(const std::string& text, const std::string& modality, const std::string& file);

  // These two give the last token's "logits", and what the runtime fed the graphs' inputs in
  // `watch`. `search` overrides the config's options.
  TensorMap start(const TensorMap& inputs, std::int64_t longest, const Json& search,
                  const std::vector<std::string>& watch);
  // Gives nothing if that token ends the generation.
  TensorMap force(std::int64_t token, const std::vector<std::string>& watch);

  // After start(): the sampler's choice from each row of `scores`.
  Shape sample(const Tensor& scores);

 private:
  Json call(const Json& request);
  TensorMap collect(const Json& reply);

  Arena& arena_;
  std::filesystem::path folder_;
  OrtSettings settings_;
  std::unique_ptr<Worker> worker_;
  std::string version_;
};

}  // namespace driftline
