// Runs one model and stores its tensors as a trace.
#pragma once
#include <filesystem>

#include "driftline/check.h"

namespace driftline {

struct CaptureRequest {
  ReferenceSource model;     // a reference, or an ONNX file
  std::string preprocessor;  // for an ONNX file: the reference that makes its inputs
  InputRequest inputs;
  EngineRequest engine;
  std::filesystem::path output;
};

struct Captured {
  std::int64_t tensors = 0;
  std::int64_t bytes = 0;
};

// Stores a reference's module outputs, or every activation of an ONNX graph run unoptimised.
Captured capture(const CaptureRequest& request);

}  // namespace driftline
