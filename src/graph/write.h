// Encodes models and tensors as ONNX.
#pragma once
#include <filesystem>
#include <functional>
#include <string>

#include "graph/model.h"

namespace driftline::onnx {

struct ExternalPlace {
  std::string location;
  std::int64_t offset = 0;
};

// Asked about each top-level constant; with no answer, its data goes inside the model.
using Placer = std::function<std::optional<ExternalPlace>(const std::string&, const Constant&)>;

// Local functions are not written: inline them first.
std::string encode_model(const Model& model, const Placer& place = {});

// A TensorProto, as ONNX test data holds it.
std::string encode_tensor(const std::string& name, const Tensor& tensor);

// Writes atomically. Weights over 1 GB in all go to `<path>.data`.
void write_model(const Model& model, const std::filesystem::path& path);

}  // namespace driftline::onnx
