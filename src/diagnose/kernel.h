// kernel: the engine computes an operator otherwise than ONNX specifies.
#pragma once

#include "engine/stepper.h"
#include "reference/reference.h"
#include "verdict/evidence.h"

namespace driftline {

// Too plain for a kernel to get wrong or to approximate, and the usual place of a port's own
// faults.
bool is_plain(const onnx::Node& node);

// Runs a failing subgraph by the `onnx` package's reference implementation. If that gives the
// PyTorch reference's result, the graph is right, and `fault` becomes the engine's. It takes two
// against one, since that implementation has bugs too. Does nothing where it cannot run.
void test_against_specification(Reference& python, const Reproduction& span, const Tensor& actual,
                                const std::string& engine, Finding& fault);

}  // namespace driftline
