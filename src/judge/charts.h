// The measurements behind a verdict, kept for the HTML report to draw. Nothing is judged by them.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "driftline/report.h"
#include "judge/profile.h"

namespace driftline {

enum class Standing : std::uint8_t { agrees, fault, doubtful, unjudged };

// One place where the two sides were compared. Errors are relative L2.
struct ChartPoint {
  std::string module;
  std::string operation;
  std::string source;
  std::string tensor;  // the candidate's
  Standing standing = Standing::agrees;
  std::optional<double> local;        // born here; unknown where nothing is replayed
  std::optional<double> floor;        // what would be no fault
  std::optional<double> accumulated;  // against the untouched reference
};

// One pass that was judged from end to end.
struct Course {
  std::string stream;
  int step = 0;
  std::vector<ChartPoint> points;    // in execution order
  std::vector<std::string> modules;  // all that ran, whether or not a point lies in them
};

struct StepError {
  std::string stream;
  std::string module;
  int step = 0;
  double error = 0;
};

// Where in one tensor its error lies. A cell is the largest difference among the entries that it
// covers, over the root mean square of the reference; it is negative if none of them counts.
struct ErrorMap {
  std::string stream;
  int step = 0;
  ChartPoint point;
  Shape shape;
  bool by_token = false;  // or else rows run over all axes but the last
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t width = 0;  // in cells
  std::vector<float> cells;
};

struct Charts {
  std::vector<Course> courses;
  std::vector<StepError> steps;
  std::vector<ErrorMap> maps;

  [[nodiscard]] bool empty() const { return courses.empty() && steps.empty(); }
  void add(const Charts& more);
  // Gives everything that has no stream this one.
  void name(const std::string& stream);
};

// Empty for a tensor that is not floating point, or has one entry or none. `token_axis` is -1 if
// there is none.
std::optional<ErrorMap> map_error(const Tensor& reference, const Tensor& candidate,
                                  const Ignored& ignored, int token_axis = -1);

// The report's own, made if it has none.
Charts& charts_of(Report& report);

}  // namespace driftline
