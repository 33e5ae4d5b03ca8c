// A GGUF file, run by the user's llama.cpp, as a Subject.
#pragma once
#include <memory>

#include "check/subject.h"

namespace driftline {

// Borrows everything. `steps` is the most that will be decoded after any prompt.
std::unique_ptr<Subject> make_gguf_subject(const CheckRequest& request, const InputSources& sources,
                                           int steps, Arena& arena, Reference& reference);

}  // namespace driftline
