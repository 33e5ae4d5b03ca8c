// Which operators of a model a provider has no kernel for, found without running the model.
#pragma once

#include "backends/onnxruntime/ort.h"
#include "engine/execution.h"

namespace driftline {

// Loads the model's file on the engine's provider, and sees what it leaves. Nodes that only work
// out shapes are left out, since the engine keeps those on the CPU by choice. A provider that does
// not start gives `unknown`: even the Python package's kernel registry needs CUDA's device.
KernelSupport find_missing_kernels(Ort& engine, const onnx::Model& model);

}  // namespace driftline
