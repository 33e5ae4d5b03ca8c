// Where the nodes of a graph really run, from the engine's own profile and records.
#pragma once
#include <filesystem>

#include "backends/onnxruntime/ort.h"
#include "backends/onnxruntime/profile.h"
#include "driftline/report.h"

namespace driftline {

// What Placement::taken calls the nodes that a provider compiled, whose times are not told apart.
inline constexpr std::string_view kCompiled = "compiled";

class PlacementSurvey {
 public:
  // Runs the file twice, and keeps the times of the second run. Leaves `engine` closed.
  PlacementSurvey(Ort& engine, const std::filesystem::path& file, const onnx::Model& model,
                  const Workload& workload);

  [[nodiscard]] const std::vector<Kernel>& kernels() const { return kernels_; }

  // `model` is the file's.
  [[nodiscard]] Placement placement(const onnx::Model& model) const;

  // `model` is the file's with its branches opened, which `cpu` runs to learn the head sizes.
  [[nodiscard]] std::vector<PlacedAttention> attention(Ort& cpu, const onnx::Model& model,
                                                       const TensorMap& feeds) const;

 private:
  std::string file_name_;
  std::string provider_;
  std::vector<Kernel> kernels_;
  std::vector<Assignment> assignments_;
};

}  // namespace driftline
