#include "backends/onnxruntime/piecewise.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "engine/stepper.h"
#include "graph/inline.h"
#include "graph/read.h"
#include "support/lists.h"
#include "support/memory.h"

namespace driftline {
namespace {

// About what PyTorch and the idle workers take. It is not measured, so that equal limits give equal
// pieces.
constexpr std::int64_t kReserved = 550'000'000;
// The engine copies and repacks what it is given, and several sessions may be open.
constexpr std::int64_t kCopies = 8;
constexpr std::int64_t kSmallestPiece = 16'000'000;
constexpr std::int64_t kLargestPiece = 256'000'000;
constexpr std::int64_t kSmallConstant = 4096;  // elements

std::int64_t session_bytes() {
  return std::max((memory_limit() - kReserved) / kCopies, kSmallestPiece);
}

std::int64_t piece_bytes() { return std::min(session_bytes(), kLargestPiece); }

// Narrow and quantized weights may be widened.
std::int64_t cost_of(const onnx::Constant& constant) { return 4 * element_count(constant.shape); }

std::int64_t cost_of(const onnx::Graph& graph) {
  std::int64_t bytes = 0;
  for (const auto& [name, constant] : graph.constants) bytes += cost_of(constant);
  for (const onnx::Node& node : graph.nodes) {
    for (const onnx::Attribute& attribute : node.attributes)
      bytes += attribute.graph ? cost_of(*attribute.graph) : 0;
  }
  return bytes;
}

// Those that the node reads, or that the fixed values it reads are made from.
void add_constants(const onnx::Flow& flow, int index, std::set<std::string>& names) {
  for (const std::string& name : flow.reads(index)) {
    const onnx::ValueFlow& value = flow.value(name);
    if (value.basis == Basis::fixed && names.insert(name).second && value.producer >= 0)
      add_constants(flow, value.producer, names);
  }
}

// The nodes of each piece. Those that only make fixed values are in none: they can be as large as
// weights, so each piece makes its own.
std::vector<std::vector<int>> plan_pieces(const onnx::Flow& flow) {
  std::vector<std::vector<int>> pieces(1);
  std::int64_t bytes = 0;
  for (const int index : flow.live()) {
    const auto varies = [&](const std::string& name) {
      return !name.empty() &&
             (flow.value(name).basis != Basis::fixed || flow.value(name).is_output);
    };
    if (std::ranges::none_of(flow.node(index).outputs, varies)) continue;
    std::set<std::string> names;
    add_constants(flow, index, names);
    std::int64_t more = 0;
    for (const std::string& name : names) {
      const onnx::Constant* constant = flow.model().graph.constant(name);
      if (constant != nullptr && constant->shape.size() > 1) more += cost_of(*constant);
    }
    if (more > 4 * kSmallConstant && bytes > 0 && bytes + more > piece_bytes()) {
      pieces.emplace_back();
      bytes = 0;
    }
    bytes += more;
    pieces.back().push_back(index);
  }
  return pieces;
}

// The last piece that reads each value; past them all for an output.
std::unordered_map<std::string, std::size_t> last_readers(
    const onnx::Flow& flow, const std::vector<std::vector<int>>& pieces) {
  std::unordered_map<std::string, std::size_t> last;
  for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
    for (const int index : pieces[piece]) {
      for (const std::string& name : flow.reads(index)) last[name] = piece;
    }
  }
  for (const onnx::Port& output : flow.model().graph.outputs) last[output.name] = pieces.size();
  return last;
}

onnx::Model with_branches_taken(onnx::Model model, Ort& engine, const TensorMap& feeds) {
  onnx::inline_control_flow(model, [&](const onnx::Model& before, const std::string& name) {
    return evaluate_value(engine.span_runner(), before, feeds, name);
  });
  return model;
}

}  // namespace

bool Piecewise::is_needed(const onnx::Model& model) {
  return memory_limit() > 0 && cost_of(model.graph) > session_bytes();
}

onnx::Model Piecewise::without_weights(onnx::Model model) {
  std::erase_if(model.graph.constants, [&](const auto& item) {
    const auto& [name, constant] = item;
    if (element_count(constant.shape) < kSmallConstant) return false;
    onnx::Port& port = model.graph.inputs.emplace_back(onnx::Port{name, constant.type});
    port.shape.emplace();
    for (const std::int64_t size : constant.shape) port.shape->push_back({size});
    return true;
  });
  return model;
}

TensorMap Piecewise::run(Ort& engine, const TensorMap& feeds) {
  const onnx::Model model = with_branches_taken(model_, engine, feeds);
  const onnx::Flow flow(model);
  const std::vector<std::vector<int>> pieces = plan_pieces(flow);
  auto last = last_readers(flow, pieces);
  passes_.clear();
  optimized_ = {.ir_version = model.ir_version,
                .graph = {.inputs = model.graph.inputs, .outputs = model.graph.outputs},
                .files = model.files};
  TensorMap held = Stepper({}, flow, feeds).held();
  for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
    std::vector<std::string> wanted;
    for (const int index : pieces[piece]) {
      std::ranges::copy_if(flow.node(index).outputs, std::back_inserter(wanted),
                           [&](const std::string& name) { return last[name] > piece; });
    }
    if (wanted.empty()) continue;
    const std::vector<int> nodes =
        flow.ancestors(wanted, [&](const std::string& name) { return held.contains(name); });
    const onnx::Model part = onnx::cut(flow, nodes, wanted, held);
    TensorMap results = run_piece(engine, part, held, static_cast<int>(piece));
    // A sequence cannot be handed on, so a later piece makes it again from the same inputs.
    if (results.size() < wanted.size()) {
      for (const onnx::Port& input : part.graph.inputs) last[input.name] = pieces.size();
    }
    held.merge(results);
    std::erase_if(held, [&](const auto& item) { return last[item.first] <= piece; });
  }
  std::erase_if(held, [&](const auto& item) { return !flow.value(item.first).is_output; });
  return held;
}

TensorMap Piecewise::run_piece(Ort& engine, onnx::Model piece, TensorMap values, int number) {
  const onnx::Model source = piece;
  // The engine neither copies nor repacks an input.
  std::erase_if(piece.graph.constants, [&](const auto& item) {
    const auto& [name, constant] = item;
    const std::optional<DType> dtype = onnx::dtype_of(constant.type);
    if (cost_of(constant) <= piece_bytes() || !dtype || !is_float(*dtype)) return false;
    piece.graph.inputs.push_back(onnx::Port::of(name, values[name] = constant.tensor().value()));
    return true;
  });
  SessionRequest request = request_;
  if (!request.save_to.empty()) request.save_to += "." + std::to_string(number) + ".onnx";
  std::vector<std::string> passes;
  TensorMap results = engine.run_piece(std::move(piece), values, weights_, request, &passes);
  for (const std::string& pass : passes) {
    add_new(passes_, {pass});
  }
  if (!request.save_to.empty()) append_optimized(onnx::read_model(request.save_to), source, number);
  return results;
}

void Piecewise::append_optimized(onnx::Model saved, const onnx::Model& source, int number) {
  onnx::inline_functions(saved);
  for (const onnx::Port& input : saved.graph.inputs) {
    if (const onnx::Constant* fed = source.graph.constant(input.name))
      saved.graph.constants[input.name] = *fed;
  }
  // The optimiser invents the same names in every piece.
  onnx::Graph& whole = optimized_.graph;
  std::unordered_set<std::string> taken;
  for (const auto& [name, constant] : whole.constants) taken.insert(name);
  for (const onnx::Node& node : whole.nodes) taken.insert(node.outputs.begin(), node.outputs.end());
  const std::string suffix = " (piece " + std::to_string(number) + ")";
  std::unordered_map<std::string, std::string> renamed;
  const auto define = [&](const std::string& name) {
    const bool clashes = !name.empty() && taken.contains(name);
    return renamed[name] = clashes ? name + suffix : name;
  };
  for (const auto& [name, constant] : saved.graph.constants)
    whole.constants[define(name)] = constant;
  for (onnx::Node& node : saved.graph.nodes) {
    for (std::string& name : node.inputs) name = renamed.contains(name) ? renamed[name] : name;
    for (std::string& name : node.outputs) name = define(name);
    if (!node.name.empty()) node.name += suffix;
    whole.nodes.push_back(std::move(node));
  }
  optimized_.opsets.merge(saved.opsets);
  optimized_.files.insert(optimized_.files.end(), saved.files.begin(), saved.files.end());
  saved.evict();
}

}  // namespace driftline
