// The half of converter.h that runs the model. Reductions are added to the graph, so that only a
// few numbers for each layer leave the engine.
#include <algorithm>
#include <cmath>

#include "convert/converter.h"
#include "graph/operators.h"
#include "support/progress.h"

namespace driftline {
namespace {

using onnx::Node;

// The least that an input counts for, as a share of the median one.
constexpr float kLeastImportance = 0.1F;

void normalize(std::vector<float>& importance) {
  std::vector<float> sorted = importance;
  std::ranges::sort(sorted);
  const float median = sorted[sorted.size() / 2];
  const float unit = median > 0 ? median : sorted.back();
  const bool usable = unit > 0 && std::isfinite(sorted.back() / unit);
  for (float& value : importance) value = usable ? (value / unit) + kLeastImportance : 1;
}

// The values that static quantization may round: layers' inputs, and whatever integers can flow to.
std::set<std::string> ranged_values(const onnx::Graph& graph, const std::vector<Layer>& layers) {
  std::set<std::string> values;
  std::set<std::string> results;
  for (const Layer& layer : layers) {
    for (const int index : layer.nodes) {
      const Node& node = graph.nodes[index];
      if (node.op != "Gather") values.insert(node.input(0));
      if (node.op == "Conv") results.insert(node.outputs[0]);
    }
  }
  for (const Node& node : graph.nodes) {
    if (results.contains(node.input(0)) &&
        (carries_integers(node) || onnx::is_one_of(node, {"Relu", "Clip"})))
      results.insert(node.outputs[0]);
  }
  values.merge(results);
  return values;
}

double mean_relative(const Tensor& errors, const Tensor& norms) {
  const Floats error(errors);
  const Floats norm(norms);
  double sum = 0;
  for (std::int64_t i = 0; i < error.size(); ++i)
    sum += error[i] == 0 ? 0 : std::min(error[i] / norm[i], 1e4F);
  return std::isfinite(sum)
             ? std::sqrt(sum / static_cast<double>(std::max<std::int64_t>(error.size(), 1)))
             : 100;
}

}  // namespace

void Converter::observe(const Launch& engine, onnx::Model model,
                        const std::vector<std::string>& outputs, std::span<const TensorMap> batches,
                        const std::function<void(const TensorMap&)>& take) {
  if (outputs.empty()) return;
  model.graph.outputs.clear();
  for (const std::string& name : outputs) model.graph.outputs.push_back({name});
  remove_unused(model.graph);
  Launch launch = engine;
  launch.part = {store_.splice(model, "observed.onnx")};
  const std::unique_ptr<Engine> session = open_engine(launch);
  session->load();
  for (const TensorMap& feeds : batches) {
    session->run({feeds}, Phase::prefill, true);
    take(session->results().outputs);
  }
}

void Converter::calibrate(const Launch& engine, std::span<const TensorMap> batches) {
  show_progress("calibrating");
  onnx::Model model = source_;
  Editor editor(model);
  std::vector<Node>& nodes = model.graph.nodes;
  std::vector<std::string> outputs;
  const std::set<std::string> values = ranged_values(source_.graph, layers());
  for (const std::string& value : values) {
    for (const char* op : {"ReduceMin", "ReduceMax"})
      outputs.push_back(editor.reduce(nodes, {.name = value}, op, value, std::nullopt));
  }
  std::vector<std::size_t> weighed;  // the layer of each later output
  for (std::size_t layer = 0; layer < layers().size(); ++layer) {
    for (const int index : layers()[layer].nodes) {
      const Node& node = source_.graph.nodes[index];
      if (!onnx::is_one_of(node, {"MatMul", "Gemm"})) continue;
      const std::string shape =
          editor.constant(node.label() + "_rows", DType::i64, {2},
                          {-1, static_cast<double>(layers()[layer].matrix.columns)});
      const std::string rows = editor.add(nodes, node, "Reshape", {node.input(0), shape});
      outputs.push_back(editor.reduce(nodes, node, "ReduceSumSquare", rows, 0));
      weighed.push_back(layer);
    }
  }
  observe(engine, model, outputs, batches, [&](const TensorMap& results) {
    auto output = outputs.begin();
    for (const std::string& value : values) {
      const auto low = static_cast<float>(results.at(*output++).at(0));
      const auto high = static_cast<float>(results.at(*output++).at(0));
      if (!(low <= high) || !std::isfinite(high - low)) continue;
      Range& range = calibration_.ranges[value];
      range = {std::min(range.low, low), std::max(range.high, high)};
    }
    for (const std::size_t layer : weighed) {
      const Floats squares(results.at(*output++));
      std::vector<float>& sums = calibration_.importance[layer];
      sums.resize(squares.size());
      for (std::int64_t i = 0; i < squares.size(); ++i)
        sums[i] += std::isfinite(squares[i]) ? squares[i] : 0;
    }
  });
  for (auto& [layer, importance] : calibration_.importance) normalize(importance);
}

// Each layer gets a converted copy that reads the same input and feeds nothing but a comparison.
std::vector<double> Converter::local_errors(const Launch& engine, const TensorMap& feeds,
                                            Precision wanted) {
  std::vector<Precision> plan = uniform(wanted);
  std::vector<double> errors(plan.size());
  std::map<int, std::size_t> copied;  // layers by node
  for (std::size_t layer = 0; layer < plan.size(); ++layer) {
    if (is_narrow_float(plan[layer])) {
      errors[layer] = rounding_step(narrow_dtype(plan[layer])) / 2;
      plan[layer] = Precision::fp32;
    }
    for (const int index : layers()[layer].nodes) {
      if (plan[layer] != Precision::fp32) copied[index] = layer;
    }
  }
  onnx::Model model = source_;
  Editor editor(model);
  std::vector<Node>& nodes = model.graph.nodes;
  nodes.clear();
  std::set<std::string> copies;
  std::vector<std::string> outputs;
  for (int index = 0; index < std::ssize(source_.graph.nodes); ++index) {
    const Node& node = source_.graph.nodes[index];
    nodes.push_back(node);
    if (!copied.contains(index)) continue;
    const std::string copy = editor.add(nodes, node, node.op, node.inputs, node.attributes);
    copies.insert(copy);
    const auto axis = node.op == "Conv" ? std::nullopt : std::optional<std::int64_t>(-1);
    for (const std::string& value :
         {editor.add(nodes, node, "Sub", {copy, node.outputs[0]}), node.outputs[0]})
      outputs.push_back(editor.reduce(nodes, node, "ReduceSumSquare", value, axis));
  }
  rewrite(model, plan, [&](const Node& node) { return !copies.contains(node.name); });
  observe(engine, model, outputs, {&feeds, 1}, [&](const TensorMap& results) {
    auto output = outputs.begin();
    for (const auto& [index, layer] : copied) {
      errors[layer] =
          std::max(errors[layer], mean_relative(results.at(output[0]), results.at(output[1])));
      output += 2;
    }
  });
  return errors;
}

}  // namespace driftline
