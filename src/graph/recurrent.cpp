#include "graph/recurrent.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "graph/operators.h"

namespace driftline::onnx {
namespace {

// A constant that holds parameters one after another, each with a block of rows for each gate.
struct GateStack {
  std::vector<std::int64_t> order;  // the place in ONNX of each of PyTorch's gates
  std::int64_t hidden = 0;
  bool bias = false;

  [[nodiscard]] std::int64_t rows() const { return std::ssize(order) * hidden; }
};

std::vector<std::int64_t> gate_order(const Node& node) {
  if (node.op == "LSTM") return {0, 2, 3, 1};  // input, forget, cell, output
  if (node.op == "GRU") return {1, 0, 2};      // reset, update, new
  return {0};
}

// The constant that reaches `name` with its elements in the same order.
const Constant* constant_in_order(const Flow& flow, std::string name) {
  for (const Node* maker = flow.producer(name);
       maker != nullptr &&
       is_one_of(*maker, {"Identity", "Cast", "Reshape", "Unsqueeze", "DequantizeLinear"});
       maker = flow.producer(name))
    name = maker->input(0);
  return flow.model().graph.constant(name);
}

// Parameter `index` of a stack whose rows have `width` elements.
Tensor gates_of(const Tensor& stacked, const GateStack& stack, std::int64_t index,
                std::int64_t width) {
  const Tensor source = contiguous(stacked);
  const NewTensor made =
      allocate_tensor(source.dtype, width == 1 ? Shape{stack.rows()} : Shape{stack.rows(), width});
  const std::int64_t block = made.tensor.bytes() / std::ssize(stack.order);
  std::byte* to = made.data;
  for (const std::int64_t gate : stack.order)
    to = std::copy_n(source.data + (index * made.tensor.bytes()) + (gate * block), block, to);
  return made.tensor;
}

// Empty if the sizes do not fit, or the scales are shared in a way that the parts cannot keep.
std::vector<StoredWeight> split_stack(const StoredWeight& whole, const GateStack& stack) {
  const std::int64_t total = element_count(whole.shape);
  const std::int64_t width = stack.bias || whole.shape.empty() ? 1 : whole.shape.back();
  if (stack.hidden <= 0 || stack.hidden > total || total % (stack.rows() * width) != 0) return {};
  const std::int64_t size = stack.rows() * width;
  std::vector<StoredWeight> parts(total / size, whole);
  for (std::int64_t index = 0; index < std::ssize(parts); ++index) {
    StoredWeight& part = parts[index];
    part.shape = stack.bias ? Shape{size} : Shape{stack.rows(), width};
    if (!part.quantization) {
      part.floats = reshaped(gates_of(whole.floats, stack, index, width), part.shape);
      continue;
    }
    Quantization& q = *part.quantization;
    const bool by_row = q.inner == width;
    if (q.packed || q.block > 0 || q.length * q.inner != total || (!by_row && q.inner % size != 0))
      return {};
    const auto own = [&](const Tensor& all) {
      if (all.size() == 1) return all;
      return by_row ? gates_of(all, stack, index, 1)
                    : sliced(reshaped(all, {all.size()}), 0, index * size / q.inner, 1);
    };
    q.codes = gates_of(q.codes, stack, index, width);
    q.scales = own(q.scales);
    if (q.zeros) q.zeros = own(*q.zeros);
    q.length = by_row ? stack.rows() : 1;
    q.inner = size / q.length;
  }
  return parts;
}

}  // namespace

std::vector<StoredWeight> weights_as_parameters(const Flow& flow) {
  std::map<const Constant*, GateStack> stacks;
  for (const int index : flow.live()) {
    const Node& node = flow.node(index);
    if (!is_one_of(node, {"LSTM", "GRU", "RNN"})) continue;
    for (std::size_t input = 1; input <= 3; ++input) {
      if (const Constant* constant = constant_in_order(flow, node.input(input)))
        stacks[constant] = {gate_order(node), node.integer("hidden_size", 0), input == 3};
    }
  }
  std::vector<StoredWeight> weights;
  for (StoredWeight& weight : stored_weights(flow)) {
    const auto stack = stacks.find(flow.constant(weight.name));
    std::vector<StoredWeight> parts;
    if (stack != stacks.end()) parts = split_stack(weight, stack->second);
    if (parts.empty()) weights.push_back(std::move(weight));
    std::ranges::move(parts, std::back_inserter(weights));
  }
  return weights;
}

}  // namespace driftline::onnx
