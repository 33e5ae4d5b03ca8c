#include "repair/arithmetic.h"

#include <algorithm>
#include <cmath>

#include "graph/edit.h"
#include "graph/lower.h"
#include "graph/operators.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

class ArithmeticRepairs {
 public:
  ArithmeticRepairs(const KernelFault& found, const ObservedGraph& observed)
      : found_(found), observed_(observed), flow_(observed.written) {
    for (const int index : flow_.live()) {
      const std::string label = flow_.node(index).label();
      if (label == found.fault.site.node || contains(found.fault.site.nodes, label))
        nodes_.push_back(&flow_.node(index));
    }
  }

  // A fusion matches nodes that read one another directly. These two copy, and no pass removes
  // them.
  void part_nodes() {
    for (const char* op : {"Concat", "Sum"}) {
      std::vector<onnx::Patch> patches;
      for (const onnx::Node* node : nodes_) {
        onnx::Patch patch;
        for (std::size_t input = 0; input < node->inputs.size(); ++input) {
          const std::string& name = node->inputs[input];
          if (name.empty() || flow_.value(name).basis != Basis::activation) continue;
          const std::string copy =
              patch.add(op, {name},
                        op[0] == 'C' ? std::vector{integer_attribute("axis", 0)}
                                     : std::vector<onnx::Attribute>());
          patch.change(*node).inputs[input] = copy;
        }
        if (!patch.changes.empty()) patches.push_back(std::move(patch));
      }
      add(operators() + ", which the optimiser rewrites",
          std::string("the same, each behind a copying ") + op, patches);
    }
  }

  void widen_large_values(const KernelAudit& audit) {
    onnx::Patch patch;
    for (const auto& [tensor, largest] : audit.too_large) {
      if (flow_.producer(tensor) == nullptr) continue;
      add_new(patch.widened, {onnx::key_of(*flow_.producer(tensor))});
      for (const int reader : flow_.value(tensor).consumers)
        add_new(patch.widened, {onnx::key_of(flow_.node(reader))});
    }
    widen("the nodes whose values pass 65504", std::move(patch));
  }

  void widen_angles() {
    onnx::Patch patch;
    const auto is_signal = [&](const std::string& name) {
      return flow_.value(name).basis == Basis::activation;
    };
    for (const int index : flow_.live()) {
      if (!onnx::is_one_of(flow_.node(index), {"Sin", "Cos"})) continue;
      for (const int before : flow_.ancestors(flow_.node(index).outputs, is_signal)) {
        if (!onnx::reads_only_shape(flow_.node(before)))
          add_new(patch.widened, {onnx::key_of(flow_.node(before))});
      }
    }
    widen("the nodes that make the angles", std::move(patch));
  }

  void widen_nodes() {
    onnx::Patch patch;
    for (const onnx::Node* node : nodes_) {
      if (observed_.narrow.contains(onnx::key_of(*node)))
        patch.widened.push_back(onnx::key_of(*node));
    }
    widen(operators(), std::move(patch));
  }

  void remove_quantizer() {
    std::vector<onnx::Patch> patches;
    for (const onnx::Node* node : nodes_) {
      if (node->op != "QuantizeLinear") continue;
      for (const int index : flow_.value(node->outputs[0]).consumers) {
        if (flow_.node(index).op != "DequantizeLinear") continue;
        onnx::Patch& patch = patches.emplace_back();
        std::string value = node->input(0);
        const auto [low, high] = onnx::folded_clip(flow_, *node);
        if (std::isfinite(low)) value = patch.add("Relu", {value});
        if (std::isfinite(high)) value = patch.add("Min", {value, patch.number(high)});
        patch.results[flow_.node(index).outputs[0]] = value;
      }
    }
    add("an activation rounded by " + found_.fault.site.node, "one that is not rounded", patches);
  }

  // Without VNNI, x86 adds products of unsigned and signed bytes in 16 bits.
  void avoid_integer_kernels() {
    onnx::Patch exact;
    onnx::Patch unsigned_weights;
    for (const onnx::Node* node : nodes_) {
      if (node->integer("accuracy_level", 0) > 1)
        exact.change(*node).attributes = {integer_attribute("accuracy_level", 0)};
      make_unsigned(*node, unsigned_weights);
    }
    if (!exact.changes.empty())
      add(operators() + " on 8-bit activations", "accuracy_level=0", {exact});
    if (unsigned_weights.changes.empty()) return;
    add(operators() + " with signed 8-bit weights", "the same values, unsigned",
        {unsigned_weights});
    repairs.back().shown.upstream =
        "quantize with weight_type=QUInt8 or reduce_range=True: without VNNI, x86 overflows on "
        "signed weights";
  }

  std::vector<Repair> repairs;

 private:
  // A dequantizer of weights counts as part of the node that reads it.
  void make_unsigned(const onnx::Node& node, onnx::Patch& patch) const {
    const auto is_signed = [&](const std::string& name) {
      const onnx::Constant* stored = flow_.model().graph.constant(name);
      return stored != nullptr && onnx::dtype_of(stored->type) == DType::i8;
    };
    for (std::size_t input = 0; input < node.inputs.size(); ++input) {
      const onnx::Node* maker = flow_.producer(node.inputs[input]);
      if (maker != nullptr && maker->op == "DequantizeLinear" && is_signed(maker->input(0)) &&
          is_signed(maker->input(2)))
        make_unsigned(*maker, patch);
      if (!is_signed(node.inputs[input]) || std::ranges::count_if(node.inputs, is_signed) % 2 != 0)
        continue;
      const Tensor codes = flow_.model().graph.constant(node.inputs[input])->tensor().value();
      std::vector<float> moved = Floats(codes).copy();
      for (float& code : moved) code += 128;
      const std::string name =
          patch.constant(converted(make_tensor(codes.shape, std::move(moved)), DType::u8));
      patch.change(node).inputs[input] = name;
    }
  }

  [[nodiscard]] std::string operators() const {
    std::vector<std::string> ops;
    for (const onnx::Node* node : nodes_) add_new(ops, {node->op});
    return listed(ops);
  }

  void widen(const std::string& what, onnx::Patch patch) {
    if (patch.widened.empty()) return;
    const std::string first = patch.widened[0];
    const std::string after = counted(std::ssize(patch.widened), "node") + " in fp32";
    add(what + ", in 16 bits", after, {std::move(patch)});
    repairs.back().key =
        first + "\n" + repairs.back().shown.after;  // several findings may share it
  }

  void add(const std::string& before, const std::string& after, std::vector<onnx::Patch> patches) {
    const std::string& node = found_.fault.site.node;
    if (!patches.empty())
      repairs.push_back({{.node = node, .before = before, .after = after},
                         node + "\n" + after,
                         observed_.file,
                         std::move(patches)});
  }

  const KernelFault& found_;
  const ObservedGraph& observed_;
  onnx::Flow flow_;
  std::vector<const onnx::Node*> nodes_;
};

}  // namespace

std::vector<Repair> guess_arithmetic_repairs(const KernelFault& found, const KernelAudit& audit,
                                             const ObservedGraph& observed) {
  if (observed.written.graph.nodes.empty()) return {};
  ArithmeticRepairs guesses(found, observed);
  const Cause cause = found.fault.cause;
  if (cause == Cause::overflow) guesses.widen_large_values(audit);
  if (cause == Cause::quantization && found.of_activation) guesses.remove_quantizer();
  if (cause == Cause::quantization && !found.of_activation) guesses.widen_angles();
  if (cause == Cause::kernel) guesses.avoid_integer_kernels();
  if (cause == Cause::optimizer) guesses.part_nodes();
  if (cause != Cause::quantization) guesses.widen_nodes();
  return std::move(guesses.repairs);
}

}  // namespace driftline
