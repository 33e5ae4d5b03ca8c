// An ONNX model in memory. Copies share the weights, which stay mapped.
#pragma once
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "driftline/tensor.h"
#include "support/files.h"

namespace driftline {
using TensorMap = std::unordered_map<std::string, Tensor>;
}

namespace driftline::onnx {

// TensorProto.DataType; the values we treat specially.
namespace element {
inline constexpr int kFloat = 1;
inline constexpr int kString = 8;
inline constexpr int kFloat16 = 10;
inline constexpr int kBFloat16 = 16;
inline constexpr int kUInt4 = 21;
inline constexpr int kInt4 = 22;
}  // namespace element

std::optional<DType> dtype_of(int element_type);
int element_type_of(DType dtype);
int element_bits(int element_type);  // 0 for strings and unknown types
std::string element_name(int element_type);
bool is_narrow_float(int element_type);  // f16 or bf16

// A stored tensor, of any element type.
struct Constant {
  int type = 0;
  Shape shape;
  std::string_view data;  // little-endian; types under 8 bits are packed, low bits first
  std::shared_ptr<const void> owner;
  std::string other_fields;  // such as strings, kept as they were encoded

  // Empty for types that have no DType. Four-bit integers are unpacked.
  [[nodiscard]] std::optional<Tensor> tensor() const;
  static Constant from(const Tensor& tensor);
};

struct Graph;

// One of the value members is set, by `kind` (AttributeProto.AttributeType).
struct Attribute {
  enum Kind : std::uint8_t { kFloat = 1, kInt = 2, kTensor = 4, kGraph = 5 };

  std::string name;
  int kind = 0;
  float real = 0;
  std::int64_t integer = 0;
  std::vector<std::int64_t> integers;
  std::optional<Constant> constant;
  std::shared_ptr<const Graph> graph;
  std::string refers_to;  // inside a function: the caller's attribute to use
  std::string other_fields;
};

struct Node {
  std::string name;
  std::string op;
  std::string domain;
  std::vector<std::string> inputs;  // "" is an optional input left out
  std::vector<std::string> outputs;
  std::vector<Attribute> attributes;
  std::string overload;  // which local function of that name it calls
  std::string origin;    // in a rewritten graph: the label of the node that this one is part of
  std::string scope;     // the module that the exporter's metadata names, if any
  std::string other_fields;

  // What reports call it: the name, or for an unnamed node its first output.
  [[nodiscard]] std::string label() const;
  // The module that its metadata or name places it in, as the exporter saw it; may be empty.
  [[nodiscard]] std::string module_path() const;
  [[nodiscard]] std::string input(std::size_t position) const;  // "" if there is none
  [[nodiscard]] const Attribute* attribute(std::string_view wanted) const;
  [[nodiscard]] std::int64_t integer(std::string_view wanted, std::int64_t otherwise) const;
  void set_integer(const std::string& wanted, std::int64_t value);

  // Inputs, plus the outer values that its subgraphs read.
  [[nodiscard]] std::vector<std::string> reads() const;
};

struct Dimension {
  std::int64_t size = -1;  // -1 when dynamic
  std::string name;
};

// A graph input or output. `type` is 0 when it is undeclared or not a tensor.
struct Port {
  std::string name;
  int type = 0;
  std::optional<std::vector<Dimension>> shape;
  std::string other_type;  // the encoded TypeProto of a sequence, map or optional

  static Port of(const std::string& name, const Tensor& tensor);
  [[nodiscard]] std::string describe() const;
};

std::vector<std::string> names_of(const std::vector<Port>& ports);

// Whether the rank and sizes are ones that the port allows.
bool fits(const Shape& shape, const Port& port);

// Whether the port carries activations: floats that are not a mask.
bool is_signal(const Port& port);

// A Constant node that holds a tensor is read as an initializer.
struct Graph {
  std::vector<Node> nodes;  // in topological order
  std::map<std::string, Constant, std::less<>> constants;
  std::vector<Port> inputs;  // at the top level, without those that have an initializer
  std::vector<Port> outputs;
  std::string other_fields;

  [[nodiscard]] const Constant* constant(std::string_view name) const;
};

// A model-local function.
struct Function {
  std::string name;
  std::string domain;
  std::string overload;
  Graph body;
  std::vector<Attribute> defaults;
};

struct Model {
  std::int64_t ir_version = 8;
  std::string producer;
  std::map<std::string, std::int64_t> opsets;  // by domain
  Graph graph;
  std::vector<Function> functions;
  std::vector<std::shared_ptr<const MappedFile>> files;  // the model, then its external data
  std::string other_fields;  // its domain, version, description and metadata

  // Takes the weights out of resident memory; they stay readable.
  void evict() const;
  [[nodiscard]] std::int64_t size_on_disk() const;
};

}  // namespace driftline::onnx
