#include "check/reproducer.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "graph/write.h"
#include "support/cleanup.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

// Everything that comes from the model is in case.json, so none of it is ever read as code.
constexpr std::string_view kScript =
    R"py("""Runs model.onnx on its test data, and exits with 1 while the output is wrong.

Needs numpy, onnx and onnxruntime. case.json says what was found.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

here = Path(__file__).parent
case = json.loads((here / "case.json").read_text(encoding="utf-8"))
data = here / "test_data_set_0"
inputs = [onnx.load_tensor(path) for path in data.glob("input_*.pb")]
feeds = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in inputs}
expected = onnx.numpy_helper.to_array(onnx.load_tensor(data / "output_0.pb"))


def error(optimize):
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(here / "model.onnx", options, ["CPUExecutionProvider"])
    actual, wanted = session.run(None, feeds)[0].astype(float), expected.astype(float)
    if actual.shape != wanted.shape:
        return np.inf
    # Attention masks may be filled with any very low number.
    differs = (actual != wanted) & ~((actual <= -5e3) & (wanted <= -5e3))
    scale = np.linalg.norm(wanted[np.isfinite(wanted) & (wanted > -5e3)]) or 1.0
    return np.linalg.norm(actual[differs] - wanted[differs]) / scale


errors = {optimize: error(optimize) for optimize in (False, True)}
print(f"ONNX Runtime {ort.__version__}; relative error allowed: {case['tolerance']:.1e}")
print(f"unoptimised: {errors[False]:.1e}; optimised: {errors[True]:.1e}")
sys.exit(0 if errors[case["needs_optimizer"]] <= case["tolerance"] else 1)
)py";

bool is_ours(const fs::path& path) {
  const std::string name = path.filename().string();
  const bool tensor =
      path.parent_path().filename() == "test_data_set_0" && path.extension() == ".pb";
  return tensor || name == "test_data_set_0" || name == "model.onnx" || name == "model.onnx.data" ||
         name == "case.json" || name == "reproduce.py";
}

}  // namespace

Reproduction cut_out(const Stepper& stepper, const std::string& output,
                     const std::function<bool(const std::string&)>& is_start,
                     const Tensor& expected) {
  const std::vector<int> nodes = stepper.flow().ancestors(
      {&output, 1},
      [&](const std::string& name) { return stepper.find(name) != nullptr && is_start(name); });
  Reproduction cut{onnx::cut(stepper.flow(), nodes, {}, stepper.held()), {}, expected};
  cut.model.graph.outputs = {onnx::Port::of(output, expected)};
  for (const onnx::Port& input : cut.model.graph.inputs)
    cut.inputs[input.name] = stepper.held().at(input.name);
  return cut;
}

void require_reproducer_folder(const fs::path& folder) {
  require_writable(folder, {});
  if (!fs::exists(folder) || (fs::is_directory(folder) && fs::is_empty(folder))) return;
  const auto foreign = [](const fs::directory_entry& entry) { return !is_ours(entry.path()); };
  if (!fs::exists(folder / "reproduce.py") ||
      std::ranges::any_of(fs::recursive_directory_iterator(folder), foreign)) {
    throw Error("the reproducer's folder holds other files")
        .at(folder)
        .help("name a new or empty folder");
  }
}

void write_reproducer(const Reproduction& reproduction, const Fault& fault, double tolerance,
                      const std::string& engine_version, const fs::path& folder) {
  const TemporaryPath part = TemporaryPath::beside(folder);
  const fs::path data = part.path() / "test_data_set_0";
  fs::create_directories(data);
  const onnx::Graph& graph = reproduction.model.graph;
  onnx::write_model(reproduction.model, part.path() / "model.onnx");
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    const std::string& name = graph.inputs[i].name;
    write_text(data / fmt::format("input_{}.pb", i),
               onnx::encode_tensor(name, reproduction.inputs.at(name)));
  }
  write_text(data / "output_0.pb",
             onnx::encode_tensor(graph.outputs[0].name, reproduction.expected));
  const Json description{{"schema", 1},
                         {"summary", fault.summary},
                         {"cause", fault.cause},
                         {"explanation", fault.explanation},
                         {"node", fault.node},
                         {"onnxruntime", engine_version},
                         {"needs_optimizer", reproduction.optimize},
                         {"tolerance", tolerance}};
  write_text(part.path() / "case.json",
             description.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  write_text(part.path() / "reproduce.py", kScript);
  require_reproducer_folder(folder);
  fs::remove_all(folder);
  part.move_to(folder);
}

}  // namespace driftline
