#include "graph/experts.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace driftline::onnx {
namespace {

constexpr std::size_t kExpertZeros = 11;  // the first of the inputs that MoE has no place for
constexpr std::int64_t kOpsetWithBlocks = 21;

// The codes stand around the middle of their range, so flipping the top bit makes them signed.
Constant signed_codes(const Constant& codes, std::int64_t bits) {
  const NewTensor flipped = allocate_tensor(DType::i8, codes.shape);
  const auto top = static_cast<std::byte>(bits == 4 ? 0x88 : 0x80);
  std::ranges::transform(codes.data, flipped.data,
                         [&](char code) { return static_cast<std::byte>(code) ^ top; });
  Constant result = Constant::from(flipped.tensor);
  if (bits == 4) result.type = element::kInt4;
  result.shape.back() *= 8 / bits;
  return result;
}

}  // namespace

bool has_integer_experts(const Node& node) {
  const Attribute* type = node.attribute("quant_type");
  const std::int64_t bits = node.integer("expert_weight_bits", 4);
  return (type == nullptr || type->other_fields.ends_with("int")) &&
         std::ranges::all_of(node.attributes, [&](const Attribute& attribute) {
           return !attribute.name.ends_with("expert_weight_bits") || attribute.integer == bits;
         });
}

bool expand_experts(const Node& node, const Model& model, Rewriter& out) {
  const std::int64_t bits = node.integer("expert_weight_bits", 4);
  const auto opset = model.opsets.find("");
  if (!has_integer_experts(node) || (bits != 4 && bits != 8) || opset == model.opsets.end() ||
      opset->second < kOpsetWithBlocks)
    return false;
  for (std::size_t input = kExpertZeros; input < node.inputs.size(); ++input) {
    if (!node.inputs[input].empty()) return false;
  }
  for (const std::size_t input : kExpertMatrices) {
    if (node.input(input).empty()) continue;
    const Constant* codes = model.graph.constant(node.input(input));
    const Constant* scales = model.graph.constant(node.input(input + 1));
    if (codes == nullptr || scales == nullptr || dtype_of(codes->type) != DType::u8 ||
        codes->shape.size() != 3 || scales->shape.size() < 2 || scales->shape.size() > 3 ||
        codes->shape[0] != scales->shape[0] || codes->shape[1] != scales->shape[1])
      return false;
  }
  std::vector<std::string> inputs{node.input(0), node.input(1)};
  for (const std::size_t input : kExpertMatrices) {
    if (node.input(input).empty()) break;
    Constant codes = signed_codes(*model.graph.constant(node.input(input)), bits);
    Constant scales = *model.graph.constant(node.input(input + 1));
    const std::int64_t block =
        scales.shape.size() == 3 ? node.integer("block_size", 0) : codes.shape.back();
    scales.shape.resize(3, 1);
    inputs.push_back(out.add(
        "DequantizeLinear", {out.constant(std::move(codes)), out.constant(std::move(scales))},
        {Rewriter::integer("axis", 2), Rewriter::integer("block_size", block)}));
    inputs.push_back(node.input(input + 2));
  }
  std::vector<Attribute> attributes =
      attributes_without(node, {"block_size", "quant_type", "weights_prepacked", "accuracy_level"});
  std::erase_if(attributes,
                [](const Attribute& held) { return held.name.ends_with("expert_weight_bits"); });
  out.add_contrib("MoE", inputs, attributes);
  return true;
}

}  // namespace driftline::onnx
