#include <doctest/doctest.h>

#include <algorithm>
#include <random>

#include "driftline/error.h"
#include "graph/flow.h"
#include "graph/lower.h"
#include "graph/read.h"
#include "graph/stored_weights.h"
#include "graph/write.h"
#include "support/cleanup.h"

namespace driftline::onnx {
namespace {

// A seeded graph in which each node reads earlier values, and the last is the output.
Model random_model(std::uint32_t seed, DType dtype) {
  std::mt19937 random(seed);
  Model model{.opsets = {{"", 18}}};
  model.graph.inputs = {{"x", element_type_of(dtype), std::vector<Dimension>{{-1, "rows"}, {4}}}};
  std::vector<std::string> values{"x"};
  for (int i = 0; i < 12; ++i) {
    const std::string name = std::to_string(i);
    std::vector<double> weight(16);
    for (double& element : weight) element = static_cast<double>(random() % 64) / 8;
    model.graph.constants["w" + name] = Constant::from(make_tensor(dtype, {4, 4}, weight));
    const bool product = random() % 2 == 0;
    model.graph.nodes.push_back(
        {"n" + name,
         product ? "MatMul" : "Add",
         "",
         {values.back(), product ? "w" + name : values[random() % values.size()]},
         {"v" + name}});
    model.graph.nodes.back().set_integer("number", -i);
    values.push_back("v" + name);
  }
  model.graph.outputs = {{values.back(), element_type_of(dtype)}};
  return model;
}

Model through_file(std::string_view bytes) {
  const TemporaryPath folder = TemporaryPath::scratch_folder();
  write_text(folder.path() / "model.onnx", bytes);
  return read_model(folder.path() / "model.onnx");
}

TEST_CASE("a model reads back as it was written, in topological order however it was stored") {
  for (std::uint32_t seed = 0; seed < 20; ++seed) {
    Model model = random_model(seed, DType::f16);
    const std::string bytes = encode_model(model);
    CHECK(encode_model(through_file(bytes)) == bytes);
    std::ranges::shuffle(model.graph.nodes, std::mt19937(seed));
    CHECK(encode_model(through_file(encode_model(model))) == bytes);
  }
}

TEST_CASE("a damaged model is read or refused, and a truncated one is refused") {
  const std::string bytes = encode_model(random_model(1, DType::f32));
  std::mt19937 random(2);
  int refused = 0;
  for (int round = 0; round < 400; ++round) {
    CHECK_THROWS_AS(through_file(bytes.substr(0, random() % bytes.size())), Error);
    std::string damaged = bytes;
    damaged[random() % bytes.size()] = static_cast<char>(random());
    try {
      const Model model = through_file(damaged);
      stored_weights(Flow(model));
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > 0);
}

TEST_CASE("graphs nested past the limit are refused") {
  Model model = random_model(0, DType::f32);
  for (int depth = 0; depth < kMaxNesting; ++depth) {
    const Attribute body{
        .name = "body", .kind = Attribute::kGraph, .graph = std::make_shared<Graph>(model.graph)};
    model.graph = {.nodes = {{.op = "Loop", .outputs = {"y"}, .attributes = {body}}},
                   .outputs = {{"y"}}};
  }
  CHECK_THROWS_AS(through_file(encode_model(model)), Error);
}

TEST_CASE("a cut reads only its inputs, and widening keeps each level") {
  for (std::uint32_t seed = 0; seed < 20; ++seed) {
    const Model model = random_model(seed, DType::bf16);
    const Flow flow(model);
    CHECK(flow.depth() == std::ranges::count(model.graph.nodes, "MatMul", &Node::op));
    TensorMap known{{"x", make_tensor({1}, {0})}};
    for (int i = 0; i < 6; ++i) known["v" + std::to_string(i)] = known["x"];
    const std::vector<std::string> last{"v11"};
    const Model part = cut(
        flow, flow.ancestors(last, [&](const std::string& name) { return known.contains(name); }),
        last, known);
    CHECK(Flow(part).live().size() == 6);

    Model wide = model;
    const auto narrow = widen_floats(wide);
    const Flow widened(wide);
    for (const Node& node : model.graph.nodes) {
      CHECK(narrow.at(node.outputs[0]) == element::kBFloat16);
      CHECK(widened.value(node.outputs[0]).level == flow.value(node.outputs[0]).level);
    }
  }
}

TEST_CASE("four-bit blocks decode the same whole and one by one") {
  std::mt19937 random(3);
  const auto bytes = [&](const Shape& shape) {
    std::vector<double> values(element_count(shape));
    for (double& value : values) value = static_cast<double>(random() % 256);
    return Constant::from(make_tensor(DType::u8, shape, values));
  };
  Model model{.opsets = {{"", 18}}};
  model.graph.inputs = {{"x", element::kFloat}};
  model.graph.outputs = {{"y"}};
  // 40 columns fill two and a half blocks of 16, and three zero points take two bytes.
  model.graph.constants = {{"codes", bytes({2, 3, 8})},
                           {"zeros", bytes({4})},
                           {"scales", Constant::from(make_tensor({6}, {1, 2, 3, 4, 5, 6}))}};
  Node& node = model.graph.nodes.emplace_back(
      Node{.op = "MatMulNBits", .inputs = {"x", "codes", "scales", "zeros"}, .outputs = {"y"}});
  for (const auto& [name, value] : {std::pair("N", 2), {"K", 40}, {"block_size", 16}})
    node.set_integer(name, value);
  const StoredWeight weight = stored_weights(Flow(model)).at(0);
  const Tensor values = weight.values();
  for (int i = 0; i < 80; ++i) CHECK(values.at(i) == weight.at(i));
  const auto byte_at = [&](const char* name, int index) {
    return static_cast<unsigned char>(model.graph.constants[name].data[index]);
  };
  CHECK(values.at(40 + 17) == 5 * ((byte_at("codes", 24 + 8) >> 4) - (byte_at("zeros", 2) >> 4)));
  node.set_integer("N", 3);
  CHECK_THROWS_AS(stored_weights(Flow(model)), Error);
}

}  // namespace
}  // namespace driftline::onnx
