#include "align/weights.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <set>
#include <tuple>
#include <vector>

#include <array>
#include <utility>
#include "reference/replay.h"
#include "support/lists.h"
#include "support/memory.h"
#include "support/progress.h"

namespace driftline {
namespace {

// A few short rows and columns are enough to tell a weight from any other, even once it has been
// quantized or had its rows or columns rescaled.
constexpr int kLines = 6;
constexpr int kLineLength = 32;

// Output channels by the rest: convolutions lead with theirs, and stacked experts with the expert.
Shape as_matrix(const Shape& shape) {
  const std::int64_t size = element_count(shape);
  Shape sizes = shape;
  std::erase(sizes, 1);
  if (sizes.size() < 2) return {1, size};
  const bool kernel = shape.size() > 3 || (shape.size() == 3 && shape.back() < kLineLength);
  return kernel ? Shape{sizes[0], size / sizes[0]} : Shape{size / sizes.back(), sizes.back()};
}

using Lines = std::vector<std::vector<std::int64_t>>;

// Positions along some rows, then along as many columns.
Lines sample_lines(const Shape& matrix) {
  Lines lines;
  for (const int axis : {0, 1}) {
    for (const std::int64_t line : sample_positions(matrix[axis], kLines)) {
      std::vector<std::int64_t>& positions =
          lines.emplace_back(sample_positions(matrix[1 - axis], kLineLength));
      for (std::int64_t& position : positions)
        position = axis == 0 ? (line * matrix[1]) + position : (position * matrix[1]) + line;
    }
  }
  return lines;
}

struct Likeness {
  double cosine = 0;  // the mean along rows, or along columns if that is higher
  double error = 0;
};

Likeness likeness(const Lines& lines, std::size_t rows, std::span<const float> ref,
                  std::span<const float> got) {
  std::array<double, 2> cosines{};
  std::array<int, 2> counts{};
  double error = 0;
  double norm = 0;
  for (std::size_t line = 0, next = 0; line < lines.size(); ++line) {
    double dot = 0;
    double our_norm = 0;
    double their_norm = 0;
    for (const std::size_t end = next + lines[line].size(); next < end; ++next) {
      dot += static_cast<double>(ref[next]) * got[next];
      our_norm += static_cast<double>(ref[next]) * ref[next];
      their_norm += static_cast<double>(got[next]) * got[next];
    }
    error += our_norm + their_norm - (2 * dot);
    norm += our_norm;
    if (our_norm == 0 || their_norm == 0 || lines[line].size() < 8) continue;
    cosines[line < rows ? 0 : 1] += std::abs(dot) / std::sqrt(our_norm * their_norm);
    ++counts[line < rows ? 0 : 1];
  }
  const double relative = error <= 0 ? 0 : std::sqrt(error / norm);
  return {std::max({cosines[0] / std::max(counts[0], 1), cosines[1] / std::max(counts[1], 1),
                    1 - relative}),
          relative};
}

// A constant that the graph transforms first, as under weight norm, is not the weight that is
// applied.
bool is_ingredient(const onnx::StoredWeight& stored, const Value& weight,
                   const std::vector<WeightPair>& pairs) {
  return weight.producer >= 0 && stored.computed_on &&
         contains(pairs, &stored, &WeightPair::stored);
}

// A matrix may have been rescaled, so its direction counts most. Vectors all point alike.
double score_of(const Likeness& like, bool is_matrix) {
  return is_matrix ? like.cosine - (0.01 * std::min(like.error, 1.0)) : 1 - like.error;
}

// Whether the two agree in every bit. It goes through the stored weight in that one's order, a band
// at a time, so that neither is copied whole and the file's pages can go.
bool is_copy(const Tensor& expected, const onnx::StoredWeight& stored, const Layout& layout) {
  constexpr std::int64_t kBand = 1 << 20;
  const Tensor& floats = stored.floats;
  if (stored.quantization || floats.dtype != expected.dtype || !floats.is_contiguous())
    return false;
  std::vector<int> order(layout.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int axis) { return layout.strides[axis]; });
  const Tensor ref = permuted(reshaped(expected, layout.shape), order);
  const Tensor got = permuted({floats.dtype, layout.shape, layout.strides,
                               floats.data + (layout.offset * dtype_bytes(floats.dtype))},
                              order);
  const std::int64_t lines = ref.shape[0];
  const std::int64_t band = std::max<std::int64_t>(kBand * lines / ref.size(), 64);
  for (std::int64_t line = 0; line < lines; line += band) {
    const Tensor part = sliced(got, 0, line, std::min(band, lines - line));
    if (!identical(sliced(ref, 0, line, part.shape[0]), part)) return false;
    done_reading(memory_of(part));
  }
  return true;
}

// A fused mixture of experts alternates the rows of each expert's gate and up projections, where
// the reference has one half after the other.
std::vector<Layout> alternating_halves(const Shape& stored, const Shape& reference) {
  if (stored.size() != 3 || stored[0] < 2 || stored[1] % 2 != 0) return {};
  const std::int64_t half = stored[1] / 2;
  const std::int64_t width = stored[2];
  std::vector<Layout> layouts;
  if (reference == stored)
    layouts.push_back({{stored[0], 2, half, width}, {2 * half * width, width, 2 * width, 1}});
  if (reference == Shape{stored[0], width, stored[1]})
    layouts.push_back({{stored[0], width, 2, half}, {2 * half * width, 1, width, 2 * width}});
  return layouts;
}

// A wrong step or range is reported from the weights alone, and the replay goes on past it.
bool is_substituted(const WeightPair& pair) {
  return pair.relation.kind == WeightRelation::Kind::rounded || pair.relation.misquantized();
}

// Decoding a vocabulary's table whole takes several times its size in fp32.
std::vector<onnx::StoredWeight> bands_of(const WeightPair& pair, const Shape& shape) {
  const bool plain = pair.layout == Layout{{element_count(shape)}, {1}};
  return plain && pair.stored->shape == shape ? pair.stored->bands()
                                              : std::vector<onnx::StoredWeight>();
}

// Empty unless each band is merely rounded, so that the whole is.
std::optional<WeightRelation> relate_bands(const Tensor& expected, const WeightPair& pair) {
  WeightRelation whole{WeightRelation::Kind::rounded};
  double norm = 0;
  std::int64_t row = 0;
  for (const onnx::StoredWeight& band : bands_of(pair, expected.shape)) {
    const WeightViews views = WeightMap::views(sliced(expected, 0, row, band.shape[0]), band,
                                               {{element_count(band.shape)}, {1}});
    const WeightRelation part = relate(views, band);
    if (part.kind != whole.kind || part.rescaled()) return std::nullopt;
    whole.error += part.error * part.error * part.squares;
    whole.needed += part.needed * part.needed * part.squares;
    norm += part.squares;
    row += band.shape[0];
  }
  if (!(norm > 0)) return std::nullopt;
  whole.error = std::sqrt(whole.error / norm);
  whole.needed = std::sqrt(whole.needed / norm);
  return whole;
}

WeightRelation relate_pair(const Tensor& expected, const WeightPair& pair) {
  if (is_copy(expected, *pair.stored, pair.layout)) return {WeightRelation::Kind::same};
  if (const auto by_bands = relate_bands(expected, pair)) return *by_bands;
  return relate(WeightMap::views(expected, *pair.stored, pair.layout), *pair.stored);
}

Tensor rounded_values(const WeightPair& pair, const Shape& shape, Arena& arena) {
  if (const auto bands = bands_of(pair, shape); !bands.empty() && !pair.relation.rescaled()) {
    auto [whole, to] = arena.allocate(DType::f32, shape);
    for (const onnx::StoredWeight& band : bands) {
      const Tensor values = band.values();
      to = std::copy_n(values.data, values.bytes(), to);
    }
    return whole;
  }
  const Tensor values = pair.layout.apply(pair.stored->values(), as_matrix(shape));
  return reshaped(pair.relation.unscaled({.values = values}), shape);
}

// Whether it is a recurrent layer's matrix that the candidate has with its gates in a wrong order.
// That is the same checkpoint, and the replay finds the fault.
bool has_gates_misplaced(Reference& reference, ValueId value,
                         const std::vector<onnx::StoredWeight>& stored) {
  const ReferenceGraph& graph = reference.graph();
  const Value& weight = graph.values[value];
  std::int64_t gates = 0;
  for (const int index : weight.consumers) {
    if (graph.operations[index].is({"lstm"})) gates = 4;
    if (graph.operations[index].is({"gru"})) gates = 3;
  }
  if (gates == 0 || weight.shape.size() != 2) return false;
  const Tensor expected = Replay(reference, {}).evaluate(value);
  const std::int64_t size = expected.size() / gates;
  const Lines lines{sample_positions(size, kLines * kLineLength)};
  const auto sample = [&](const auto& source, std::int64_t gate) {
    std::vector<float> found;
    for (const std::int64_t position : lines[0])
      found.push_back(static_cast<float>(source.at((gate * size) + position)));
    return found;
  };
  return std::ranges::any_of(stored, [&](const onnx::StoredWeight& other) {
    std::int64_t held = 0;
    for (std::int64_t gate = 0; other.shape == weight.shape && gate < gates; ++gate) {
      bool alike = false;
      for (std::int64_t place = 0; place < gates; ++place)
        alike |= 1 - likeness(lines, 1, sample(expected, gate), sample(other, place)).error >
                 kAlikeWeights;
      held += alike ? 1 : 0;
    }
    return held == gates;
  });
}

}  // namespace

std::vector<Layout> weight_layouts(const Shape& stored, const Shape& reference, bool parts) {
  if (!parts) {
    std::vector<Layout> layouts = rearrangements(stored, reference);
    append(layouts, alternating_halves(stored, reference));
    return layouts;
  }
  if (stored.size() != reference.size() || stored.size() > 2) return {};
  if (stored.size() < 2) return slices(stored, reference);
  std::vector<Layout> layouts;
  for (const bool flip : {false, true}) {
    const Shape sizes = flip ? Shape{stored[1], stored[0]} : stored;
    const Shape strides = flip ? Shape{1, stored[1]} : Shape{stored[1], 1};
    for (const int axis : {0, 1}) {
      if (sizes[1 - axis] != reference[1 - axis]) continue;
      for (const Layout& part : slices({sizes[axis]}, {reference[axis]}))
        layouts.push_back({reference, strides, part.offset * strides[axis]});
    }
  }
  return layouts;
}

// Each stored weight's samples, by layout and matrix shape: layers share shapes, so they repeat.
struct WeightMap::Samples
    : std::map<std::tuple<const onnx::StoredWeight*, Layout, Shape>, std::vector<float>> {};

WeightMap::WeightMap(Reference& reference, const onnx::Model& model,
                     const std::vector<onnx::StoredWeight>& stored,
                     const std::vector<ValueId>& values, Pairings* known)
    : reference_(reference), stored_(stored) {
  Pairings now;
  for (const onnx::StoredWeight& weight : stored)
    now.stored.emplace_back(weight.name, weight.shape, weight.lookup);
  if (known != nullptr && known->stored == now.stored) now.found = std::move(known->found);
  Samples samples;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Value& described = reference.graph().values[values[i]];
    if (!is_float(described.dtype) || element_count(described.shape) < 2) continue;
    const bool lasts = described.kind == Value::Kind::weight;
    if (const auto earlier = now.found.find(described.name); lasts && earlier != now.found.end()) {
      add(values[i], earlier->second);
      continue;
    }
    show_progress("matching weights", static_cast<double>(i) / static_cast<double>(values.size()));
    const Tensor expected = Replay(reference_, {}).evaluate(values[i]);
    Found found = pair_up(values[i], expected, samples);
    if (found.empty()) found = pair_pieces(values[i], expected, samples);
    add(values[i], found);
    if (lasts) now.found[described.name] = found;
    model.evict();
  }
  if (known != nullptr) *known = std::move(now);
}

void WeightMap::add(ValueId value, const Found& found) {
  bool explained = false;
  for (const auto& [place, pair] : found) {
    explained |= pair.relation.kind != WeightRelation::Kind::different;
    by_value_.emplace(value, pairs_.size());
    pairs_.push_back({value, &stored_[place], pair.layout, pair.relation, pair.piece});
  }
  const Value& described = reference_.graph().values[value];
  if (as_matrix(described.shape)[0] == 1 || described.kind != Value::Kind::weight) return;
  ++matrix_count_;
  if (!explained && !has_gates_misplaced(reference_, value, stored_)) unexplained_.push_back(value);
}

// Stored weights that, side by side along one of its last two axes, make up the whole matrix.
WeightMap::Found WeightMap::pair_pieces(ValueId value, const Tensor& expected, Samples& samples) {
  const std::size_t rank = expected.shape.size();
  if (rank < 2 || rank > 3 || as_matrix(expected.shape)[0] == 1) return {};
  for (const std::size_t axis : {rank - 2, rank - 1}) {
    const std::int64_t whole = expected.shape[axis];
    const std::int64_t line = expected.size() / whole;
    std::set<std::int64_t> lengths;
    for (const onnx::StoredWeight& stored : stored_) {
      const std::int64_t size = element_count(stored.shape);
      if (stored.shape.size() > 1 && size % line == 0 && size / line >= kLines)
        lengths.insert(size / line);
    }
    Found pieces;
    std::int64_t start = 0;
    const auto take = [&](std::int64_t length) {
      if (length == whole || start + length > whole) return false;
      Found found = pair_up(value, sliced(expected, axis, start, length), samples);
      if (found.size() != 1) return false;
      found[0].second.piece = {axis, std::exchange(start, start + length), length};
      pieces.push_back(std::move(found[0]));
      return true;
    };
    while (start < whole && std::any_of(lengths.rbegin(), lengths.rend(), take)) {
    }
    if (start == whole) return pieces;
  }
  return {};
}

WeightMap::Found WeightMap::pair_up(ValueId value, const Tensor& expected, Samples& samples) {
  const Value& described = reference_.graph().values[value];
  const Shape matrix = as_matrix(expected.shape);
  const bool is_matrix = matrix[0] > 1;
  const Lines lines = sample_lines(matrix);
  const auto sample = [&](const auto& at) {
    std::vector<float> found;
    for (const auto& line : lines) {
      for (const std::int64_t position : line) found.push_back(static_cast<float>(at(position)));
    }
    return found;
  };
  const std::vector<float> ref =
      sample([&](std::int64_t position) { return expected.at(position); });
  const auto sample_stored = [&](const onnx::StoredWeight& stored, const Layout& layout) {
    auto found =
        sample([&](std::int64_t position) { return stored.at(layout.position(position)); });
    if (memory_limit() > 0) evict_mapped_files();  // each sample maps the pages around it
    return found;
  };

  // A tied weight is stored once as a table and once for a matmul, perhaps rounded differently.
  std::map<bool, std::pair<double, WeightPair>> best;
  for (const bool parts : {false, true}) {
    for (const onnx::StoredWeight& stored : stored_) {
      if (is_ingredient(stored, described, pairs_)) continue;
      for (const Layout& layout : weight_layouts(stored.shape, expected.shape, parts)) {
        auto [got, fresh] = samples.try_emplace({&stored, layout, matrix});
        if (fresh) got->second = sample_stored(stored, layout);
        const Likeness like =
            likeness(lines, std::min<std::int64_t>(matrix[0], kLines), ref, got->second);
        const double score = score_of(like, is_matrix);
        if (score > kAlikeWeights && score > best[stored.lookup].first)
          best[stored.lookup] = {score, {value, &stored, layout}};
      }
    }
    if (std::ranges::any_of(best, [](const auto& item) { return item.second.first > 0.97; })) break;
  }
  Found found;
  for (auto& [lookup, scored] : best) {
    WeightPair& pair = scored.second;
    pair.relation = relate_pair(expected, pair);
    // Vectors such as norm gains all look alike, so only a faithful copy is the same vector.
    if (pair.relation.faithful() || is_matrix)
      found.emplace_back(pair.stored - stored_.data(), std::move(pair));
  }
  return found;
}

WeightViews WeightMap::views(const Tensor& expected, const onnx::StoredWeight& stored,
                             const Layout& layout) {
  const Shape matrix = as_matrix(expected.shape);
  WeightViews result{reshaped(converted(expected, DType::f32), matrix),
                     layout.apply(stored.values(), matrix)};
  if (stored.quantization) result.groups = layout.apply(stored.groups(), matrix);
  return result;
}

std::optional<Tensor> WeightMap::substitute_pieces(ValueId value) {
  const auto [first, end] = by_value_.equal_range(value);
  const auto is_given = [&](const auto& entry) { return is_substituted(pairs_[entry.second]); };
  if (std::none_of(first, end, is_given)) return std::nullopt;
  const auto [cached, fresh] = substitutes_.try_emplace(&pairs_[first->second]);
  if (!fresh) return cached->second;
  const Shape& shape = reference_.graph().values[value].shape;
  std::vector<float> whole = Floats(Replay(reference_, {}).evaluate(value)).copy();
  for (auto entry = first; entry != end; ++entry) {
    const WeightPair& pair = pairs_[entry->second];
    if (!is_substituted(pair) || !pair.piece) continue;
    const auto [axis, start, length] = *pair.piece;
    Shape own = shape;
    own[axis] = length;
    const Floats values(rounded_values(pair, own, reference_.arena()));
    const std::int64_t stride = row_major_strides(shape)[axis];
    for (std::int64_t run = 0; run * length * stride < values.size(); ++run) {
      std::copy_n(values.begin() + (run * length * stride), length * stride,
                  whole.begin() + (((run * shape[axis]) + start) * stride));
    }
  }
  return cached->second = make_tensor(shape, std::move(whole));
}

std::optional<Tensor> WeightMap::substitute(ValueId value, const Operation& reader) {
  const WeightPair* chosen = nullptr;
  for (auto [entry, end] = by_value_.equal_range(value); entry != end; ++entry) {
    const WeightPair& pair = pairs_[entry->second];
    if (chosen == nullptr || pair.stored->lookup == reader.is({"embedding"})) chosen = &pair;
  }
  if (chosen != nullptr && chosen->piece) return substitute_pieces(value);
  if (chosen == nullptr || !is_substituted(*chosen)) return std::nullopt;
  const auto [cached, fresh] = substitutes_.try_emplace(chosen);
  if (fresh)
    cached->second =
        rounded_values(*chosen, reference_.graph().values[value].shape, reference_.arena());
  return cached->second;
}

void WeightMap::lend_substitutes() {
  for (const WeightPair& pair : pairs_) {
    const bool both = by_value_.count(pair.value) == 1;
    const Operation reader{.name = pair.stored->lookup ? "embedding" : ""};
    if (reference_.graph().producer(pair.value) != nullptr) continue;
    if (const auto rounded = substitute(pair.value, reader))
      reference_.adopt(pair.value, both ? std::nullopt : std::optional(pair.stored->lookup),
                       *rounded);
    forget_substitutes();
  }
}

double WeightMap::uncertainty(const onnx::StoredWeight& stored, double narrow_step) const {
  std::int64_t covered = 0;
  double worst = 0;
  std::set<std::int64_t> offsets;
  for (const WeightPair& pair : pairs_) {
    if (pair.stored != &stored || pair.relation.kind == WeightRelation::Kind::different ||
        !offsets.insert(pair.layout.offset).second)
      continue;
    covered += element_count(pair.layout.shape);
    if (pair.relation.kind == WeightRelation::Kind::rounded)
      worst = std::max(worst, pair.relation.uncertainty);
  }
  return covered >= element_count(stored.shape) ? worst : own_uncertainty(stored, narrow_step);
}

std::optional<Finding> doubt_checkpoint(const ReferenceGraph& graph, const WeightMap& weights) {
  const std::int64_t lacking = std::ssize(weights.unexplained());
  if (2 * lacking <= weights.matrix_count()) return std::nullopt;
  Finding doubt = stopping_doubt(Cause::another_model,
                                 fmt::format("the candidate is another model or checkpoint: it "
                                             "lacks {} of the reference's {} weight matrices",
                                             lacking, weights.matrix_count()));
  doubt.explanation = "check the reference's name and --revision against what was exported";
  for (const ValueId value : weights.unexplained())
    doubt.site.nodes.push_back(graph.values[value].name);
  return doubt;
}

std::optional<Finding> doubt_any_weight(Reference& reference, const onnx::Model& model,
                                        const std::vector<onnx::StoredWeight>& stored) {
  const ReferenceGraph& graph = reference.graph();
  std::vector<ValueId> matrices;
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    if (graph.values[value].kind == Value::Kind::weight && graph.values[value].shape.size() >= 2)
      matrices.push_back(value);
  }
  const WeightMap weights(reference, model, stored, matrices);
  if (std::ssize(weights.unexplained()) < weights.matrix_count()) return std::nullopt;
  return doubt_checkpoint(graph, weights);
}

}  // namespace driftline
