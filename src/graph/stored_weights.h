// The numbers a graph really computes with: its float constants, and its quantized ones decoded.
#pragma once
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/flow.h"

namespace driftline::onnx {

// Integer codes seen as [outer, length, inner], with a scale for each block along `length`.
struct Quantization {
  int bits = 8;
  Tensor codes;
  Tensor scales;
  std::optional<Tensor> zeros;
  std::int64_t length = 1;
  std::int64_t inner = 1;
  std::int64_t block = 0;           // 0: one scale for each index along `length`, or one in all
  bool packed = false;              // MatMulNBits: codes and zeros share bytes, and rows are padded
  std::span<const float> codebook;  // MatMulBnb4: each four bits, the high ones first, pick one

  // GGUF, in place of codes and scales: has llama.cpp decode all values or one, and names the type.
  std::function<Tensor()> decoded;
  std::function<double(std::int64_t)> decoded_at;
  std::string name;
};

struct StoredWeight {
  std::string name;                  // of the constant
  std::vector<std::string> readers;  // labels of the nodes that apply it to an activation
  bool lookup = false;
  bool computed_on = false;  // the graph makes another weight from it before applying that
  Shape shape;
  Tensor floats;  // unset when quantized
  std::optional<Quantization> quantization;

  [[nodiscard]] double at(std::int64_t position) const;
  [[nodiscard]] Tensor values() const;          // f32
  [[nodiscard]] std::string precision() const;  // "fp16", "4-bit", ...

  // Quantized only: the step of each group that shares one, and each element's group (i32).
  [[nodiscard]] Floats steps() const;
  [[nodiscard]] std::int64_t group_count() const;
  [[nodiscard]] Tensor groups() const;
  [[nodiscard]] double zero(std::int64_t group) const;

  // A large matrix whose rows share no step, as weights of a few rows each. Empty for any other.
  [[nodiscard]] std::vector<StoredWeight> bands() const;
};

// The value whose elements a DequantizeLinear node reads, behind any look-ups and moves.
std::string codes_behind(const Flow& flow, const Node& dequantizer);

// The constants that make the weight hold `values`, in its own type or with its own quantizer.
// Empty if it has a form that cannot be written.
std::map<std::string, Constant> encode_weight(const Flow& flow, const StoredWeight& weight,
                                              const Tensor& values);

// Throws Error if a quantized weight's scales do not fit its shape.
std::vector<StoredWeight> stored_weights(const Flow& flow);

}  // namespace driftline::onnx
