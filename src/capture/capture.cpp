#include "capture/capture.h"

#include <algorithm>

#include "engine/feeds.h"
#include "engine/provider.h"
#include "engine/table.h"
#include "formats/trace_writer.h"
#include "reference/inputs.h"
#include "support/progress.h"

namespace driftline {
namespace {

constexpr std::size_t kOperationsPerSpan = 16;

using Store = std::function<void(const Record&)>;

void capture_reference(Reference& reference, const Store& store) {
  ReferenceGraph& graph = reference.graph();
  std::map<ValueId, std::string> outputs;
  std::vector<ValueId> compared;
  for (const ReferenceOutput& output : graph.outputs) {
    if (!output.inner && outputs.emplace(output.value, output.name).second)
      compared.push_back(output.value);
  }
  graph.analyse(compared);
  reference.forget_outputs();
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].kind == Value::Kind::input)
      store({graph.values[value].name, reference.read(value), Role::input});
  }
  std::map<ValueId, Tensor> held;
  for (std::size_t first = 0; first < graph.live.size(); first += kOperationsPerSpan) {
    show_progress("capturing", static_cast<double>(first) / static_cast<double>(graph.live.size()));
    const auto span = std::span(graph.live)
                          .subspan(first, std::min(kOperationsPerSpan, graph.live.size() - first));
    const auto read_later = [&](ValueId value) {
      return !graph.values[value].consumers.empty() &&
             graph.values[value].consumers.back() > span.back();
    };
    const auto kept = [&](ValueId value) {
      return outputs.contains(value) || !graph.values[value].leaves.empty();
    };
    std::vector<Step> steps;
    std::vector<ValueId> wanted;
    for (const int index : span) {
      steps.push_back({index});
      std::ranges::copy_if(graph.operations[index].outputs, std::back_inserter(wanted),
                           [&](ValueId value) { return kept(value) || read_later(value); });
    }
    const std::vector<Tensor> results = reference.run(steps, held, wanted);
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      held[wanted[i]] = results[i];
      if (!kept(wanted[i])) continue;
      const Operation& maker = *graph.producer(wanted[i]);
      const bool is_output = outputs.contains(wanted[i]);
      store({is_output ? outputs[wanted[i]] : graph.values[wanted[i]].leaves[0], results[i],
             is_output ? Role::output : Role::intermediate, maker.module, maker.name});
    }
    std::erase_if(held, [&](const auto& item) { return !read_later(item.first); });
  }
}

void capture_graph(const ObservedGraph& graph, const Store& store) {
  const onnx::Flow flow(graph.structure);
  Stepper stepper(graph.run_span, flow, graph.tensors);
  const auto stages = flow.stages();
  for (std::size_t level = 0; level < stages.size(); ++level) {
    show_progress("capturing", static_cast<double>(level) / static_cast<double>(stages.size()));
    stepper.compute(stages[level]);
    for (const std::string& name : stages[level]) {
      const onnx::ValueFlow& value = flow.value(name);
      const Tensor* tensor = stepper.find(name);
      if (tensor == nullptr || (value.basis != Basis::activation && !value.is_output)) continue;
      const onnx::Node& node = flow.node(value.producer);
      store({name, *tensor, value.is_output ? Role::output : Role::intermediate, node.module_path(),
             node.op, node.label()});
    }
    stepper.release([&](const std::string& name) {
      return flow.value(name).last_use <= static_cast<int>(level);
    });
  }
}

void capture_engine(const CaptureRequest& request, Engine& engine, const TensorMap& feeds,
                    const Store& store) {
  for (const Port& input : engine.signature().inputs)
    store({input.name, feeds.at(input.name), Role::input});
  if (!is_cpu(request.engine.provider)) require_nodes_taken(engine, request.model.name, {{feeds}});
  naming_crash(engine, request.model.name, [&] {
    engine.load();
    engine.run({feeds}, Phase::prefill, false);
    try {
      capture_graph(*std::get<std::unique_ptr<ObservedGraph>>(engine.observe()), store);
    } catch (const SpanFailure& failure) {
      if (!failure.lost) throw;
      throw WorkerLost(*failure.lost);
    }
  });
}

}  // namespace

Captured capture(const CaptureRequest& request) {
  const InputSources sources = read_inputs(request.inputs);
  Arena arena;
  LazyPython python(arena);
  const std::string& model = request.model.name;
  std::unique_ptr<Engine> engine;
  if (runs_plainly(model))
    engine = open_engine({arena,
                          std::ref(python),
                          {.engine = request.engine, .llama_cpp = request.llama_cpp},
                          {model},
                          Purpose::capture});
  TraceWriter writer(request.output,
                     {{"model", model},
                      {"provider", provider_key(request.engine.provider)},
                      {"engine", engine ? engine->traits().trace_label : "pytorch"}});
  Captured captured;
  const Store store = [&](const Record& record) {
    writer.add(record);
    ++captured.tensors;
    captured.bytes += record.tensor.bytes();
  };

  ReferenceSource source = request.model;
  if (engine) source.name = request.preprocessor;
  show_progress("loading the model");
  if (!source.name.empty()) python().load(source, request.engine.threads);
  if (engine) {
    TensorMap given = source.name.empty()
                          ? given_tensors(sources)
                          : python().prepare(sources, engine->signature().wanted()).feeds;
    const auto seed = given.empty() ? std::optional(request.inputs.seed) : std::nullopt;
    capture_engine(request, *engine, complete_feeds(*engine, given, seed), store);
  } else {
    python().prepare(sources, nullptr);
    python().record(false);
    capture_reference(python(), store);
  }
  writer.finish();
  return captured;
}

}  // namespace driftline
