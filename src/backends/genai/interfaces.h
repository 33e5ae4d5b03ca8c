// What passes from one part of a pipeline to the next, and what can go wrong just there.
#pragma once
#include <optional>
#include <string>

#include "pipeline/folder.h"
#include "pipeline/stages.h"

namespace driftline {

// The place of the reference that a port with this role usually is; empty if there is none.
std::string usual_place(const Roles::Match& match);

// The place that a part's result stands for: `usual`, or one of `family` that has its size. With
// `by_value`, a place that the result is unmistakably nearer to wins.
std::optional<std::string> find_place(Stages& stages, const Tensor& result,
                                      const std::string& usual, const std::string& family,
                                      bool by_value);

// For a result that has no place: a fault if it should have been `usual`.
std::optional<Finding> misfit(const Stages& stages, const std::string& part,
                              const std::string& output, const Tensor& result,
                              const std::string& usual);

// A fault if what a decode step gave is the prefill's result, or some of its rows, and not `own`.
std::optional<Finding> reuse_of_prefill(const std::string& output, const Tensor& result,
                                        const Tensor& prefill, const Tensor& own);

// `embeddings` with the rows of `features` at the tokens that are marked.
Tensor with_rows(const Tensor& embeddings, const Tensor& marked, const Tensor& features);

}  // namespace driftline
