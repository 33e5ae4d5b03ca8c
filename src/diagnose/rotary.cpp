#include "diagnose/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace driftline {
namespace {

double wrapped(double angle) { return std::remainder(angle, 2 * std::numbers::pi); }

// The token axis is the table's last long one before the channels.
std::int64_t token_count(const Shape& shape) {
  const auto found =
      std::find_if(shape.rbegin() + 1, shape.rend(), [](std::int64_t size) { return size > 1; });
  return found == shape.rend() ? 1 : *found;
}

// The angles that a table of cosines was computed from; empty if it is stored or looked up.
std::optional<Floats> angles_behind(Inquiry& inquiry, ValueId cosines) {
  const Operation* maker = inquiry.graph.producer(cosines);
  while (maker != nullptr && !maker->is({"cos"}) && maker->inputs.size() == 1)
    maker = inquiry.graph.producer(maker->inputs[0]);
  if (maker == nullptr || !maker->is({"cos"})) return std::nullopt;
  return Floats(inquiry.value(maker->inputs[0]));
}

}  // namespace

// A single token shows no step from one position to the next. Its fastest angle is its position.
bool Rotaries::read_single_token(Table& table, const std::optional<Floats>& angles) {
  const std::int64_t width = table.shape.back();
  if (!angles || angles->size() != std::ssize(table.angles)) return false;
  table.neighbours = (*angles)[0] == (*angles)[1];
  for (std::int64_t i = 0; i < angles->size(); ++i) {
    const std::int64_t column = i % width;
    const double position = std::max<double>((*angles)[i - column], 1);
    const auto pair = static_cast<double>(table.neighbours ? column / 2 : column % (width / 2));
    table.turns.push_back({position, (*angles)[i] / position, std::llround(position), i / width,
                           2 * pair / static_cast<double>(width)});
  }
  return true;
}

Rotaries::Rotaries(Inquiry& inquiry, bool undoing) : graph_(inquiry.graph) {
  for (const Rotation& site : inquiry.patterns.rotations) {
    if (!inquiry.involves(site.out) || inquiry.makes(site.out) == undoing) continue;
    const Tensor cosines = inquiry.value(site.cos);
    const Floats cos(cosines);
    const Floats sin(inquiry.value(site.sin));
    Table table{inquiry.value(undoing ? site.out : site.in), cosines.shape};
    const std::int64_t width = table.shape.empty() ? 0 : table.shape.back();
    if (width < 4 || width % 2 != 0 || width != table.in.shape.back() || sin.size() != cos.size())
      continue;
    for (std::int64_t i = 0; i < cos.size(); ++i)
      table.angles.push_back(std::atan2(sin[i], cos[i]));
    table.amplitude = std::hypot(cos[0], sin[0]);
    if (inquiry.graph.step > 0 && read_single_token(table, angles_behind(inquiry, site.cos))) {
      sites_.push_back(site);
      tables_.push_back(std::move(table));
      continue;
    }
    if (cos.size() < 2 * width) continue;
    // Frequencies come from the first two tokens whose positions differ by one.
    std::int64_t row = 1;
    while ((row + 1) * width < cos.size() &&
           table.angles[row * width] == table.angles[(row - 1) * width])
      ++row;
    const auto frequency = [&](std::int64_t column) {
      return wrapped(table.angles[(row * width) + column] -
                     table.angles[((row - 1) * width) + column]);
    };
    table.neighbours = frequency(0) == frequency(1);
    for (std::int64_t i = 0; i < cos.size(); ++i) {
      const std::int64_t column = i % width;
      const double position =
          std::round(table.angles[i - column + width - 1] / frequency(width - 1));
      const auto pair = static_cast<double>(table.neighbours ? column / 2 : column % (width / 2));
      table.turns.push_back({position, frequency(column), i / width % token_count(table.shape),
                             i / width, 2 * pair / static_cast<double>(width)});
    }
    sites_.push_back(site);
    tables_.push_back(std::move(table));
  }
}

double Rotaries::base() const {
  const Turn& second = tables_[0].turns[tables_[0].neighbours ? 2 : 1];
  return std::pow(second.frequency / tables_[0].turns[0].frequency, -1 / second.pair);
}

double Rotaries::amplitude() const { return tables_[0].amplitude; }

Change Rotaries::apply(const RotaryVariant& variant, int only) const {
  const double direction = variant.backwards ? -1 : 1;
  Change change;
  for (int site = 0; site < std::ssize(sites_); ++site) {
    if (only >= 0 && site != only) continue;
    const Table& table = tables_[site];
    const std::int64_t width = table.shape.back();
    const std::int64_t half = width / 2 / variant.part;
    std::vector<std::pair<double, double>> turned;
    for (std::size_t i = 0; i < table.angles.size(); ++i) {
      const double angle = (direction * table.angles[i]) + variant.extra_angle(table.turns[i]);
      turned.emplace_back(std::cos(angle) * table.amplitude * variant.amplitude,
                          std::sin(angle) * table.amplitude * variant.amplitude);
    }
    const std::vector<Layout> spread = broadcasts(table.shape, table.in.shape);
    const bool neighbours = table.neighbours != variant.other_pairing;
    const Floats in(table.in);
    std::vector<float> out = in.copy();
    for (std::int64_t start = 0; start < in.size(); start += width) {
      const std::int64_t row = spread.empty() ? start : spread[0].position(start);
      for (std::int64_t pair = 0; pair < half; ++pair) {
        const std::int64_t first = neighbours ? 2 * pair : pair;
        const std::int64_t second = neighbours ? first + 1 : first + half;
        const std::int64_t expected = (table.neighbours ? 2 * pair : pair) * variant.part;
        const auto [cos_first, sin_first] =
            turned.at(row + (variant.same_table ? first : expected));
        const auto [cos_second, sin_second] =
            turned.at(row + (variant.same_table ? second : expected));
        out[start + first] =
            static_cast<float>((in[start + first] * cos_first) - (in[start + second] * sin_first));
        out[start + second] = static_cast<float>((in[start + second] * cos_second) +
                                                 (in[start + first] * sin_second));
      }
    }
    change.values[sites_[site].out] = make_tensor(table.in.shape, std::move(out));
  }
  return change;
}

bool Rotaries::propose(const Propose& propose, const RotaryVariant& variant,
                       Hypothesis described) const {
  // The candidate rounds its own angles, which grow with the position.
  described.uncertainty = 2 * kFloatStep * static_cast<double>(tables_[0].turns.back().token + 9);
  described.ops = {"RotaryEmbedding", "GroupQueryAttention", "Mul"};
  for (int only = -1; only < (sites_.size() > 1 ? std::ssize(sites_) : 0); ++only) {
    described.change = apply(variant, only);
    described.operation = graph_.values[sites_[std::max(only, 0)].out].producer;
    if (!variant.other_pairing && !variant.backwards && variant.part == 1)
      described.table = sites_[0].cos;
    if (propose(described)) return true;
  }
  return false;
}

}  // namespace driftline
