// position: tokens are given other positions, in a learned table or a rotary one.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "diagnose/rotary.h"
#include "support/lists.h"

namespace driftline {
namespace {

struct Numbering {
  std::string summary;
  std::function<double(double position, std::int64_t token)> position;
  std::vector<Parameter> parameters;
};

std::vector<Numbering> numberings() {
  std::vector<Numbering> found;
  for (const double shift : {1, -1, 2, -2, 3, 4}) {
    found.push_back({fmt::format("positions are shifted by {:+g}", shift),
                     [shift](double position, auto) { return position + shift; },
                     {{"shift", {shift}}}});
  }
  found.push_back({"every token has position 0", [](double, auto) { return 0.0; }});
  found.push_back({"positions count padding, or lack their offset",
                   [](double, auto token) { return static_cast<double>(token); }});
  return found;
}

bool try_rotary(Inquiry& inquiry, const Propose& propose) {
  const Rotaries rotaries(inquiry);
  if (rotaries.empty()) return false;
  const auto attempt = [&](const auto& position, const std::string& summary,
                           const std::vector<Parameter>& parameters) {
    const RotaryVariant variant{
        [&](const Turn& turn) { return (position(turn) - turn.position) * turn.frequency; }};
    return rotaries.propose(propose, variant,
                            {.summary = summary,
                             .explanation = "those positions give the candidate's rotations",
                             .repair = "those positions",
                             .parameters = parameters});
  };
  for (const Numbering& numbering : numberings()) {
    // Position 0 for all is no rotation at all, which is the rope cause's to name.
    const auto position = [&](const Turn& turn) {
      return numbering.position(turn.position, turn.token);
    };
    if (numbering.position(7, 7) != 0 && attempt(position, numbering.summary, numbering.parameters))
      return true;
  }
  // The candidate's table of sines shows its positions in its slowest channel.
  const std::int64_t width = rotaries.shape().back();
  for (const Inquiry::Operand& operand : inquiry.candidate_operands(rotaries.shape())) {
    std::vector<double> positions;
    for (std::int64_t i = width - 1; i < operand.tensor.size(); i += width) {
      positions.push_back(
          std::round(std::asin(operand.tensor.at(i) / rotaries.amplitude()) / rotaries.slowest()));
    }
    // Positions that are all multiples of one number are a stretch, which is the rope cause's too.
    const bool counted = std::ranges::adjacent_find(positions, [](double a, double b) {
                           return b == a + 1;
                         }) != positions.end();
    const auto position = [&](const Turn& turn) {
      return positions[turn.row % std::ssize(positions)];
    };
    if (counted && attempt(position, "tokens have wrong positions", {{"positions", positions}}))
      return true;
  }
  return false;
}

// A table read at indices that are not token ids.
bool try_table(Inquiry& inquiry, const Propose& propose, int index) {
  const Operation& lookup = inquiry.operation(index);
  const ValueId indices = lookup.value("indices").value_or(-1);
  const ValueId result = lookup.outputs[0];
  const bool positional =
      lookup.module.find("pos") != std::string::npos || lookup.module.ends_with("wpe");
  if (!lookup.is({"embedding"}) || (inquiry.graph.is_activation(result) && !positional))
    return false;
  const auto hypothesis = [&](Change change, const std::string& summary,
                              const std::string& explanation, const std::string& repair) {
    return Hypothesis{.change = std::move(change),
                      .summary = summary,
                      .explanation = explanation,
                      .repair = repair,
                      .operation = inquiry.graph.is_activation(result) ? index : -1,
                      .ops = {"Gather", "Add"},
                      .table = result};
  };
  const Tensor expected = inquiry.value(indices);
  for (const Numbering& numbering : numberings()) {
    std::vector<double> positions;
    for (std::int64_t i = 0; i < expected.size(); ++i)
      positions.push_back(
          std::max(numbering.position(expected.at(i), i % expected.shape.back()), 0.0));
    Hypothesis moved = hypothesis(
        Change().with(indices, make_tensor(expected.dtype, expected.shape, positions)),
        numbering.summary, "those rows of the position table give the candidate's values",
        "those positions");
    moved.parameters = numbering.parameters;
    if (propose(moved)) return true;
  }
  for (const Inquiry::Operand& operand : inquiry.candidate_operands(expected.shape)) {
    if (!is_float(operand.tensor.dtype) &&
        propose(hypothesis(Change().with(indices, operand.tensor), "tokens have wrong positions",
                           "the position table is read at other rows",
                           "the candidate's positions"))) {
      return true;
    }
  }
  return false;
}

// A table of positions that is added whole, or after a lookup that the exporter folded away.
bool try_position_table(Inquiry& inquiry, const Propose& propose, int index) {
  const Operation& sum = inquiry.operation(index);
  if (!sum.is({"add"})) return false;
  for (const ValueId input : sum.inputs) {
    const Value& table = inquiry.graph.values[input];
    const auto long_axes =
        std::ranges::count_if(table.shape, [](std::int64_t size) { return size > 1; });
    if (inquiry.graph.is_activation(input) || long_axes < 2 ||
        (table.feeds_softmax && !table.from_weights))
      continue;
    const auto hypothesis = [&](Change change, const char* summary, const char* explanation,
                                const char* repair) {
      return Hypothesis{.change = std::move(change),
                        .summary = summary,
                        .explanation = explanation,
                        .repair = repair,
                        .operation = index,
                        .ops = {"Add"},
                        .table = input};
    };
    if (propose(hypothesis(inquiry.filled(input, 0), "the position embedding is missing",
                           "the error is exactly that table", "the table left out")))
      return true;
    // The candidate's table counts only if its rows are the reference's, in other places.
    const Floats rows(inquiry.value(input));
    const std::set<float> known(rows.begin(), rows.end());
    for (const Inquiry::Operand& operand : inquiry.candidate_operands(table.shape)) {
      const Floats got(operand.tensor);
      const bool moved =
          std::ranges::count_if(got, [&](float value) { return known.contains(value); }) >
              got.size() * 3 / 4 &&
          std::inner_product(got.begin(), got.end(), rows.begin(), std::int64_t{0}, std::plus<>(),
                             std::equal_to<>()) < got.size() * 3 / 4;
      if (moved &&
          propose(hypothesis(Change().with(input, operand.tensor),
                             "tokens get the embeddings of other positions",
                             "the candidate's table has the reference's values in other places",
                             "the candidate's table"))) {
        return true;
      }
    }
  }
  return false;
}

// The integers in the span that number this pass's tokens: positions, and what they are made from.
std::vector<ValueId> token_numbers(Inquiry& inquiry) {
  constexpr std::size_t kMost = 8;
  std::vector<ValueId> found;
  for (const int index : inquiry.found.operations) {
    for (const ValueId input : inquiry.operation(index).inputs) {
      const Value& value = inquiry.graph.values[input];
      const Operation* maker = inquiry.graph.producer(input);
      const bool numbers = maker != nullptr ? maker->is({"arange", "add", "sub", "cumsum"})
                                            : value.name.find("position") != std::string::npos;
      if (numbers && value.dtype == DType::i64 && !value.shape.empty() && found.size() < kMost &&
          !contains(found, input))
        found.push_back(input);
    }
  }
  return found;
}

// One token's row of a table shows no frequencies, so a decode step changes the positions
// themselves.
bool try_step(Inquiry& inquiry, const Propose& propose) {
  const double step = inquiry.graph.step;
  const auto shifted = [](const std::string& summary, double shift) -> Numbering {
    return {summary,
            [shift](double position, auto) { return std::max(position + shift, 0.0); },
            {{"shift", {shift}}}};
  };
  std::vector<Numbering> ways{shifted("positions do not advance", -step),
                              {"positions start again from 0 at each step",
                               [](double, auto token) { return static_cast<double>(token); }}};
  if (step > 1) ways.push_back(shifted("positions do not advance", 1 - step));
  for (const double shift : {1, -1, 2, -2})
    ways.push_back(shifted(fmt::format("positions are shifted by {:+g}", shift), shift));
  Hypothesis moved{.explanation = "those positions give the candidate's values",
                   .repair = "those positions",
                   .ops = {"RotaryEmbedding", "GroupQueryAttention", "Gather", "Mul", "Add"}};
  for (const int index : inquiry.found.operations) {
    if (inquiry.operation(index).is({"embedding"}))
      moved.table = inquiry.operation(index).outputs[0];
  }
  for (const Rotation& site : inquiry.patterns.rotations) {
    if (!inquiry.makes(site.out)) continue;
    moved.table = site.cos;
    moved.operation = inquiry.graph.values[site.out].producer;
  }
  for (const ValueId numbers : token_numbers(inquiry)) {
    const Tensor expected = inquiry.value(numbers);
    const auto offer = [&](const Numbering& way) {
      std::vector<double> positions;
      for (std::int64_t i = 0; i < expected.size(); ++i)
        positions.push_back(way.position(expected.at(i), i % expected.shape.back()));
      moved.change = Change().with(numbers, make_tensor(expected.dtype, expected.shape, positions));
      moved.summary = way.summary;
      moved.parameters = way.parameters;
      return propose(moved);
    };
    if (std::ranges::any_of(ways, offer)) return true;
    for (const auto& [name, mask] : inquiry.graph.masks) {
      const auto first = static_cast<double>(mask.shape[1] - expected.shape.back());
      if (offer({"positions count padding",
                 [&](double, auto token) { return first + static_cast<double>(token); }}))
        return true;
    }
  }
  return false;
}

}  // namespace

void suspect_position(Inquiry& inquiry, const Propose& propose) {
  if (inquiry.graph.step > 0 && try_step(inquiry, propose)) return;
  if (try_rotary(inquiry, propose)) return;
  for (const int index : inquiry.found.operations) {
    if (try_table(inquiry, propose, index)) return;
  }
  for (const int index : inquiry.operations()) {
    if (try_position_table(inquiry, propose, index)) return;
  }
}

}  // namespace driftline
