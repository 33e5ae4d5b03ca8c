// What can be told of a folder with no reference, and without running it.
#pragma once

#include "graph/model.h"
#include "pipeline/folder.h"
#include "verdict/evidence.h"

namespace driftline {

// The inputs and outputs of a part, less those between its own stages.
struct PartPorts {
  std::vector<onnx::Port> inputs;
  std::vector<onnx::Port> outputs;
  bool complete = true;  // every file is there
};

// Reads each graph that is there. Throws Error for one that is damaged.
std::map<std::filesystem::path, onnx::Model> read_graphs(const Folder& folder);

PartPorts ports_of(const FolderPart& part,
                   const std::map<std::filesystem::path, onnx::Model>& graphs);

// The provider that the runtime gives a graph when the decoder is on `decoder`, or where that is
// empty, on the one in its config.
std::string provider_of(const Folder& folder, const FolderGraph& graph, const std::string& decoder);

// Adds a fault for each part on another provider than the decoder's. See provider_of.
void audit_providers(const Folder& folder, const std::string& decoder, Evidence& evidence);

// Adds a fault for each file that is missing, each name or size in the config that its graph does
// not have, and each interface between parts whose ends differ in type or shape.
void audit_graphs(const Folder& folder, const std::map<std::filesystem::path, onnx::Model>& graphs,
                  Evidence& evidence);

// A fault in how a folder is put together, which needs no run to prove it.
Finding folder_fault(const std::string& part, const std::string& node, Cause cause,
                     const std::string& summary, const std::string& explanation);

}  // namespace driftline
