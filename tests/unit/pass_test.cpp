// The judge and both aligners, from tensors to findings.
#include <doctest/doctest.h>

#include <cmath>

#include "align/placer.h"
#include "pass/assessment.h"
#include "pass/graph_pass.h"
#include "toy_reference.h"
#include "verdict/decide.h"

namespace driftline {
namespace {

using PortEdit = std::function<void(const Operation&, std::vector<float>&)>;

// Rounds every result to `type`, and multiplies that of one module.
PortEdit port(DType type, const std::string& module = "", float factor = 1) {
  return [=](const Operation& operation, std::vector<float>& result) {
    for (float& number : result)
      number =
          static_cast<float>(round_to(type, number * (operation.module == module ? factor : 1)));
  };
}

std::string opaque_name(ValueId value) { return "t" + std::to_string(value * 7919 % 1000); }

// As a graph of the same shape, with names that say nothing.
Report check_as_graph(ToyReference& reference, const PortEdit& edit) {
  const ReferenceGraph& graph = reference.graph();
  const std::map<ValueId, Tensor> values = reference.all_values(edit);
  ObservedGraph observed;
  onnx::Graph& nodes = observed.structure.graph;
  for (const auto& [id, tensor] : values) {
    if (graph.values[id].kind == Value::Kind::input)
      nodes.inputs.push_back(Port::of(opaque_name(id), tensor));
    if (graph.values[id].kind == Value::Kind::weight)
      nodes.constants[opaque_name(id)] = onnx::Constant::from(tensor);
    if (graph.values[id].kind != Value::Kind::weight) observed.tensors[opaque_name(id)] = tensor;
  }
  const std::map<std::string, std::string> kinds{
      {"linear", "Gemm"}, {"relu", "Relu"}, {"add", "Add"}};
  for (const Operation& operation : graph.operations) {
    onnx::Node node{.op = kinds.at(operation.name), .outputs = {opaque_name(operation.outputs[0])}};
    for (const ValueId input : operation.inputs) node.inputs.push_back(opaque_name(input));
    nodes.nodes.push_back(node);
  }
  const ValueId y = graph.outputs[0].value;
  nodes.outputs = {{opaque_name(y)}};
  observed.weights = onnx::stored_weights(onnx::Flow(observed.structure));

  const Tensor expected = reference.all_values(port(DType::f32)).at(y);
  const Outputs outputs{{{opaque_name(y), y}},
                        {measure_output("y", expected, values.at(y), {}, false)}};
  PassMemory memory;
  Evidence evidence = judge_graph({reference, observed, outputs, memory}).evidence;
  evidence.outputs = outputs.errors;
  return decide(evidence, {});
}

// As the tensors alone, every `stride`th of them.
Report check_as_recording(ToyReference& reference, const PortEdit& edit,
                          const std::string& precision, int stride = 1) {
  const ReferenceGraph& graph = reference.graph();
  const std::map<ValueId, Tensor> values = reference.all_values(edit);
  std::vector<Record> records;
  for (int index = stride - 1; index < std::ssize(graph.operations); index += stride) {
    const ValueId value = graph.operations[index].outputs[0];
    records.push_back({opaque_name(value), values.at(value)});
  }
  Run run;
  run.steps = {0};
  for (const Record& record : records) run.put_whole(record.name, record);
  run.finish();
  const std::vector<Observation> observations = observe(run, graph, {});
  const std::vector<TensorMatch> matches = place(reference, {}, observations);
  const Arithmetic arithmetic = arithmetic_named(precision);
  Assessment assessment("", {.arithmetic = false});
  assessment.add(run, observations, matches,
                 walk_recording(reference, {run, matches, {}, arithmetic, true}), graph, true);
  return decide(assessment.finish(arithmetic), {});
}

void check_is_scale(const Report& report, const std::string& module, double factor) {
  REQUIRE(report.faults.size() == 1);
  const Fault& fault = report.faults[0];
  CHECK(report.verdict == Verdict::fail);
  CHECK(fault.modules == std::vector{module});
  CHECK(fault.cause == "scale");
  CHECK(fault.proven);
  CHECK(fault.parameters.at(0).values.at(0) == doctest::Approx(factor).epsilon(0.01));
}

TEST_CASE("both aligners pass a healthy port whose names say nothing") {
  Arena arena;
  ToyReference reference(arena, 3);
  const Report graph = check_as_graph(reference, port(DType::f32));
  CHECK(graph.verdict == Verdict::pass);
  CHECK(graph.coverage.compared == 12);
  for (const int stride : {1, 4})
    CHECK(check_as_recording(reference, port(DType::bf16), "bf16", stride).verdict ==
          Verdict::pass);
}

TEST_CASE("both aligners name the same fault, gross or slight, and nothing after it") {
  Arena arena;
  ToyReference reference(arena, 3);
  for (const float factor : {1.001F, 1.2F}) {
    const PortEdit faulty = port(DType::f32, "blocks.1.down", factor);
    check_is_scale(check_as_graph(reference, faulty), "blocks.1.down", factor);
    check_is_scale(check_as_recording(reference, faulty, "fp32"), "blocks.1.down", factor);
  }
  check_is_scale(check_as_graph(reference, port(DType::f32, "blocks.0.up", -40)), "blocks.0.up",
                 -40);
}

TEST_CASE("rounding that the arithmetic does not explain never passes") {
  Arena arena;
  ToyReference reference(arena, 2);
  CHECK(check_as_graph(reference, port(DType::f16)).verdict != Verdict::pass);
  CHECK(check_as_recording(reference, port(DType::bf16), "fp32").verdict != Verdict::pass);
}

TEST_CASE("the judge allows rounding, and does not average one bad row away") {
  Arena arena;
  ToyReference reference(arena, 1);
  Replay replay(reference, {});
  Judge judge(replay);
  const ValueId y = reference.graph().outputs[0].value;
  const Tensor expected = replay.evaluate(y);
  const auto with_row_times = [&](float factor) {
    std::vector<float> numbers = Floats(expected).copy();
    for (float& number : std::span(numbers).first(ToyReference::kWidth)) number *= factor;
    return make_tensor(expected.shape, numbers);
  };
  CHECK(judge.judge(y, expected, with_row_times(1 + 0x1p-22F), 0).agrees());
  const Agreement one_row = judge.judge(y, expected, with_row_times(1 + 0x1p-18F), 0);
  CHECK(one_row.error < kFloatMargin * one_row.floor);
  CHECK_FALSE(one_row.agrees());
  CHECK_FALSE(judge.judge(y, expected, with_row_times(NAN), 0).agrees());
  // With weights known only to fp16, that much is rounding.
  CHECK(judge.judge(y, expected, with_row_times(1 + 0x1p-12F), 0x1p-11).agrees());
}

TEST_CASE("NaN on both sides agrees, and proves nothing") {
  const Tensor nans = make_tensor({2}, {NAN, NAN});
  const Agreement found = hold_against(profile_error(nans, nans), {});
  CHECK(found.agrees());
  CHECK(found.vacuous);
}

TEST_CASE("tf32 rounds only the operands of matmuls") {
  const Arithmetic tf32 = arithmetic_named("TF32");
  CHECK(tf32.name == "tf32");
  CHECK(tf32.step == kFloatStep);
  CHECK(tf32.matmul_step == arithmetic_named("fp16").step);
  CHECK_THROWS_AS(arithmetic_named("fp12"), Error);
}

}  // namespace
}  // namespace driftline
