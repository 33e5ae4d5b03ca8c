#include "graph/write.h"

#include <algorithm>

#include "graph/wire.h"

namespace driftline::onnx {
namespace {

using wire::put_bytes;
using wire::put_integer;

std::string encode_graph(const Graph& graph, const Placer& place);

std::string encode_entry(std::string_view key, std::string_view value) {
  std::string out;
  put_bytes(out, 1, key);
  put_bytes(out, 2, value);
  return out;
}

std::string encode_constant(const std::string& name, const Constant& constant,
                            const Placer& place) {
  std::string out = constant.other_fields;
  for (const std::int64_t size : constant.shape) put_integer(out, 1, size);
  put_integer(out, 2, constant.type);
  put_bytes(out, 8, name);
  if (const auto external = place ? place(name, constant) : std::nullopt) {
    put_bytes(out, 13, encode_entry("location", external->location));
    put_bytes(out, 13, encode_entry("offset", std::to_string(external->offset)));
    put_bytes(out, 13, encode_entry("length", std::to_string(constant.data.size())));
    put_integer(out, 14, 1);
  } else if (constant.type != element::kString) {
    put_bytes(out, 9, constant.data);
  }
  return out;
}

std::string encode_attribute(const Attribute& attribute) {
  std::string out = attribute.other_fields;
  put_bytes(out, 1, attribute.name);
  if (attribute.kind == Attribute::kFloat) wire::put_real(out, 2, attribute.real);
  if (attribute.kind == Attribute::kInt) put_integer(out, 3, attribute.integer);
  if (attribute.constant) put_bytes(out, 5, encode_constant("", *attribute.constant, {}));
  if (attribute.graph) put_bytes(out, 6, encode_graph(*attribute.graph, {}));
  for (const std::int64_t value : attribute.integers) put_integer(out, 8, value);
  put_integer(out, 20, attribute.kind);
  return out;
}

std::string encode_node(const Node& node) {
  std::string out = node.other_fields;
  for (const std::string& input : node.inputs) put_bytes(out, 1, input);
  for (const std::string& output : node.outputs) put_bytes(out, 2, output);
  put_bytes(out, 3, node.name);
  put_bytes(out, 4, node.op);
  for (const Attribute& attribute : node.attributes) put_bytes(out, 5, encode_attribute(attribute));
  put_bytes(out, 7, node.domain);
  return out;
}

std::string encode_port(const Port& port) {
  std::string out;
  put_bytes(out, 1, port.name);
  if (!port.other_type.empty()) put_bytes(out, 2, port.other_type);
  if (port.type == 0) return out;
  std::string tensor;
  put_integer(tensor, 1, port.type);
  if (port.shape) {
    std::string shape;
    for (const auto& [size, name] : *port.shape) {
      std::string dimension;
      if (size >= 0) put_integer(dimension, 1, size);
      if (size < 0 && !name.empty()) put_bytes(dimension, 2, name);
      put_bytes(shape, 1, dimension);
    }
    put_bytes(tensor, 2, shape);
  }
  std::string type;
  put_bytes(type, 1, tensor);
  put_bytes(out, 2, type);
  return out;
}

std::string encode_graph(const Graph& graph, const Placer& place) {
  std::string out = graph.other_fields;
  for (const Node& node : graph.nodes) put_bytes(out, 1, encode_node(node));
  put_bytes(out, 2, "graph");
  for (const auto& [name, constant] : graph.constants) {
    put_bytes(out, 5, encode_constant(name, constant, place));
  }
  for (const Port& input : graph.inputs) put_bytes(out, 11, encode_port(input));
  for (const Port& output : graph.outputs) put_bytes(out, 12, encode_port(output));
  return out;
}

}  // namespace

std::string encode_model(const Model& model, const Placer& place) {
  std::string out;
  // Before version 4, every initializer had to be an input too.
  put_integer(out, 1, std::max<std::int64_t>(model.ir_version, 4));
  put_bytes(out, 2, "driftline");
  put_bytes(out, 7, encode_graph(model.graph, place));
  for (const auto& [domain, version] : model.opsets) {
    std::string opset;
    put_bytes(opset, 1, domain);
    put_integer(opset, 2, version);
    put_bytes(out, 8, opset);
  }
  return out;
}

std::string encode_tensor(const std::string& name, const Tensor& tensor) {
  return encode_constant(name, Constant::from(tensor), {});
}

void write_model(const Model& model, const std::filesystem::path& path) {
  std::size_t total = 0;
  for (const auto& [name, constant] : model.graph.constants) total += constant.data.size();
  if (total <= 1'000'000'000) return write_text(path, encode_model(model));
  const std::string location = path.filename().string() + ".data";
  std::string encoded;
  write_file(path.parent_path() / location, [&](std::ostream& data) {
    encoded = encode_model(model, [&](const std::string&, const Constant& constant) {
      std::optional<ExternalPlace> place;
      if (constant.data.size() < 1024) return place;
      data << std::string((64 - (data.tellp() % 64)) % 64, '\0');
      place = {location, data.tellp()};
      data << constant.data;
      return place;
    });
  });
  write_text(path, encoded);
}

}  // namespace driftline::onnx
