// An ONNX model in ONNX Runtime.
#pragma once

#include "backends/onnxruntime/ort.h"
#include "engine/table.h"

namespace driftline {

// For a check: one graph, or one for the prefill and one for the steps after it.
std::unique_ptr<Engine> open_onnx(const Launch& launch);

// For any other purpose; open_onnx() calls it. The file runs as an application would run it.
std::unique_ptr<Engine> open_onnx_plainly(const Launch& launch);

// What the graphs show of how they generate. They are one and the same, unless steps have their
// own.
Traits onnx_traits(const onnx::Model& prefill, const onnx::Model& step);

}  // namespace driftline
