// Runs a folder through onnxruntime-genai itself, and holds what that does against the reference's
// processor and against our own run of the graphs.
#pragma once
#include "backends/genai/genai.h"
#include "backends/genai/pipeline.h"
#include "support/cleanup.h"

namespace driftline {

class RealRuntime {
 public:
  // Borrows everything, and adds what it finds to `report`.
  RealRuntime(const CheckRequest& request, const Folder& folder, Reference& reference,
              Pipeline& pipeline, Stages& stages, Evidence& evidence);

  // Returns false, and says why, if the runtime does not take the folder.
  bool load();

  // Its token ids and its pixels or audio features, for this prompt and for made-up ones.
  void check_preprocessing(const Prompt& prompt);

  // Its logits, on the inputs and tokens of `whole`, the present request's.
  void check_generation(const Prompt& prompt, const WholeRun& whole);

  void check_sampler();

 private:
  void attempt(const std::string& what, const std::string& part, const std::function<void()>& work);
  void leave_open(const std::string& what, const Error& refusal);
  void add(Finding fault, const std::string& part);
  void check_template(const Composed& composed);
  void check_ids(const Prompt& prompt, const Shape& expected, const Shape& actual);
  void check_types(const std::string& part, const TensorMap& made);
  bool check_media(const Prompt& prompt, bool users);
  [[nodiscard]] bool takes_text_alone() const;
  [[nodiscard]] TensorMap inputs_of(const Prompt& prompt, const WholeRun& whole) const;
  [[nodiscard]] bool agrees(const WholeRun::Pass& expected, const TensorMap& actual) const;
  Finding explain(const WholeRun& whole, const std::vector<TensorMap>& actual);

  const CheckRequest& request_;
  const Folder& folder_;
  Reference& reference_;
  Pipeline& pipeline_;
  Stages& stages_;
  Evidence& evidence_;
  TemporaryPath scratch_ = TemporaryPath::scratch_folder();
  Genai genai_;
  std::set<std::string> probed_;  // modalities
  TensorMap first_inputs_;        // the first that it generated from
  std::int64_t vocabulary_ = 0;
  bool other_ids_ = false;  // have been reported
};

}  // namespace driftline
