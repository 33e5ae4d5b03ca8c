#include "judge/chart_recorder.h"

#include <cmath>

namespace driftline {
namespace {

constexpr std::size_t kMostMaps = 6;

}  // namespace

ChartRecorder::ChartRecorder(Reference& reference, const Replay& judged)
    : judged_(judged), free_(reference, {}) {}

std::optional<Tensor> ChartRecorder::untouched(ValueId value) {
  std::optional<Tensor> tensor = free_.attempt(value, {});
  if (tensor) free_.pin(value, *tensor);
  return tensor;
}

void ChartRecorder::note(const Sample& seen) {
  const auto earlier = points_.find(seen.value);
  if (seen.expected.size() == 0 ||
      (earlier != points_.end() && earlier->second.standing == Standing::fault))
    return;
  const ReferenceGraph& graph = judged_.graph();
  const Ignored ignored{graph.values[seen.value].feeds_softmax, seen.ignored};
  const auto error_against = [&](const std::optional<Tensor>& expected) -> std::optional<double> {
    if (!expected || expected->size() != seen.candidate.size() ||
        expected->size() != seen.expected.size())
      return std::nullopt;
    return profile_error(*expected, seen.candidate, ignored).error();
  };
  ChartPoint point{.tensor = seen.name,
                   .standing = seen.standing,
                   .local = error_against(seen.expected),
                   .floor = seen.floor,
                   .accumulated = error_against(untouched(seen.value))};
  if (const Operation* maker = graph.producer(seen.value))
    std::tie(point.module, point.operation, point.source) =
        std::tie(maker->module, maker->name, maker->source);
  if (!seen.module.empty()) point.module = seen.module;
  points_[seen.value] = point;
  if (!seen.steps.empty() && point.local) note_steps(seen, point.module);

  const bool closer = seen.standing == Standing::agrees && seen.excess > closest_;
  const bool wrong = seen.standing == Standing::fault || seen.standing == Standing::doubtful;
  if (!closer && !(wrong && fault_maps_.size() < kMostMaps)) return;
  const Value& value = graph.values[seen.value];
  std::optional<ErrorMap> map =
      map_error(seen.expected, seen.candidate, ignored,
                seen.expected.shape == value.shape ? value.axes.tokens.axis : -1);
  if (!map) return;
  map->point = std::move(point);
  if (wrong) {
    fault_maps_.push_back(std::move(*map));
  } else {
    closest_map_ = std::move(map);
    closest_ = seen.excess;
  }
}

void ChartRecorder::note_steps(const Sample& seen, const std::string& module) {
  const bool masked = judged_.graph().values[seen.value].feeds_softmax;
  const Floats ref(seen.expected);
  const Floats got(seen.candidate);
  std::map<int, Profile> by_step;
  for (std::int64_t i = 0; i < ref.size(); ++i) {
    if ((!seen.ignored.empty() && seen.ignored[i] != 0) || !std::isfinite(ref[i]) ||
        (masked && ref[i] <= kMaskFill))
      continue;
    Profile& profile = by_step[seen.steps[i]];
    profile.disagreeing += std::isfinite(got[i]) ? 0 : 1;
    profile.whole.error += std::pow(static_cast<double>(got[i]) - ref[i], 2);
    profile.whole.reference += std::pow(ref[i], 2);
  }
  std::vector<StepError>& errors = steps_[seen.value] = {};
  for (const auto& [step, profile] : by_step)
    errors.push_back({.module = module, .step = step, .error = profile.error()});
}

void ChartRecorder::keep_only(const std::set<ValueId>& values) {
  for (const ValueId value : values) {
    if (judged_.is_pinned(value) && !free_.is_pinned(value)) untouched(value);
  }
  free_.keep_only(values);
}

Charts ChartRecorder::finish(int step) const {
  const ReferenceGraph& graph = judged_.graph();
  Charts charts;
  Course& course = charts.courses.emplace_back(Course{.step = step});
  for (const auto& [value, point] : points_) {
    course.points.push_back(point);
    if (const auto apart = steps_.find(value); apart != steps_.end()) {
      charts.steps.insert(charts.steps.end(), apart->second.begin(), apart->second.end());
    } else if (point.local) {
      charts.steps.push_back({.module = point.module, .step = step, .error = *point.local});
    }
  }
  std::set<std::string_view> seen;
  for (const int index : graph.live) {
    const std::string& module = graph.operations[index].module;
    if (seen.insert(module).second) course.modules.push_back(module);
  }
  charts.maps = fault_maps_;
  if (fault_maps_.empty() && closest_map_) charts.maps.push_back(*closest_map_);
  for (ErrorMap& map : charts.maps) map.step = step;
  return charts;
}

}  // namespace driftline
