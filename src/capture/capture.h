// Runs one model and stores its tensors as a trace.
#pragma once
#include <filesystem>

#include "driftline/check.h"

namespace driftline {

struct CaptureRequest {
  ReferenceSource model;     // a reference, or an engine's file
  std::string preprocessor;  // for an engine's file: the reference that makes its inputs
  InputRequest inputs;
  EngineRequest engine;
  std::filesystem::path output;
  std::string llama_cpp;
};

struct Captured {
  std::int64_t tensors = 0;
  std::int64_t bytes = 0;
};

// Stores a reference's module outputs, or every activation of an engine's graph, run unoptimised.
Captured capture(const CaptureRequest& request);

}  // namespace driftline
