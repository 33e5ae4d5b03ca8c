// The reference's forward pass, as recorded: numbered values and the operations between them.
#pragma once
#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "driftline/tensor.h"
#include "graph/flow.h"
#include "reference/axes.h"

namespace driftline {

using ValueId = int;

struct Value {
  enum class Kind : std::uint8_t { computed, input, weight, buffer, constant };

  Kind kind = Kind::computed;
  std::string name;  // of a weight, buffer or input
  DType dtype = DType::f32;
  Shape shape;
  std::vector<std::string> leaves;  // the modules that return it, innermost first
  Axes axes;

  // Set by ReferenceGraph::analyse.
  int producer = -1;
  std::vector<int> consumers;  // live ones only
  Basis basis = Basis::fixed;
  int level = 0;               // as onnx::ValueFlow::level
  bool from_weights = false;   // fixed, and made from at least one weight
  bool feeds_softmax = false;  // through additions and moves alone, so it may hold a mask's fill

  // Whether it is a part of the cache that the pass starts from.
  [[nodiscard]] bool is_past() const { return kind == Kind::input && name.starts_with("past."); }
};

struct Argument {
  std::vector<ValueId> values;  // a tensor, or a list of them
  std::vector<double> numbers;  // a number, or a list of them
  std::string text;
};

struct Operation {
  std::string name;  // ATen's, without overload or trailing underscore
  std::map<std::string, Argument, std::less<>> arguments;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::string module;
  std::string source;  // file:line
  bool random = false;

  [[nodiscard]] bool is(std::initializer_list<std::string_view> names) const;
  [[nodiscard]] bool is_data_movement() const;  // only moves, copies or retypes elements
  [[nodiscard]] bool is_matmul() const;         // a matrix product or convolution
  [[nodiscard]] std::optional<ValueId> value(std::string_view argument) const;
  [[nodiscard]] std::optional<double> number(std::string_view argument) const;
};

// What a tensor of a cache is like.
struct StateKind {
  int axis = -1;       // along which it has a row for each token; -1 if it has none
  bool grows = false;  // it keeps every token, not just the last few
  bool fixed = false;  // it is written once, as the keys of an encoder's output are
};

struct ReferenceOutput {
  std::string name;
  ValueId value = -1;
  std::string module;
  bool inner = false;  // returned by a part of the model, not by the whole
  std::optional<StateKind> state;
};

struct ReferenceGraph {
  std::vector<Value> values;
  std::vector<Operation> operations;  // in execution order
  std::vector<ReferenceOutput> outputs;
  std::vector<int> live;         // the operations that reach a compared output
  int step = 0;                  // 0 is prefill
  std::vector<TokenMask> masks;  // of the inputs

  // Works out what reaches `compared`, and each value's basis and level.
  void analyse(const std::vector<ValueId>& compared);

  [[nodiscard]] const Operation* producer(ValueId value) const;
  [[nodiscard]] bool is_activation(ValueId value) const {
    return values[value].basis == Basis::activation;
  }

  // Marks a value's entries that belong to padded tokens; empty if none do.
  [[nodiscard]] std::vector<std::uint8_t> padded(ValueId value) const {
    return padded_entries(values[value].shape, values[value].axes, masks);
  }

  // The operand of a matmul that holds its weights, if it has one.
  [[nodiscard]] std::optional<ValueId> weight_of(const Operation& operation) const;
};

}  // namespace driftline
