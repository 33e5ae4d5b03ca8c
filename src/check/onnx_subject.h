// An ONNX port as a Subject: one graph, or one for the prefill and one for the steps after it.
#pragma once
#include <memory>

#include "check/parts.h"
#include "check/subject.h"

namespace driftline {

// Borrows all but `part`. `steps` is the most that will be decoded after any prompt.
std::unique_ptr<Subject> make_onnx_subject(const CheckRequest& request, const Part& part, int steps,
                                           Arena& arena, Reference& reference);

}  // namespace driftline
