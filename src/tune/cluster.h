// Spreads a search's builds and correctness runs over the nodes of a Ray cluster.
//
// Each node runs this program as a worker, with a builder of its own on copies of the user's files.
// Plans go out and figures come back; no model does. Whatever must hold of one machine or of the
// delivered bytes stays here: timing, the user's tests, qualification and delivery.
#pragma once
#include "tune/builder.h"

namespace driftline {

// The first argument that makes the driftline program a node's worker, and that worker's main.
inline constexpr std::string_view kTuneWorkerArgument = "--serve-tune";
int serve_tune();

// Borrows `request` and `clock`. It connects in start(), which throws Error if no node can work.
std::unique_ptr<Builder> cluster_builder(const TuneRequest& request, std::unique_ptr<Builder> local,
                                         const Clock& clock);

// What a node is sent so that it can build and judge as this machine would:
// {"files": [...], "folder": ..., "request": {...}}, with absolute paths. A node puts each file at
// its own path under some root, and works in the copy of the folder.
Json pack_request(const TuneRequest& request);

// The parts of the request that builds and correctness runs depend on, with its files under `root`.
TuneRequest unpack_request(const Json& packed, const std::filesystem::path& root);

}  // namespace driftline
