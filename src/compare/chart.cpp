// Charts a comparison of two stored runs.
#include "compare/compare.h"
#include "judge/charts.h"

namespace driftline {
namespace {

// A map is made from a copy of both tensors as floats.
constexpr std::int64_t kMostMapped = std::int64_t{1} << 27;
constexpr std::size_t kMostMaps = 6;

Standing standing_of(Status status) {
  if (status == Status::agrees) return Standing::agrees;
  if (status == Status::fault) return Standing::fault;
  return status == Status::doubtful ? Standing::doubtful : Standing::unjudged;
}

ChartPoint point_of(const Measurement& measured, const PairResult& result) {
  const Record& reference = *measured.pair.reference;
  const Record& candidate = *measured.pair.candidate;
  const std::string& module = reference.module.empty() ? candidate.module : reference.module;
  ChartPoint point{.module = module.empty() ? reference.name : module,
                   .operation = reference.operation,
                   .tensor = candidate.name,
                   .standing = standing_of(result.status)};
  if (measured.fit == Fit::none) return point;
  point.accumulated = measured.error;
  if (result.status != Status::downstream) point.floor = result.explained;
  return point;
}

void add_map(const Measurement& measured, const PairResult& result, Charts& charts) {
  const Record& reference = *measured.pair.reference;
  if (measured.fit != Fit::same_shape || reference.tensor.size() > kMostMapped ||
      charts.maps.size() == kMostMaps)
    return;
  std::optional<ErrorMap> map =
      map_error(reference.tensor, measured.pair.candidate->tensor, {.masked = measured.masked});
  if (!map) return;
  map->stream = reference.stream;
  map->step = reference.step;
  map->point = point_of(measured, result);
  charts.maps.push_back(std::move(*map));
}

}  // namespace

void chart_comparison(TraceComparison& comparison) {
  Charts& charts = charts_of(comparison.report);
  const std::vector<Measurement>& measurements = comparison.measurements;
  std::optional<std::size_t> largest;
  for (std::size_t i = 0; i < measurements.size(); ++i) {
    const Record& record = *measurements[i].pair.reference;
    if (charts.courses.empty() || charts.courses.back().stream != record.stream ||
        charts.courses.back().step != record.step)
      charts.courses.push_back({record.stream, record.step});
    const ChartPoint& point =
        charts.courses.back().points.emplace_back(point_of(measurements[i], comparison.results[i]));
    if (!point.accumulated) continue;
    charts.steps.push_back({record.stream, point.module, record.step, *point.accumulated});
    if (point.standing == Standing::fault || point.standing == Standing::doubtful)
      add_map(measurements[i], comparison.results[i], charts);
    if (*point.accumulated > (largest ? measurements[*largest].error : 0)) largest = i;
  }
  if (charts.maps.empty() && largest)
    add_map(measurements[*largest], comparison.results[*largest], charts);
}

}  // namespace driftline
