#include "trace/ranks.h"

#include <algorithm>
#include <cmath>

namespace driftline {
namespace {

constexpr double kSameValues = 0.02;
constexpr std::int64_t kMostQueriesPerKey = 32;

std::int64_t run_length(const Joining& joining) {
  std::int64_t length = 0;
  for (const Joining::Piece& piece : joining.pieces) length += piece.length;
  return length;
}

// Whether two ranks hold the same values in those columns.
using Same = std::function<bool(int rank, std::int64_t start, std::int64_t length)>;

// Key and value heads are copied to neighbouring ranks when there are fewer heads than ranks.
void add_pieces(Joining& joining, std::int64_t start, std::int64_t length, const Same& same) {
  int copies = 1;
  while (copies < joining.ranks && same(copies, start, length)) ++copies;
  if (joining.ranks % copies != 0) copies = 1;
  for (int rank = 0; rank < joining.ranks; rank += copies)
    joining.pieces.push_back({rank, start, length});
}

Joining fused(const Shape& shape, int ranks, const Shape& widths, const Same& same) {
  Joining joining{Joining::Kind::split, ranks, shape, shape.back()};
  std::int64_t start = 0;
  for (const std::int64_t width : widths) {
    const std::int64_t before = run_length(joining);
    add_pieces(joining, start, width, same);
    if (widths.size() > 1) joining.parts.push_back(run_length(joining) - before);
    start += width;
  }
  joining.shape.back() = run_length(joining);
  return joining;
}

}  // namespace

Joining::Place Joining::locate(std::int64_t position) const {
  const std::int64_t length = run_length(*this);
  std::int64_t within = position % length;
  auto piece = pieces.begin();
  for (; within >= piece->length; ++piece) within -= piece->length;
  return {piece->rank, (position / length * block) + piece->offset + within};
}

double Joining::at(std::int64_t position, const RankElement& element) const {
  const Place place = locate(position);
  double value = element(place.rank, place.position);
  for (int rank = 1; kind == Kind::sum && rank < ranks; ++rank)
    value += element(rank, place.position);
  return value;
}

std::vector<float> Joining::apply(std::span<const std::vector<float>> tensors, int copy) const {
  std::vector<float> joined;
  joined.reserve(element_count(shape));
  for (std::int64_t start = 0; start < std::ssize(tensors[copy]); start += block) {
    for (const Piece& piece : pieces) {
      const auto from = [&](int rank) { return tensors[rank].begin() + start + piece.offset; };
      const auto first = from(kind == Kind::copies ? copy : piece.rank);
      const auto to = joined.insert(joined.end(), first, first + piece.length);
      for (int rank = 1; kind == Kind::sum && rank < ranks; ++rank)
        std::transform(to, joined.end(), from(rank), to, std::plus<>());
    }
  }
  return joined;
}

Joining Joining::columns(std::int64_t start, std::int64_t length) const {
  Joining part{kind, ranks, shape, block};
  part.shape.back() = length;
  std::int64_t at = 0;
  for (const Piece& piece : pieces) {
    const std::int64_t first = std::max(start, at);
    const std::int64_t end = std::min(start + length, at + piece.length);
    if (first < end) part.pieces.push_back({piece.rank, piece.offset + first - at, end - first});
    at += piece.length;
  }
  return part;
}

std::vector<Joining> joinings(const Shape& shape, int ranks, std::size_t first_axis,
                              std::span<const std::int64_t> positions, const RankElement& element) {
  const std::int64_t width = shape.empty() ? 1 : shape.back();
  const Same same = [&](int rank, std::int64_t start, std::int64_t length) {
    std::vector<float> first;
    std::vector<float> other;
    for (const std::int64_t position : positions) {
      const std::int64_t moved = position - (position % width) + start + (position % length);
      first.push_back(static_cast<float>(element(0, moved)));
      other.push_back(static_cast<float>(element(rank, moved)));
    }
    return first == other || sample_distance(first, other) < kSameValues;
  };
  const Joining copies{Joining::Kind::copies, ranks, shape, width, {{0, 0, width}}};
  bool alike = true;
  for (int rank = 1; alike && rank < ranks; ++rank) alike = same(rank, 0, width);
  if (alike) return {copies};

  std::vector<Joining> found{copies, copies};
  found[0].kind = Joining::Kind::sum;
  if (shape.empty()) return found;
  found.push_back(fused(shape, ranks, {width}, same));
  if (width % 2 == 0) found.push_back(fused(shape, ranks, {width / 2, width / 2}, same));
  for (std::int64_t queries = 1; queries <= kMostQueriesPerKey; ++queries) {
    const std::int64_t keys = width / (queries + 2);
    if (keys * (queries + 2) == width && keys % 2 == 0)
      found.push_back(fused(shape, ranks, {queries * keys, keys, keys}, same));
  }
  for (std::size_t axis = shape.size() - 1; axis-- > first_axis;) {
    Joining& split = found.emplace_back(Joining{Joining::Kind::split, ranks, shape});
    split.block = row_major_strides(shape)[axis] * shape[axis];
    split.shape[axis] *= ranks;
    for (int rank = 0; rank < ranks; ++rank) split.pieces.push_back({rank, 0, split.block});
  }
  return found;
}

double sample_distance(std::span<const float> a, std::span<const float> b) {
  constexpr float kMasked = -5e3F;
  double difference = 0;
  double size = 0;
  float least = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    difference += std::abs(a[i] - b[i]);
    size += (std::abs(a[i]) + std::abs(b[i])) / 2;
    least = std::min(least, a[i]);
  }
  // Placing a dump takes millions of these, and nearly all have no mask or infinity.
  if (least >= kMasked && std::isfinite(difference)) return size > 0 ? difference / size : 2;
  difference = size = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const auto [low, high] = std::minmax(a[i], b[i]);
    if (std::isinf(low) && std::isfinite(high) && high >= kMasked) {  // masked on one side only
      difference += std::abs(high);
      size += std::abs(high);
    }
    if (!std::isfinite(a[i] - b[i]) || high < kMasked) continue;
    difference += std::abs(a[i] - b[i]);
    size += (std::abs(a[i]) + std::abs(b[i])) / 2;
  }
  return size > 0 ? difference / size : 2;
}

}  // namespace driftline
