// chart_data of document.h.
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "judge/charts.h"
#include "report/document.h"
#include "support/json.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr std::size_t kMostCourses = 8;
constexpr std::size_t kMostPoints = 5000;  // in all courses together
constexpr std::size_t kMostModules = 4000;
constexpr std::size_t kMostGrids = 4;
constexpr std::size_t kMostLayers = 128;
constexpr std::size_t kMostSteps = 48;
constexpr std::size_t kMostMaps = 6;
constexpr std::size_t kMostChartedFaults = 100;
constexpr std::size_t kLongestName = 160;

// JSON has no infinity, so this stands for an error that is not finite.
constexpr double kNotFinite = 1e38;

Json figure(std::optional<double> value) {
  if (!value || *value < 0) return {};
  if (*value == 0) return 0;
  return *value < kNotFinite ? std::strtod(scientific(*value).c_str(), nullptr) : kNotFinite;
}

std::string name_text(std::string_view name) {
  return printable(name.substr(0, kLongestName)) + (name.size() > kLongestName ? "..." : "");
}

// Up to its first number: "model.layers.2" of "model.layers.2.mlp". All of a name that has none.
std::string layer_of(const std::string& module) {
  for (std::size_t end = 1; end <= module.size(); ++end) {
    const bool ends = end == module.size() || module[end] == '.' || module[end] == '/';
    if (ends && std::isdigit(static_cast<unsigned char>(module[end - 1])) != 0)
      return module.substr(0, end);
  }
  return module;
}

// Numbers things in the order of their first use.
class Numbering {
 public:
  std::size_t operator()(const std::string& name) {
    const auto [entry, added] = numbers_.try_emplace(name, names_.size());
    if (added) names_.push_back(name);
    return entry->second;
  }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

 private:
  std::map<std::string, std::size_t> numbers_;
  std::vector<std::string> names_;
};

// The first of each stream, then those with a fault, then the rest; in their own order.
std::vector<const Course*> chosen_courses(const Charts& charts) {
  std::vector<std::pair<int, const Course*>> ranked;
  std::set<std::string> streams;
  for (const Course& course : charts.courses) {
    if (course.points.empty()) continue;
    const int later = contains(course.points, Standing::fault, &ChartPoint::standing) ? 1 : 2;
    ranked.emplace_back(streams.insert(course.stream).second ? 0 : later, &course);
  }
  std::ranges::sort(ranked);
  std::vector<const Course*> chosen;
  for (const auto& [rank, course] : first_of(ranked, kMostCourses)) chosen.push_back(course);
  std::ranges::sort(chosen);
  return chosen;
}

// The worst of each run of neighbours.
std::vector<const ChartPoint*> thinned(const std::vector<ChartPoint>& points, std::size_t most) {
  const auto weight = [](const ChartPoint& point) {
    return std::pair(point.standing == Standing::fault,
                     point.local.value_or(point.accumulated.value_or(0)));
  };
  std::vector<const ChartPoint*> kept(std::min(points.size(), most));
  for (std::size_t i = 0; i < points.size(); ++i) {
    const ChartPoint*& worst = kept[i * kept.size() / points.size()];
    if (worst == nullptr || weight(points[i]) > weight(*worst)) worst = &points[i];
  }
  return kept;
}

class ChartData {
 public:
  explicit ChartData(const Report& report) : report_(report) {}

  void add_to(Json& data) {
    const Charts none;
    const Charts& charts = report_.charts ? *report_.charts : none;
    const std::vector<const Course*> courses = chosen_courses(charts);
    for (const char* key : {"courses", "grids", "maps", "faults"}) data[key] = Json::array();
    for (const Course* course : courses)
      data["courses"].push_back(course_json(*course, kMostPoints / courses.size()));
    add_grids(charts.steps, data["grids"]);
    add_maps(charts.maps, data["maps"]);
    for (const Fault& fault : first_of(report_.faults, kMostChartedFaults))
      data["faults"].push_back(module_numbers(first_of(fault.modules, kMostLayers)));
    data["modules"] = modules_json(courses);
    data["names"] = Json::array();
    for (const std::string& name : names_.names()) data["names"].push_back(name_text(name));
  }

 private:
  // A difference that the verdict did not count as a fault is only a doubt.
  [[nodiscard]] Json point_json(const ChartPoint& point) {
    const bool cleared = point.standing == Standing::fault && report_.faults.empty();
    return Json::array({names_(point.module), names_(point.operation), names_(point.source),
                        names_(point.tensor), cleared ? Standing::doubtful : point.standing,
                        figure(point.local), figure(point.floor), figure(point.accumulated),
                        names_(layer_of(point.module))});
  }

  Json course_json(const Course& course, std::size_t most) {
    Json points = Json::array();
    for (const ChartPoint* point : thinned(course.points, most))
      points.push_back(point_json(*point));
    return {{"stream", name_text(course.stream)},
            {"step", course.step},
            {"measured", course.points.size()},
            {"points", points}};
  }

  Json module_numbers(std::span<const std::string> modules) {
    Json numbers = Json::array();
    for (const std::string& module : modules) numbers.push_back(names_(module));
    return numbers;
  }

  // The outer ones, if there are too many.
  Json modules_json(const std::vector<const Course*>& courses) {
    Numbering all;
    for (const Course* course : courses) {
      for (const std::string& module : course->modules) all(module);
    }
    const auto depth = [](const std::string& name) { return std::ranges::count(name, '.'); };
    std::vector<std::string> kept = all.names();
    while (kept.size() > kMostModules) {
      const auto deepest = depth(std::ranges::max(kept, {}, depth));
      std::erase_if(kept, [&](const std::string& name) { return depth(name) == deepest; });
    }
    return module_numbers(kept);
  }

  void add_grids(const std::vector<StepError>& steps, Json& grids) {
    Numbering streams;
    for (const StepError& each : steps) streams(each.stream);
    for (const std::string& stream : first_of(streams.names(), kMostGrids))
      grids.push_back(grid_json(steps, stream));
  }

  Json grid_json(const std::vector<StepError>& errors, const std::string& stream) {
    Numbering layers;
    std::map<int, std::size_t> steps;
    for (const StepError& each : errors) {
      if (each.stream != stream) continue;
      layers(layer_of(each.module));
      steps[each.step] = 0;
    }
    const std::size_t count = layers.names().size();
    const std::size_t width = std::min(count, kMostLayers);
    const std::size_t height = std::min(steps.size(), kMostSteps);
    // Each row and column is given as its first and last member.
    Json rows = Json::array();
    Json columns = Json::array();
    const auto join = [](Json& bins, std::size_t bin, const Json& member) {
      if (bin == bins.size()) bins.push_back(Json::array({member, member}));
      bins[bin][1] = member;
    };
    for (std::size_t i = 0; auto& [step, row] : steps) {
      row = i++ * height / steps.size();
      join(rows, row, step);
    }
    for (std::size_t i = 0; i < count; ++i)
      join(columns, i * width / count, name_text(layers.names()[i]));
    const auto cell_of = [&](const std::string& module, int step) {
      return (steps.at(step) * width) + (layers(layer_of(module)) * width / count);
    };
    std::vector<double> cells(width * height, -1);
    for (const StepError& each : errors) {
      if (each.stream != stream) continue;
      double& cell = cells[cell_of(each.module, each.step)];
      cell = std::max(cell, each.error < kNotFinite ? each.error : kNotFinite);
    }
    std::set<std::size_t> marks;
    for (const Fault& fault : report_.faults) {
      for (const std::string& module : fault.modules) {
        if ((stream.empty() || fault.stream == stream) && fault.input.empty() &&
            steps.contains(fault.step) && layers(layer_of(module)) < count)
          marks.insert(cell_of(module, fault.step));
      }
    }
    Json figures = Json::array();
    for (const double cell : cells) figures.push_back(figure(cell));
    return {{"stream", name_text(stream)},
            {"rows", rows},
            {"columns", columns},
            {"cells", figures},
            {"faults", marks}};
  }

  // Those of faults, or else the first of the rest.
  void add_maps(const std::vector<ErrorMap>& maps, Json& shown) {
    const auto is_wrong = [](const ErrorMap& map) {
      return map.point.standing == Standing::fault || map.point.standing == Standing::doubtful;
    };
    const bool any = std::ranges::any_of(maps, is_wrong);
    for (const ErrorMap& map : maps) {
      if (is_wrong(map) != any || shown.size() == (any ? kMostMaps : 1)) continue;
      Json cells = Json::array();
      for (const float cell : map.cells) cells.push_back(figure(cell));
      shown.push_back({{"stream", name_text(map.stream)},
                       {"step", map.step},
                       {"point", point_json(map.point)},
                       {"shape", describe(map.shape)},
                       {"byToken", map.by_token},
                       {"rows", map.rows},
                       {"columns", map.columns},
                       {"width", map.width},
                       {"cells", cells}});
    }
  }

  const Report& report_;
  Numbering names_;
};

Json frontier_json(const Frontier& frontier) {
  Json points = Json::array();
  for (const Frontier::Point& point : frontier.points) {
    points.push_back({{"attempt", point.attempt},
                      {"cost", point.cost},
                      {"error", point.error},
                      {"passed", point.passed},
                      {"wins", point.wins},
                      {"onFrontier", point.on_frontier},
                      {"name", printable(point.name)},
                      {"description", printable(point.description)}});
  }
  return {{"cost", frontier.cost_name},
          {"error", frontier.error_name},
          {"limit", frontier.limit ? Json(*frontier.limit) : Json()},
          {"points", points}};
}

}  // namespace

std::string chart_data(const Document& document) {
  Json data = {{"frontier", document.frontier ? frontier_json(*document.frontier) : Json()}};
  ChartData(document.report).add_to(data);
  std::string safe;
  for (const char c : data.dump()) {
    const bool markup = c == '<' || c == '>' || c == '&';
    safe += markup ? fmt::format("\\u{:04x}", static_cast<int>(c)) : std::string(1, c);
  }
  return safe;
}

}  // namespace driftline
