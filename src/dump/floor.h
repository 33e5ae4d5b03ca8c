// What the engine's arithmetic explains of an error.
//
// Twins of the reference run beside it, each with every operand and result moved by a random
// rounding step of that arithmetic, and quantized where the engine may quantize. All go on from the
// dump's tensor wherever it has one. So the floor is one operation's rounding where a dump is
// dense, and what builds up over many layers where it is sparse.
#pragma once
#include <array>

#include "dump/checkpoint.h"
#include "judge/profile.h"
#include "reference/replay.h"

namespace driftline {

struct Arithmetic {
  DType type = DType::f32;
  bool declared = false;
  // With no checkpoint: both sides of every product with a weight are quantized this way.
  Quantizer::Kind everywhere = Quantizer::Kind::none;
  double stored_step = 0;  // the rounding of a dump that is text

  [[nodiscard]] std::string name() const;
};

// "fp32", "tf32", "fp16", "bf16", "fp8" or "nvfp4". Throws Error for anything else.
Arithmetic declared_arithmetic(const std::string& name);

inline constexpr std::size_t kTwins = 2;

// A value in the reference's run and in its twins'.
struct Carried {
  Tensor own;
  std::array<Tensor, kTwins> twins;
  bool tainted = false;  // an earlier fault may have changed it in the engine
};

struct Floor {
  Profile noise;
  double scale = 1;   // of the noise, which is applied larger than fp32's step
  double least = 0;   // relative
  double margin = 1;  // over the whole tensor

  [[nodiscard]] double size() const;
  // The error over floor times margin, in the whole tensor or any part: up to 1 is rounding.
  [[nodiscard]] double excess(const Profile& error) const;
  // For a result of another size in each part, with the same relative rounding.
  [[nodiscard]] Floor resized(const Profile& like) const;
};

// How much a checkpoint's own activation scale costs at one product.
struct QuantizerCost {
  int operation = -1;
  double error = 0;
  double needed = 0;  // with a scale that suits the values
};

class Twins {
 public:
  // Borrows the reference and the checkpoint, which may be null.
  Twins(Reference& reference, const Replay::Substitute& substitute, const Arithmetic& arithmetic,
        const Checkpoint* checkpoint);

  // Runs the operations, and keeps `wanted` of what they make.
  void advance(const std::vector<int>& operations, const std::set<ValueId>& wanted);
  [[nodiscard]] Tensor value(std::size_t twin, ValueId value) {
    return replays_[twin].evaluate(value);
  }
  void set(std::size_t twin, ValueId value, const Tensor& tensor) {
    replays_[twin].pin(value, tensor);
  }
  void drop(ValueId value);

  // `stored` is the type that the dump holds it in.
  Floor floor(ValueId value, const Tensor& own, DType stored, const Ignored& ignored);
  void disturb(Step& step) const;

  // The weight that a product applies, by name; empty if it has none.
  [[nodiscard]] std::string weight_name(const Operation& operation) const;
  [[nodiscard]] const std::vector<QuantizerCost>& costs() const { return costs_; }

 private:
  [[nodiscard]] Quantizer quantizer_of(const Operation& operation) const;
  void run_span(std::span<const int> span, const std::set<ValueId>& wanted, int last);

  const ReferenceGraph& graph_;
  Arithmetic arithmetic_;
  const Checkpoint* checkpoint_;
  std::vector<Replay> replays_;
  std::vector<ValueId> passing_;  // made only for the next span
  std::vector<QuantizerCost> costs_;
};

}  // namespace driftline
