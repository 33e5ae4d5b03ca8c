// Shrinks a crash, a hang or an error of the engine to what triggers it.
//
// Each trial has a new process. The trials ask, in turn: whether the first call fails or only a
// later one; whether the CPU fails too; which nodes are enough; whether the optimiser, memory
// patterns or shared buffers are needed; and at which lengths it happens.
#pragma once
#include <map>
#include <optional>
#include <string>

#include "backends/onnxruntime/excerpt.h"
#include "verdict/evidence.h"

namespace driftline {

// How a session was used when it failed.
struct Failure {
  std::filesystem::path file;
  Excerpt whole;                               // the file's model, and the session's calls so far
  std::map<std::string, std::string> aliases;  // see Ort::write_in_place
  WorkerLost lost;
  bool loading = false;  // or else running
  std::string message;   // the engine's own, if it gave one
};

struct Crash {
  Finding fault;
  std::optional<Excerpt> excerpt;  // the least that fails; empty if it did not happen again
  bool on_provider = false;        // the excerpt needs it
  bool optimize = true;            // and these
  std::map<std::string, std::string> aliases;
};

// Whether the CPU loads the file unoptimised, and runs its last call if it has any. If it does
// not, an error is the model's or the inputs', and no finding.
bool runs_plainly(Arena& arena, const OrtSettings& settings, const std::filesystem::path& file,
                  const Excerpt& model);

Crash shrink_crash(Arena& arena, const OrtSettings& settings, const Failure& failure);

}  // namespace driftline
