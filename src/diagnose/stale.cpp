// stale: what is carried from one step to the next is lost, old, or overwritten.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include <cmath>
#include "diagnose/inquiry.h"
#include "support/text.h"

namespace driftline {
namespace {

const std::vector<std::string> kStaleOperators{
    "ScatterND", "ScatterElements", "TensorScatter", "GroupQueryAttention", "Concat", "Mul"};

// The state that `past` becomes in this pass.
const ReferenceOutput* present_of(const ReferenceGraph& graph, ValueId past) {
  const std::string name =
      "present" + graph.values[past].name.substr(graph.values[past].name.find('.'));
  const auto found = std::ranges::find(graph.outputs, name, &ReferenceOutput::name);
  return found != graph.outputs.end() && found->state ? &*found : nullptr;
}

// A copy of `tensor` whose rows along `axis` come from `from(row)`, or are zero where that is -1.
template <typename From>
Tensor with_rows(const Tensor& tensor, int axis, const From& from) {
  const std::int64_t inner = row_major_strides(tensor.shape)[axis];
  const Floats old(tensor);
  std::vector<float> values(old.size());
  for (std::int64_t i = 0; i < old.size(); ++i) {
    const std::int64_t row = i / inner % tensor.shape[axis];
    values[i] = from(row) < 0 ? 0 : old[i + ((from(row) - row) * inner)];
  }
  return make_tensor(tensor.shape, std::move(values));
}

class Stale {
 public:
  Stale(Inquiry& inquiry, const Propose& propose) : inquiry_(inquiry), propose_(propose) {
    std::ranges::copy_if(inquiry.activations(), std::back_inserter(pasts_), [&](ValueId value) {
      return inquiry.graph.values[value].is_past() && present_of(inquiry.graph, value) != nullptr;
    });
  }

  void suspect() {
    if (each_then_all("the state is not carried over", "the step starts from zeros",
                      [&](ValueId past) { return inquiry_.filled(past, 0); }) ||
        each_then_all("the state is not updated", "what comes out is what went in",
                      [&](ValueId past) { return unchanged(past); }) ||
        each_then_all("the new cache row is stale", "it repeats the row before it",
                      [&](ValueId past) { return new_rows(past, true); }) ||
        each_then_all("the new cache row is never written", "it is all zeros",
                      [&](ValueId past) { return new_rows(past, false); }))
      return;
    const auto output = std::ranges::find_if(
        inquiry_.graph.outputs,
        [&](const ReferenceOutput& one) { return one.value == inquiry_.target && one.state; });
    if (output == inquiry_.graph.outputs.end()) return;
    if (!offer(inquiry_.filled(inquiry_.target, 0), "the state is not carried over",
               "zeros come out in its place") &&
        output->state->grows && pasts_.size() == 1)
      try_moved_rows(output->state->axis);
  }

 private:
  bool offer(Change change, const std::string& summary, const std::string& explanation,
             std::vector<Parameter> parameters = {}, bool untested = false) {
    return !change.values.empty() && propose_({.change = std::move(change),
                                               .summary = summary,
                                               .explanation = explanation,
                                               .repair = "that state",
                                               .parameters = std::move(parameters),
                                               .operation = reader(),
                                               .ops = kStaleOperators,
                                               .untested = untested});
  }

  [[nodiscard]] int reader() const {
    return pasts_.empty() ? -1 : inquiry_.graph.values[pasts_[0]].consumers.at(0);
  }

  template <typename Make>
  bool each_then_all(const char* summary, const char* explanation, const Make& make) {
    Change all;
    for (const ValueId past : pasts_) {
      const Change one = make(past);
      if (offer(one, summary, explanation)) return true;
      all = all.with(one);
    }
    return pasts_.size() > 1 && offer(all, summary, explanation);
  }

  Change unchanged(ValueId past) {
    const ValueId present = present_of(inquiry_.graph, past)->value;
    if (inquiry_.graph.values[present].shape != inquiry_.graph.values[past].shape) return {};
    return Change().with(present, inquiry_.value(past));
  }

  Change new_rows(ValueId past, bool repeated) {
    const ReferenceOutput& present = *present_of(inquiry_.graph, past);
    if (!present.state->grows || !inquiry_.involves(present.value)) return {};
    const std::int64_t old = inquiry_.graph.values[past].shape[present.state->axis];
    return Change().with(
        present.value,
        with_rows(inquiry_.value(present.value), present.state->axis,
                  [&](std::int64_t row) { return row < old ? row : (repeated ? old - 1 : -1); }));
  }

  // Each wrong row of the cache may be a copy of another, or zeros. A few entries of it say which.
  void try_moved_rows(int axis) {
    const std::int64_t rows = inquiry_.shape[axis];
    const std::int64_t inner = row_major_strides(inquiry_.shape)[axis];
    const std::int64_t old = inquiry_.graph.values[pasts_[0]].shape[axis];
    std::set<std::int64_t> wrong;
    for (std::int64_t i = 0; i < inquiry_.expected.size(); ++i) {
      if (i / inner % rows < old && inquiry_.counts(i) &&
          inquiry_.expected[i] != inquiry_.actual[i])
        wrong.insert(i / inner % rows);
    }
    if (wrong.empty()) return;
    Shape from(rows);
    for (std::int64_t row = 0; row < rows; ++row) {
      from[row] = wrong.contains(row) || row >= old ? nearest_row(row, rows, inner) : row;
    }
    std::vector<std::string> names;
    for (const std::int64_t row : wrong) names.push_back(std::to_string(row));
    const std::vector<Parameter> parameters{{"rows", {wrong.begin(), wrong.end()}}};
    const std::string summary = "cache rows change that the step should not touch";
    const std::string place =
        fmt::format("{} {}", wrong.size() == 1 ? "row" : "rows", listed(names));
    const Tensor moved =
        with_rows(inquiry_.found.expected, axis, [&](std::int64_t row) { return from[row]; });
    if (offer(Change().with(inquiry_.target, moved), summary,
              place + " took zeros or another token's values", parameters))
      return;
    const Tensor got = sliced(inquiry_.found.end.tensor, axis, 0, old);
    offer(Change().with(pasts_[0], contiguous(got)), summary,
          place + " changed; the new row is right", parameters, true);
  }

  [[nodiscard]] std::int64_t nearest_row(std::int64_t row, std::int64_t rows,
                                         std::int64_t inner) const {
    std::pair<double, std::int64_t> best{std::numeric_limits<double>::infinity(), row};
    for (std::int64_t other = -1; other < rows; ++other) {
      double error = 0;
      for (std::int64_t i = 0; i < inner; ++i)
        error += std::pow(inquiry_.actual[(row * inner) + i] -
                              (other < 0 ? 0 : inquiry_.expected[(other * inner) + i]),
                          2);
      best = std::min(best, {error, other});
    }
    return best.second;
  }

  Inquiry& inquiry_;
  const Propose& propose_;
  std::vector<ValueId> pasts_;
};

}  // namespace

void suspect_stale(Inquiry& inquiry, const Propose& propose) { Stale(inquiry, propose).suspect(); }

}  // namespace driftline
