// The parts of a multimodal port, each beside the stage of the reference that it stands for.
#pragma once
#include <list>

#include "check/part_check.h"
#include "pipeline/folder.h"
#include "pipeline/parts.h"
#include "pipeline/stages.h"
#include "support/cleanup.h"

namespace driftline {

// The parts run together, each on what the one before it gave.
struct WholeRun {
  TensorMap media;  // what the vision, speech or encoder part was fed
  Tensor ids;       // of the prompt
  std::int64_t placeholders = 0;
  Shape tokens;  // forced, one for each step

  struct Pass {
    Tensor logits;     // of the last token
    double error = 0;  // of those, from the reference's
    TensorMap fed;     // to the decoder, but for its cache
  };
  std::vector<Pass> passes;
  OutputError agreement;
};

class Pipeline {
 public:
  // Borrows everything. Parts that no stage of the reference stands for are left out.
  Pipeline(const CheckRequest& request, const Folder& folder, Reference& reference);

  [[nodiscard]] bool holds(const std::string& part) const;
  // "text", "image" or "audio", in the order to try them.
  [[nodiscard]] std::vector<std::string> modalities() const;
  // The part that reads a modality first.
  [[nodiscard]] std::string reader_of(const std::string& modality) const;
  [[nodiscard]] const std::vector<onnx::Port>& inputs_of(const std::string& part) const;
  [[nodiscard]] bool rounds() const;
  // Of the decoder: whether it was judged and has no fault, and whether it is of other weights.
  [[nodiscard]] bool is_sound() const;
  [[nodiscard]] bool is_another_model() const;

  // Checks a decoder that is the only part, as if it were a file of its own.
  void judge_lone_decoder(const InputSources& sources, const std::function<void()>& meanwhile);

  // Judges each part that the request which `stages` has begun drives, on the reference's inputs.
  void judge_parts(Stages& stages, const std::set<std::string>& modalities);

  // Empty if a part cannot run. `imposed` replaces some of the decoder's inputs in each pass.
  std::optional<WholeRun> run_whole(Stages& stages, const std::vector<TensorMap>& imposed = {});

  // What each part showed, in the order in which they run.
  std::vector<std::pair<std::string, Evidence>> finish();

 private:
  struct Member {
    Member(const FolderPart& part, const CheckRequest& request, const Folder& folder,
           Reference& reference)
        : part(part), check(request, part_of_folder(folder, part, scratch.path()), {}, reference) {}

    const FolderPart& part;
    TemporaryPath scratch = TemporaryPath::scratch_folder();
    PartCheck check;
    Stage stage;
    bool driven = false;  // by the present request
  };

  Member* find(std::string_view name);
  [[nodiscard]] const Member* maker_of(const Member& reader, const std::string& input,
                                       std::string& output) const;
  void tie_inputs(Member& member);
  bool tie_outputs(Member& member, Stages& stages);
  void hand_over(const Member& reader, PreparedInputs& inputs) const;
  void merge_features(Stages& stages, PreparedInputs& inputs);
  bool embed(Stages& stages, int step, TensorMap& prefill);

  Reference& reference_;
  InputSources no_inputs_;  // the reference has them already
  std::list<Member> members_;
};

}  // namespace driftline
