// The reference's weights, buffers and tables in place of the candidate's.
#include "repair/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "graph/lower.h"
#include "graph/operators.h"
#include "reference/replay.h"
#include "repair/search.h"
#include "support/lists.h"

namespace driftline {
namespace {

constexpr std::size_t kMostLayoutsTried = 4;

// The layout that the two were paired in, and then the others.
std::vector<Layout> layouts_of(const WeightMap& weights, const onnx::StoredWeight& stored,
                               const Given& given) {
  std::vector<Layout> layouts;
  for (const WeightPair& pair : weights.pairs()) {
    if (pair.stored != &stored || pair.value != given.value || pair.piece) continue;
    if (pair.relation.faithful() && !pair.relation.rescaled()) return {};
    layouts.push_back(pair.layout);
  }
  for (const bool parts : {false, true}) {
    const std::vector<Layout> all = weight_layouts(stored.shape, given.tensor.shape, parts);
    for (const Layout& layout : first_of(all, kMostLayoutsTried)) add_new(layouts, {layout});
  }
  return layouts;
}

// Whether other layers read the same constant and are right to, as when equal ones were merged.
bool is_right_elsewhere(const WeightMap& weights, const onnx::StoredWeight& stored) {
  return !stored.quantization && stored.readers.size() > 1 &&
         std::ranges::any_of(weights.pairs(), [&](const WeightPair& pair) {
           return pair.stored == &stored && pair.relation.faithful() &&
                  element_count(pair.layout.shape) == element_count(stored.shape);
         });
}

void replace_reads(const TrialSpan& span, const std::string& name, const Tensor& values,
                   onnx::Patch& patch) {
  const std::string copy = patch.constant(values);
  for (const Work work : {Work::signal, Work::tables, Work::shapes}) {
    for (const onnx::Node& node : span.nodes(work)) {
      for (std::size_t input = 0; input < node.inputs.size(); ++input) {
        if (node.inputs[input] == name) patch.change(node).inputs[input] = copy;
      }
    }
  }
}

void store(const Search& search, const onnx::StoredWeight& stored, const Tensor& values,
           onnx::Patch& patch) {
  if (is_right_elsewhere(search.shop.weights, stored))
    return replace_reads(search.span, stored.name, values, patch);
  patch.stored.merge(onnx::encode_weight(search.span.written, stored, values));
}

Proposal weight_proposal(const std::string& stored, const std::string& name,
                         const std::string& kind) {
  return {Cause::weights, kind, stored, "the values of " + stored, "the reference's " + name};
}

std::vector<const onnx::StoredWeight*> weights_in(const Search& search) {
  const onnx::Graph& graph = search.span.model().graph;
  std::vector<const onnx::StoredWeight*> found;
  for (const onnx::StoredWeight& stored : search.shop.weights.stored()) {
    const onnx::Constant* whole = search.span.written.model().graph.constant(stored.name);
    // The gates of a recurrent layer are seen in another order than they are stored in.
    const bool as_stored =
        stored.quantization ||
        (whole != nullptr && static_cast<const void*>(whole->data.data()) == stored.floats.data);
    if ((graph.constant(stored.name) != nullptr ||
         graph.constant(onnx::stored_name(stored.name)) != nullptr) &&
        element_count(stored.shape) > 1 && as_stored)
      found.push_back(&stored);
  }
  return found;
}

void try_folded(Search& search, const onnx::StoredWeight& stored) {
  for (const Folded& folded : search.facts.folded()) {
    if (folded.weight.shape != stored.shape) continue;
    Proposal proposal = weight_proposal(stored.name, folded.name, "folded weight");
    // A factor on each channel is the norm's doing; wrong weights of a filter would turn it too.
    const Layout plain{{folded.weight.size()}, {1}};
    const WeightRelation relation = relate(WeightMap::views(folded.weight, stored, plain), stored);
    if (relation.faithful() && relation.rescaled() && relation.column_scales.empty())
      proposal.operation = folded.norm;
    store(search, stored, folded.weight, proposal.patch);
    search.offer(proposal);
    for (const onnx::Node& node : search.span.nodes(Work::signal)) {
      if (!contains(stored.readers, node.label()) || !onnx::is_one_of(node, {"Conv", "Gemm"}))
        continue;
      const std::string bias = proposal.patch.constant(folded.bias);
      proposal.patch.change(node).inputs[2] = bias;
      proposal.before += " and its bias";
      search.offer(proposal);
    }
  }
}

// A fused rotation keeps the cosines and sines of every position, where the reference has
// frequencies.
void try_rotary_tables(Search& search, const std::vector<const onnx::StoredWeight*>& stored,
                       const Given& given) {
  Proposal proposal = weight_proposal("the rotary tables", given.name, "rotary tables");
  const Floats frequencies(given.tensor);
  for (const onnx::StoredWeight* table : stored) {
    if (table->shape.size() != 2 || table->shape[1] != frequencies.size() || table->quantization)
      continue;
    const double first = table->at(0);  // 0 for sines, and for cosines their factor
    const auto peer = std::ranges::max(stored, {}, [&](const auto* other) {
      return other->shape == table->shape ? other->at(0) : 0;
    });
    std::vector<float> values(element_count(table->shape));
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      const std::int64_t position = i / frequencies.size();
      const float angle = static_cast<float>(position) * frequencies[i % frequencies.size()];
      values[i] =
          static_cast<float>(peer->at(0)) * (first == 0 ? std::sin(angle) : std::cos(angle));
    }
    store(search, *table, make_tensor(table->shape, std::move(values)), proposal.patch);
    proposal.node = table->name;
  }
  if (proposal.patch.stored.size() == 2) search.offer(proposal);
}

// Positions, masks, indices and windows that an exporter has folded.
void try_tables(Search& search, const Given& given) {
  for (const auto& [name, constant] : search.span.model().graph.constants) {
    const std::optional<Tensor> old = constant.tensor();
    if (!old || is_float(old->dtype) != is_float(given.tensor.dtype) ||
        old->size() != given.tensor.size() ||
        (is_float(old->dtype) &&
         contains(search.shop.weights.stored(), name, &onnx::StoredWeight::name)) ||
        dtype_bytes(old->dtype) == 1 + (old->dtype == DType::boolean ? 1 : 0))
      continue;
    Proposal proposal{Cause::constant, "table", name, "the values of " + name,
                      "the reference's " + given.name};
    replace_reads(search.span, name, converted(reshaped(given.tensor, old->shape), old->dtype),
                  proposal.patch);
    if (!proposal.patch.changes.empty()) search.offer(proposal);
  }
}

void try_layouts(Search& search, const onnx::StoredWeight& stored, const Given& given) {
  std::vector<Layout> layouts = layouts_of(search.shop.weights, stored, given);
  // A square matrix has the right values even where it is the wrong way round.
  if (layouts.empty() && stored.shape.size() == 2 && stored.shape[0] == stored.shape[1])
    layouts = weight_layouts(stored.shape, given.tensor.shape, false);
  for (const Layout& layout : layouts) {
    if (!search.wants("weight")) return;
    const Tensor old = stored.values();
    const Tensor values = layout.scatter(given.tensor, old);
    Proposal proposal = weight_proposal(stored.name, given.name, "weight");
    if (!search.shop.reference.graph().values[given.value].from_weights)
      proposal.cause = Cause::constant;
    if (!identical(values, old)) store(search, stored, values, proposal.patch);
    if (!proposal.patch.stored.empty() || !proposal.patch.changes.empty()) search.offer(proposal);
  }
}

Repair repair_for(const ObservedGraph& observed, const std::string& stored,
                  const std::string& after) {
  return {{.node = stored, .before = "the values of " + stored, .after = after},
          stored + "\n" + after,
          observed.file};
}

Repair gguf_repair(const ObservedGraph& observed, const std::string& stored,
                   const std::string& after, const Tensor& values) {
  Repair repair = repair_for(observed, stored, after);
  repair.weights[stored] = observed.in_stored_order(stored, values);
  return repair;
}

Repair divided(const ObservedGraph& observed, std::span<const onnx::StoredWeight* const> all,
               double by) {
  Repair repair =
      repair_for(observed, all.back()->name, fmt::format("those divided by {:.6g}", by));
  for (const onnx::StoredWeight* stored : all) {
    std::vector<float> values = Floats(stored->values()).copy();
    for (float& value : values) value = static_cast<float>(value / by);
    repair.weights[stored->name] =
        observed.in_stored_order(stored->name, make_tensor(stored->shape, std::move(values)));
  }
  return repair;
}

// Those that scale the value if all are scaled: its biases, and last the weight of its product.
std::vector<const onnx::StoredWeight*> weights_behind(const ObservedGraph& observed,
                                                      const WeightMap& weights,
                                                      const std::string& value) {
  const onnx::Flow flow(observed.structure);
  std::vector<const onnx::StoredWeight*> found;
  for (const onnx::Node* node = flow.producer(value); node != nullptr;
       node = flow.producer(node->input(0))) {
    const auto stored = std::ranges::find_if(weights.stored(), [&](const onnx::StoredWeight& one) {
      return contains(node->inputs, one.name);
    });
    if (stored == weights.stored().end()) {
      if (onnx::is_data_movement(*node)) continue;
      break;
    }
    found.push_back(&*stored);
    if (onnx::is_one_of(*node, {"MatMul", "Mul", "Conv", "Gather"})) return found;
    if (node->op != "Add") break;
  }
  return {};
}

}  // namespace

void try_weights(Search& search) {
  const std::vector<const onnx::StoredWeight*> all = weights_in(search);
  for (const onnx::StoredWeight* stored : all) {
    if (search.wants("folded weight")) try_folded(search, *stored);
  }
  if (!search.wants("weight") && !search.wants("table") && !search.wants("rotary tables")) return;
  for (const Given& given : search.facts.tensors()) {
    if (!is_float(given.tensor.dtype) || given.fixed) try_tables(search, given);
    if (!is_float(given.tensor.dtype)) continue;
    for (const onnx::StoredWeight* stored : all) try_layouts(search, *stored, given);
    if (given.fixed && given.tensor.shape.size() == 1) try_rotary_tables(search, all, given);
  }
}

std::optional<Repair> repair_weight(Reference& reference, const ObservedGraph& observed,
                                    const onnx::Flow& written, const WeightPair& pair) {
  if (pair.piece) return std::nullopt;
  std::vector<float> wanted = Floats(Replay(reference, {}).evaluate(pair.value)).copy();
  // What was folded into it stays.
  const WeightRelation& relation = pair.relation;
  const std::size_t rows = relation.row_scales.size();
  const std::size_t columns = relation.column_scales.size();
  for (std::size_t i = 0; i < wanted.size() && relation.misquantized(); ++i) {
    if (rows > 0) wanted[i] *= relation.row_scales[i / (wanted.size() / rows)];
    if (columns > 0) wanted[i] *= relation.column_scales[i % columns];
  }
  const Value& value = reference.graph().values[pair.value];
  const Tensor values =
      pair.layout.scatter(make_tensor(value.shape, std::move(wanted)), pair.stored->values());
  const std::string after = "the reference's " + value.name + ", in " + pair.stored->precision();
  if (!observed.run_span) return gguf_repair(observed, pair.stored->name, after, values);
  Repair repair = repair_for(observed, pair.stored->name, after);
  repair.patches = {{.stored = onnx::encode_weight(written, *pair.stored, values)}};
  return repair.patches[0].stored.empty() ? std::nullopt : std::optional(repair);
}

std::vector<Repair> guess_weight_repairs(Facts& facts, const ObservedGraph& observed,
                                         const WeightMap& weights, const std::string& end,
                                         const Finding& fault) {
  std::vector<const onnx::StoredWeight*> applied;
  for (const std::string& label : std::views::reverse(fault.site.nodes)) {
    for (const onnx::StoredWeight& stored : weights.stored()) {
      if (contains(stored.readers, label)) add_new(applied, {&stored});
    }
  }
  std::vector<Repair> repairs;
  const auto factor = std::ranges::find(fault.parameters, "factor", &Parameter::name);
  if (fault.cause == Cause::scale && factor != fault.parameters.end()) {
    const auto behind = weights_behind(observed, weights, end);
    if (!behind.empty()) repairs.push_back(divided(observed, behind, factor->values.at(0)));
    for (const onnx::StoredWeight* stored : applied) {
      if (!contains(behind, stored))
        repairs.push_back(divided(observed, {&stored, 1}, factor->values.at(0)));
    }
  }
  // A weight that differs from its own counterpart comes before any other guess.
  for (const bool own : {true, false}) {
    for (const onnx::StoredWeight* stored : applied) {
      for (const Given& given : facts.tensors()) {
        const bool paired = std::ranges::any_of(weights.pairs(), [&](const WeightPair& pair) {
          return pair.stored == stored && pair.value == given.value;
        });
        if (paired != own || !given.fixed || !is_float(given.tensor.dtype)) continue;
        const std::vector<Layout> layouts = layouts_of(weights, *stored, given);
        if (layouts.empty()) continue;
        const Tensor values = layouts[0].scatter(given.tensor, stored->values());
        if (!identical(values, stored->values()))
          repairs.push_back(
              gguf_repair(observed, stored->name,
                          "the reference's " + given.name + ", in " + stored->precision(), values));
      }
    }
  }
  return repairs;
}

}  // namespace driftline
