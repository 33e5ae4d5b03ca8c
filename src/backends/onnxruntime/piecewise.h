// Runs a model that is too large for the memory limit as a row of sessions, a few layers each.
//
// A piece ends just before the product whose weights would make it too large, so most of what the
// optimiser fuses stays together. Unlike a Stepper's span, it exposes only what later pieces read.
#pragma once

#include "backends/onnxruntime/ort.h"
#include "graph/flow.h"

namespace driftline {

class Piecewise {
 public:
  // Whether there is a memory limit, and one session for the model might pass it.
  static bool is_needed(const onnx::Model& model);

  // The model with its large constants declared as inputs. It loads if the model's nodes do.
  static onnx::Model without_weights(onnx::Model model);

  // If the request has a path to save to, each piece is saved under a name that starts so.
  Piecewise(onnx::Model model, SessionRequest request, Ort::Weights weights)
      : model_(std::move(model)), request_(std::move(request)), weights_(weights) {}

  // Gives every output that is a tensor.
  TensorMap run(Ort& engine, const TensorMap& feeds);

  // Of the last run: the optimiser's passes that changed any piece, and the saved pieces joined up.
  // That graph holds only for the shapes of that run.
  [[nodiscard]] const std::vector<std::string>& passes() const { return passes_; }
  [[nodiscard]] const onnx::Model& optimized() const { return optimized_; }

 private:
  TensorMap run_piece(Ort& engine, onnx::Model piece, TensorMap values, int number);
  void append_optimized(onnx::Model saved, const onnx::Model& source, int number);

  onnx::Model model_;
  SessionRequest request_;
  Ort::Weights weights_;
  std::vector<std::string> passes_;
  onnx::Model optimized_;
};

}  // namespace driftline
