// An ONNX model in ONNX Runtime.
#pragma once

#include "backends/onnxruntime/ort.h"
#include "backends/openers.h"

namespace driftline {

// What open_onnx() gives for any purpose but a check. The file runs as an application would run it.
std::unique_ptr<Engine> open_onnx_plainly(const Launch& launch);

// What the graphs show of how they generate. They are one and the same, unless steps have their
// own.
Traits onnx_traits(const onnx::Model& prefill, const onnx::Model& step);

}  // namespace driftline
