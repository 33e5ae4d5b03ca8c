// optimizer: finds the passes that make the engine's graph differ from the one written.
#pragma once
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "backends/onnxruntime/ort.h"
#include "verdict/evidence.h"

namespace driftline {

// `faults` are where the real run, which gave `outputs` after `passes`, parts from the source
// graph. Sets their cause and proof: `optimizer` with the fewest passes whose absence cures it,
// or `kernel` if the run is the same with no optimiser.
void blame_engine(Ort& engine, const std::filesystem::path& file, const TensorMap& feeds,
                  const TensorMap& outputs, const std::vector<std::string>& passes,
                  const std::vector<Finding*>& faults);

// The fewest passes whose absence `cures` a failure, of all that `engine` has. It asks no session
// which passes ran, since the failing one may not open. Empty if there are none.
std::vector<std::string> passes_that_cure(
    Ort& engine, const std::function<bool(const std::vector<std::string>& disabled)>& cures);

}  // namespace driftline
