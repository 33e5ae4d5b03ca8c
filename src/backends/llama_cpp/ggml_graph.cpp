#include "backends/llama_cpp/ggml_graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr std::int64_t kBlock = 32;

// The relative error of a kernel that is coarser than fp32 by design; 0 for the rest. GELU is
// looked up in a table of fp16 values, and each rotary frequency is the last one times a rounded
// factor.
double coarseness(const GgmlNode& node) {
  if (node.op == "ROPE")
    return static_cast<double>(node.settings[1]) / 2 * rounding_step(DType::f32);
  return node.op.find("GELU") != std::string::npos || node.op.starts_with("GEGLU")
             ? rounding_step(DType::f16)
             : 0;
}

// The ONNX operator that does the same kind of work, where the kind matters.
std::string kind_of(const GgmlNode& node, bool reads_weight) {
  static const std::map<std::string, std::string, std::less<>> kinds{
      {"MUL_MAT", "MatMul"},
      {"MUL_MAT_ID", "MatMul"},
      {"SSM_CONV", "Conv"},
      {"ADD", "Add"},
      {"MUL", "Mul"},
      {"DIV", "Div"},
      {"SCALE", "Mul"},
      {"ROPE", "RotaryEmbedding"},
      {"SOFT_MAX", "Softmax"},
      {"RMS_NORM", "RMSNormalization"},
      {"NORM", "LayerNormalization"},
      {"VIEW", "Slice"},
      {"RESHAPE", "Reshape"},
      {"PERMUTE", "Transpose"},
      {"TRANSPOSE", "Transpose"},
      {"CONT", "Identity"},
      {"CPY", "Identity"},
      {"SET_ROWS", "Identity"},
      {"CONCAT", "Concat"}};
  if (node.op == "GET_ROWS") return reads_weight ? "Gather" : "Slice";
  return kinds.contains(node.op) ? kinds.at(node.op) : node.op;
}

// llama.cpp leaves many nodes unnamed and gives others one name, so the operator is part of it.
std::vector<std::string> labels_of(const std::vector<GgmlNode>& nodes) {
  std::vector<std::string> labels;
  std::map<std::string, int> seen;
  for (const GgmlNode& node : nodes) {
    const std::string label = fmt::format("{} ({})", node.name, node.op);
    labels.push_back(++seen[label] == 1 ? label : fmt::format("{} #{}", label, seen[label]));
  }
  return labels;
}

// The width of a head, by node or by weight.
using HeadWidths = std::map<std::variant<int, std::string>, std::int64_t>;

bool keeps_channels(const GgmlNode& node) {
  return node.op == "RESHAPE" || node.op == "ADD" || node.op == "MUL" || node.op == "RMS_NORM";
}

// The converter interleaves a weight in every layer, also in those that rotate nothing.
void add_unrotated_layers(const std::vector<GgmlNode>& nodes, HeadWidths& found) {
  std::map<std::string, std::int64_t> kinds;
  for (const auto& [item, width] : found) {
    if (const auto* name = std::get_if<std::string>(&item)) kinds[without_digits(*name)] = width;
  }
  HeadWidths added;
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const GgmlNode& node = nodes[index];
    if (node.reads.empty() || found.contains(index)) continue;
    const auto* weight =
        node.op == "MUL_MAT" ? std::get_if<std::string>(node.reads.data()) : nullptr;
    std::int64_t width = 0;
    if (weight != nullptr && kinds.contains(without_digits(*weight)))
      width = kinds.at(without_digits(*weight));
    if (keeps_channels(node) && added.contains(node.reads[0])) width = added.at(node.reads[0]);
    if (width == 0) continue;
    added[index] = width;
    for (const auto& read : node.reads) {
      if (read.index() == 1) added[read] = width;
    }
  }
  found.merge(added);
}

// Of each node and weight whose channels are interleaved for a rotation.
HeadWidths interleaved(const std::vector<GgmlNode>& nodes) {
  HeadWidths found;
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const GgmlNode& rope = nodes[index];
    if (rope.op != "ROPE" || rope.settings[2] != 0 || rope.settings[1] != rope.shape.back() ||
        rope.settings[1] % 2 != 0)
      continue;
    std::vector<std::variant<int, std::string>> chain{index};
    for (const int* at = std::get_if<int>(rope.reads.data()); at != nullptr;
         at = std::get_if<int>(nodes[*at].reads.data())) {
      const GgmlNode& node = nodes[*at];
      if (!keeps_channels(node) && node.op != "MUL_MAT") break;
      chain.emplace_back(*at);
      std::ranges::copy_if(node.reads, std::back_inserter(chain),
                           [](const auto& read) { return read.index() == 1; });
      if (node.op != "MUL_MAT") continue;
      for (const auto& item : chain) found[item] = rope.shape.back();
      break;
    }
  }
  add_unrotated_layers(nodes, found);
  return found;
}

// Keeps the last whole weight, and the last few rows: each is asked for several times in a row.
class Decoder {
 public:
  explicit Decoder(Llama& engine) : engine_(engine) {}

  Tensor whole(const std::string& name, const Shape& shape, std::int64_t head) {
    if (name == name_) return whole_;
    whole_ = {};
    const Tensor rows = engine_.decode(name, 0, element_count(shape) / shape.back(), shape.back());
    whole_ = head > 0 ? in_halves(reshaped(rows, shape), 0, head) : reshaped(rows, shape);
    name_ = name;
    return whole_;
  }

  double at(const std::string& name, const Shape& shape, std::int64_t head, std::int64_t position) {
    if (name == name_) return whole_.at(position);
    if (head > 0) {
      const std::int64_t inner = element_count(shape) / shape[0];
      const std::int64_t channel = position / inner % head;
      position += ((channel % (head / 2) * 2) + (channel / (head / 2)) - channel) * inner;
    }
    const std::pair row(name, position / shape.back());
    if (!rows_.contains(row)) {
      if (rows_.size() == kMostRows) rows_.clear();
      rows_[row] = Floats(engine_.decode(name, row.second, 1, shape.back())).copy();
    }
    return rows_[row][position % shape.back()];
  }

 private:
  static constexpr std::size_t kMostRows = 256;

  Llama& engine_;
  std::string name_;
  Tensor whole_;
  std::map<std::pair<std::string, std::int64_t>, std::vector<float>> rows_;
};

// Of a quantized tensor, only the shape.
onnx::Constant constant_of(const gguf::Entry& entry) {
  return entry.floats ? onnx::Constant::from(*entry.floats) : onnx::Constant{.shape = entry.shape};
}

onnx::StoredWeight stored_weight(const std::string& name, const gguf::Entry& entry,
                                 const std::shared_ptr<Decoder>& decoder, std::int64_t head) {
  const Shape& shape = entry.shape;
  onnx::StoredWeight weight{.name = name, .shape = shape};
  if (entry.floats) {
    weight.floats = head > 0 ? in_halves(*entry.floats, 0, head) : *entry.floats;
    return weight;
  }
  weight.quantization = {
      .bits = gguf::code_bits(entry.type),
      .length = element_count(shape),
      .block = kBlock,
      .decoded = [=] { return decoder->whole(name, shape, head); },
      .decoded_at = [=](std::int64_t place) { return decoder->at(name, shape, head, place); },
      .name = entry.type};
  return weight;
}

}  // namespace

std::string cache_output(const GgmlNode& node) {
  if (node.op != "SET_ROWS" && node.op != "CPY") return "";
  if (node.name.starts_with("cache_k_l")) return "present." + node.name.substr(9) + ".key";
  return node.name.starts_with("cache_v_l") ? "present." + node.name.substr(9) + ".value" : "";
}

std::map<std::string, std::int64_t> interleaved_keys(const std::vector<GgmlNode>& nodes) {
  const auto heads = interleaved(nodes);
  std::map<std::string, std::int64_t> widths;
  for (const GgmlNode& node : nodes) {
    const int* at = cache_output(node).empty() ? nullptr : std::get_if<int>(node.reads.data());
    while (at != nullptr && !nodes[*at].value) at = std::get_if<int>(nodes[*at].reads.data());
    if (at != nullptr && heads.contains(*at)) widths[cache_output(node)] = heads.at(*at);
  }
  return widths;
}

Tensor in_halves(const Tensor& tensor, std::size_t axis, std::int64_t width) {
  const std::int64_t inner = row_major_strides(tensor.shape)[axis];
  const Tensor pairs = reshaped(tensor, {tensor.size() / inner / width, width / 2, 2, inner});
  return reshaped(contiguous(permuted(pairs, std::array{0, 2, 1, 3})), tensor.shape);
}

Tensor GgmlGraph::in_stored_order(const std::string& name, const Tensor& values) const {
  const std::int64_t width = head_widths.at(name);
  if (width == 0) return values;
  const std::int64_t inner = row_major_strides(values.shape)[0];
  const Tensor halves = reshaped(values, {values.size() / inner / width, 2, width / 2, inner});
  return reshaped(contiguous(permuted(halves, std::array{0, 2, 1, 3})), values.shape);
}

std::unique_ptr<GgmlGraph> ggml_graph(const std::vector<GgmlNode>& nodes, const gguf::File& stored,
                                      Llama& engine, bool halves) {
  const auto decoder = std::make_shared<Decoder>(engine);
  auto result = std::make_unique<GgmlGraph>();
  onnx::Graph& graph = result->structure.graph;
  result->file = stored.mapped->path();
  result->structure.files = {stored.mapped};
  const std::vector<std::string> labels = labels_of(nodes);
  auto heads = halves ? interleaved(nodes) : HeadWidths();
  std::map<std::string, std::size_t> weights;
  std::string logits = labels.back();
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const GgmlNode& node = nodes[index];
    onnx::Node made{.name = labels[index], .outputs = {labels[index]}};
    bool reads_weight = false;
    for (const auto& read : node.reads) {
      const std::string& name = made.inputs.emplace_back(
          read.index() == 0 ? labels.at(std::get<int>(read)) : std::get<std::string>(read));
      const auto entry = stored.tensors.find(name);
      if (read.index() == 0) continue;
      if (entry == stored.tensors.end()) {
        if (!contains(graph.inputs, name, &onnx::Port::name))
          graph.inputs.push_back({name, onnx::element_type_of(DType::i32)});
        continue;
      }
      reads_weight = true;
      if (weights.emplace(name, result->weights.size()).second) {
        result->weights.push_back(stored_weight(name, entry->second, decoder, heads[name]));
        result->head_widths[name] = heads[name];
        graph.constants[name] = constant_of(entry->second);
      }
      result->weights[weights[name]].readers.push_back(made.name);
      result->weights[weights[name]].lookup |= node.op == "GET_ROWS";
    }
    made.op = kind_of(node, reads_weight);
    if (coarseness(node) > 0) {
      graph.inputs.push_back(
          {made.inputs.emplace_back(made.name + " table"), onnx::element_type_of(DType::i32)});
      result->uncertainties[made.inputs.back()] = coarseness(node);
    }
    if (node.name == "result_output") logits = made.name;
    if (node.value && cache_output(node).empty())
      result->tensors[made.name] = heads[index] > 0
                                       ? in_halves(*node.value, node.shape.size() - 1, heads[index])
                                       : *node.value;
    graph.nodes.push_back(made);
    if (cache_output(node).empty()) continue;
    graph.nodes.push_back({.name = made.name + " rows",
                           .op = "Identity",
                           .inputs = {made.inputs[0]},
                           .outputs = {cache_output(node)},
                           .origin = made.name});
    graph.outputs.push_back({cache_output(node)});
  }
  graph.nodes.push_back(
      {.op = "Identity", .inputs = {logits}, .outputs = {"logits"}, .origin = logits});
  graph.outputs.push_back({"logits"});
  return result;
}

}  // namespace driftline
