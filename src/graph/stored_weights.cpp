#include "graph/stored_weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "driftline/error.h"
#include "graph/operators.h"
#include "support/lists.h"

namespace driftline::onnx {
namespace {

// bitsandbytes' two 4-bit types, as shares of a block's largest value.
constexpr std::array<float, 16> kFloat4{
    0,     1.0F / 192,  2.0F / 3,  1,  1.0F / 3,  0.5F,  1.0F / 6,  0.25F,
    -0.0F, -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F};
constexpr std::array<float, 16> kNormal4{-1,           -0.69619280F, -0.52507305F, -0.39491749F,
                                         -0.28444138F, -0.18477343F, -0.09105004F, 0,
                                         0.07958030F,  0.16093020F,  0.24611230F,  0.33791524F,
                                         0.44070983F,  0.56261700F,  0.72295684F,  1};
// The steps from zero to that value, were they even; it makes their scales comparable with others.
constexpr float kCodebookSteps = 7.5F;

std::int64_t blocks_of(const Quantization& q) { return (q.length + q.block - 1) / q.block; }

std::int64_t group_at(const Quantization& q, std::int64_t outer, std::int64_t along,
                      std::int64_t inner) {
  if (q.block > 0) return (((outer * blocks_of(q)) + (along / q.block)) * q.inner) + inner;
  return along;
}

int packed_code(const Tensor& bytes, std::int64_t bit, int bits) {
  return (std::to_integer<int>(bytes.data[bit / 8]) >> (bit % 8)) & ((1 << bits) - 1);
}

double code_at(const Quantization& q, std::int64_t outer, std::int64_t along, std::int64_t inner) {
  if (!q.codebook.empty())
    return kCodebookSteps * q.codebook[packed_code(q.codes, (along ^ 1) * 4, 4)];
  if (q.packed)
    return packed_code(q.codes, ((outer * blocks_of(q) * q.block) + along) * q.bits, q.bits);
  return q.codes.at((((outer * q.length) + along) * q.inner) + inner);
}

double zero_at(const Quantization& q, std::int64_t group) {
  if (!q.zeros) return q.packed && q.codebook.empty() ? 1 << (q.bits - 1) : 0;
  if (!q.packed || is_float(q.zeros->dtype)) return q.zeros->at(q.zeros->size() == 1 ? 0 : group);
  const std::int64_t row_bits = ((blocks_of(q) * q.bits) + 7) / 8 * 8;
  return packed_code(*q.zeros, (group / blocks_of(q) * row_bits) + (group % blocks_of(q) * q.bits),
                     q.bits);
}

std::vector<float> unpacked(const Quantization& q, std::int64_t count) {
  std::vector<float> codes(count);
  const std::int64_t row_bits = blocks_of(q) * q.block * q.bits;
  for (std::int64_t outer = 0; outer * q.length < count; ++outer) {
    float* row = &codes[outer * q.length];
    if (q.bits == 4 && q.codebook.empty() && q.length % 2 == 0 && row_bits % 8 == 0) {
      const auto* pairs =
          reinterpret_cast<const std::uint8_t*>(q.codes.data) + (outer * row_bits / 8);
      const std::int64_t half = q.length / 2;
      for (std::int64_t i = 0; i < half; ++i) {
        row[2 * i] = static_cast<float>(pairs[i] & 15);
        row[(2 * i) + 1] = static_cast<float>(pairs[i] >> 4);
      }
      continue;
    }
    for (std::int64_t along = 0; along < q.length; ++along)
      row[along] = static_cast<float>(
          q.codebook.empty() ? packed_code(q.codes, (outer * row_bits) + (along * q.bits), q.bits)
                             : code_at(q, outer, along, 0));
  }
  return codes;
}

// Calls visit(start, count, group, stride) for runs of elements whose groups rise by `stride`.
template <typename Visit>
void for_each_run(const Quantization& q, std::int64_t count, const Visit& visit) {
  const bool blocks = q.block > 0 && q.inner == 1;
  for (std::int64_t outer = 0, start = 0; start < count; ++outer) {
    for (std::int64_t along = 0; along < q.length; along += blocks ? q.block : 1) {
      const std::int64_t run = blocks ? std::min(q.block, q.length - along) : q.inner;
      visit(start, run, group_at(q, outer, along, 0), q.block > 0 && !blocks ? 1 : 0);
      start += run;
    }
  }
}

// Whether FP8 codes are only FP4's, as when that has been lowered.
bool holds_fp4(const Tensor& codes) {
  constexpr std::array<float, 8> kLevels{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  return codes.dtype == DType::f8e4m3 && std::ranges::all_of(Floats(codes), [&](float code) {
           return contains(kLevels, std::abs(code));
         });
}

class Finder {
 public:
  explicit Finder(const Flow& flow) : flow_(flow) {}

  std::vector<StoredWeight> find() {
    for (const int index : flow_.live()) add_quantized(flow_.node(index));
    for (const auto& [name, constant] : flow_.model().graph.constants) {
      const auto dtype = dtype_of(constant.type);
      if (dtype && is_float(*dtype) && !claimed_.contains(&constant)) {
        add({.name = name, .shape = constant.shape, .floats = constant.tensor().value()});
      }
    }
    return std::move(weights_);
  }

 private:
  void add(StoredWeight weight) {
    std::vector<std::string> waiting{weight.name};
    std::set<int> seen;
    while (!waiting.empty()) {
      const std::vector<int>& consumers = flow_.value(waiting.back()).consumers;
      waiting.pop_back();
      for (const int index : consumers) {
        const Node& node = flow_.node(index);
        if (reads_only_shape(node) || !seen.insert(index).second) continue;
        weight.lookup |= is_lookup(node);
        if (flow_.value(node.outputs[0]).basis == Basis::activation) {
          weight.readers.push_back(node.label());
        } else {
          weight.computed_on |=
              !is_data_movement(node) && !is_lookup(node) && node.op != "DequantizeLinear";
          append(waiting, node.outputs);
        }
      }
    }
    if (!weight.readers.empty() && element_count(weight.shape) > 0)
      weights_.push_back(std::move(weight));
  }

  std::optional<Tensor> claim(const std::string& name) {
    const Constant* constant = flow_.constant(name);
    claimed_.insert(constant);
    return constant != nullptr ? constant->tensor() : std::nullopt;
  }

  void add_quantized(const Node& node) {
    if (node.op == "DequantizeLinear") {
      const std::string codes = codes_behind(flow_, node);
      const bool looked_up = flow_.constant(node.input(0)) == nullptr;
      add_codes(node, codes, node.input(1), node.input(2), looked_up ? -1 : node.integer("axis", 1),
                node.integer("block_size", 0));
    } else if (is_one_of(node, {"MatMulInteger", "ConvInteger"})) {
      add_codes(node, node.input(1), scale_after(node), node.input(3),
                node.op == "ConvInteger" ? 0 : -1, 0);
    } else if (node.op == "GatherBlockQuantized") {
      add_table(node);
    } else if (node.op == "MatMulBnb4") {
      add_codebook(node);
    } else if (node.op == "MatMulNBits") {
      add_packed(node, node.input(1), {node.integer("N", 0), node.integer("K", 0)},
                 node.integer("block_size", 0));
    }
  }

  // Dynamic quantization scales the integer matmul afterwards: Cast, then Mul by both scales.
  [[nodiscard]] std::string scale_after(const Node& matmul) const {
    const Node* node = &matmul;
    while (node->op != "Mul") {
      const std::vector<int>& next = flow_.value(node->outputs[0]).consumers;
      if (next.empty() || (node != &matmul && node->op != "Cast")) return "";
      node = &flow_.node(next[0]);
    }
    for (const std::string& factor : node->inputs) {
      if (flow_.constant(factor) != nullptr) return factor;
      const Node* scales = flow_.producer(factor);
      if (scales == nullptr || scales->op != "Mul") continue;
      for (const std::string& name : scales->inputs) {
        if (flow_.constant(name) != nullptr) return name;
      }
    }
    return "";
  }

  void add_codes(const Node& node, const std::string& codes, const std::string& scale,
                 const std::string& zero, std::int64_t axis, std::int64_t block) {
    const Constant* stored = flow_.constant(codes);
    const auto scales = claim(scale);
    if (stored == nullptr || !scales || !stored->tensor() || !claimed_.insert(stored).second)
      return;
    Quantization q{element_bits(stored->type), stored->tensor().value(), *scales, claim(zero)};
    if (block > 0 && holds_fp4(q.codes)) q.bits = 4;
    q.inner = q.codes.size();
    if (scales->size() != 1 && q.inner > 0) {
      const auto rank = std::ssize(stored->shape);
      require(node, axis >= -rank && axis < rank);
      axis += axis < 0 ? rank : 0;
      q.length = stored->shape[axis];
      q.inner = row_major_strides(stored->shape)[axis];
      q.block = std::max<std::int64_t>(block, 0);
      require(node, scales->size() ==
                        (q.block > 0 ? q.codes.size() / q.length * blocks_of(q) : q.length));
    }
    require(node, !q.zeros || q.zeros->size() == 1 || q.zeros->size() == scales->size());
    add({.name = codes, .shape = stored->shape, .quantization = q});
  }

  // A table that is tied to the head is often the head's own codes, reshaped.
  void add_table(const Node& node) {
    const std::string codes = codes_behind(flow_, node);
    const Constant* stored = flow_.constant(codes);
    const std::int64_t block = node.integer("block_size", 128);
    const std::int64_t bits = node.integer("bits", 4);
    if (stored == nullptr || dtype_of(stored->type) != DType::u8) {
      add_codes(node, node.input(0), node.input(2), node.input(3), node.integer("quantize_axis", 1),
                block);
    } else if (stored->shape.size() >= 2 && stored->shape[0] > 0 && bits > 0) {
      const std::int64_t width = std::ssize(stored->data) / stored->shape[0] * 8 / bits;
      if (width % std::max<std::int64_t>(block, 1) == 0)
        add_packed(node, codes, {stored->shape[0], width}, block);
    }
  }

  void add_packed(const Node& node, const std::string& name, const Shape& shape,
                  std::int64_t block) {
    const auto codes = claim(name);
    const auto scales = claim(node.input(2));
    const auto same = [&](const StoredWeight& known) {
      return known.name == name && scales && known.quantization->scales.data == scales->data;
    };
    if (std::ranges::any_of(weights_, same)) return;
    if (!codes || !scales || (node.op == "MatMulNBits" && !node.input(4).empty())) return;
    const auto bits = static_cast<int>(node.integer("bits", 4));
    require(node, (bits == 2 || bits == 4 || bits == 8) && block > 0 && block < 1 << 24 &&
                      element_count(shape) > 0);
    const Quantization q{bits, *codes, *scales, claim(node.input(3)), shape[1], 1, block, true};
    const std::int64_t groups = shape[0] * blocks_of(q);
    require(node, scales->size() == groups && codes->bytes() * 8 == groups * block * bits);
    if (q.zeros) {
      const std::int64_t packed_zeros = shape[0] * (((blocks_of(q) * bits) + 7) / 8);
      require(node, is_float(q.zeros->dtype) ? q.zeros->size() == groups
                                             : q.zeros->bytes() == packed_zeros);
    }
    add({.name = name, .shape = shape, .quantization = q});
  }

  void add_codebook(const Node& node) {
    const auto codes = claim(node.input(1));
    const auto largest = claim(node.input(2));
    if (!codes || !largest) return;
    const Shape shape{node.integer("N", 0), node.integer("K", 0)};
    std::vector<float> scales = Floats(*largest).copy();
    for (float& scale : scales) scale /= kCodebookSteps;
    const Quantization q{4,
                         *codes,
                         make_tensor(largest->shape, std::move(scales)),
                         std::nullopt,
                         element_count(shape),
                         1,
                         node.integer("block_size", 0),
                         true,
                         node.integer("quant_type", 0) == 0 ? kFloat4 : kNormal4};
    require(node, q.block > 0 && q.block < 1 << 24 && q.scales.size() == blocks_of(q) &&
                      codes->bytes() == (q.length + 1) / 2);
    add({.name = node.input(1), .shape = shape, .quantization = q});
  }

  static void require(const Node& node, bool consistent) {
    if (consistent) return;
    throw Error("a quantized weight's scales or zero points do not fit its shape")
        .at("node " + node.label())
        .help("quantize the model again");
  }

  const Flow& flow_;
  std::set<const Constant*> claimed_;  // codes, scales and zero points
  std::vector<StoredWeight> weights_;
};

}  // namespace

double StoredWeight::at(std::int64_t position) const {
  if (!quantization) return floats.at(position);
  const Quantization& q = *quantization;
  if (q.decoded) return q.decoded_at(position);
  const std::int64_t inner = position % q.inner;
  const std::int64_t along = position / q.inner % q.length;
  const std::int64_t outer = position / q.inner / q.length;
  const std::int64_t group = group_at(q, outer, along, inner);
  return (code_at(q, outer, along, inner) - zero_at(q, group)) * q.scales.at(group);
}

Tensor StoredWeight::values() const {
  if (!quantization) return converted(floats, DType::f32);
  const Quantization& q = *quantization;
  if (q.decoded) return q.decoded();
  const Floats scales(q.scales);
  std::vector<float> zeros(scales.size());
  for (std::int64_t group = 0; group < scales.size(); ++group)
    zeros[group] = static_cast<float>(zero_at(q, group));
  std::vector<float> decoded =
      q.packed ? unpacked(q, element_count(shape)) : Floats(q.codes).copy();
  for_each_run(q, std::ssize(decoded), [&](auto start, auto count, auto group, auto stride) {
    const float zero = zeros[group];
    const float scale = scales[group];
    for (std::int64_t i = 0; i < count && stride == 0; ++i)
      decoded[start + i] = (decoded[start + i] - zero) * scale;
    for (std::int64_t i = 0; i < count && stride != 0; ++i)
      decoded[start + i] = (decoded[start + i] - zeros[group + i]) * scales[group + i];
  });
  return make_tensor(shape, std::move(decoded));
}

std::int64_t StoredWeight::group_count() const {
  return quantization.value().decoded ? blocks_of(*quantization) : quantization->scales.size();
}

// Of decoded values, a group's step is the least distance between two of them.
Floats StoredWeight::steps() const {
  const Quantization& q = quantization.value();
  if (!q.decoded) return Floats(q.scales);
  std::vector<float> values = Floats(q.decoded()).copy();
  std::vector<float> least(group_count());
  for (std::int64_t group = 0; group < std::ssize(least); ++group) {
    const auto block =
        std::span(values).subspan(group * q.block, std::min(q.block, q.length - (group * q.block)));
    std::ranges::replace_if(block, [](float value) { return std::isnan(value); }, 0);
    std::ranges::sort(block);
    for (std::size_t i = 1; i < block.size(); ++i) {
      const float gap = block[i] - block[i - 1];
      if (gap > 0 && (least[group] == 0 || gap < least[group])) least[group] = gap;
    }
  }
  return Floats(make_tensor({group_count()}, std::move(least)));
}

Tensor StoredWeight::groups() const {
  const NewTensor made = allocate_tensor(DType::i32, shape);
  auto* to = reinterpret_cast<std::int32_t*>(made.data);
  for_each_run(quantization.value(), made.tensor.size(),
               [&](auto start, auto count, auto group, auto stride) {
                 for (std::int64_t i = 0; i < count; ++i)
                   to[start + i] = static_cast<std::int32_t>(group + (i * stride));
               });
  return made.tensor;
}

double StoredWeight::zero(std::int64_t group) const { return zero_at(quantization.value(), group); }

std::vector<StoredWeight> StoredWeight::bands() const {
  constexpr std::int64_t kBand = 1 << 20;  // elements
  if (!quantization || shape.size() != 2 || element_count(shape) < 2 * kBand) return {};
  const Quantization& q = *quantization;
  if (q.decoded || q.block == 0 || q.inner != 1 || q.length != shape[1]) return {};
  const std::int64_t count = std::min(element_count(shape) / kBand, shape[0]);
  std::vector<StoredWeight> found(count, *this);
  for (std::int64_t band = 0; band < count; ++band) {
    const std::int64_t first = band * shape[0] / count;
    const std::int64_t rows = ((band + 1) * shape[0] / count) - first;
    const auto cut = [&](Tensor& whole) {
      whole = sliced(reshaped(whole, {shape[0], whole.size() / shape[0]}), 0, first, rows);
    };
    Quantization& part = found[band].quantization.value();
    found[band].shape[0] = rows;
    cut(part.codes);
    cut(part.scales);
    if (part.zeros && part.zeros->size() > 1) cut(*part.zeros);
  }
  return found;
}

std::string StoredWeight::precision() const {
  if (quantization && quantization->decoded) return quantization->name;
  if (quantization) return std::to_string(quantization->bits) + "-bit";
  const std::string name(dtype_name(floats.dtype));
  return name[0] == 'f' ? "fp" + name.substr(1) : name;
}

std::string codes_behind(const Flow& flow, const Node& dequantizer) {
  std::string codes = dequantizer.input(0);
  for (const Node* maker = flow.producer(codes);
       maker != nullptr && (is_data_movement(*maker) || is_lookup(*maker));
       maker = flow.producer(codes)) {
    codes = maker->input(0);
  }
  return codes;
}

std::vector<StoredWeight> stored_weights(const Flow& flow) { return Finder(flow).find(); }

}  // namespace driftline::onnx
