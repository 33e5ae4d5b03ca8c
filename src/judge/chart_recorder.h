// Charts one pass while it is judged.
//
// A walk goes on from the candidate's tensors, so it never sees how error builds up. The recorder
// therefore runs a second replay beside it, which takes nothing from the candidate and holds the
// same values as the first.
#pragma once
#include <map>
#include <set>

#include "judge/charts.h"
#include "reference/replay.h"

namespace driftline {

class ChartRecorder {
 public:
  // Borrows the reference, and the replay that judges.
  ChartRecorder(Reference& reference, const Replay& judged);

  struct Sample {
    ValueId value = -1;
    std::string name;  // the candidate's
    Tensor expected;   // what the reference makes of the candidate's inputs
    Tensor candidate;
    Standing standing = Standing::agrees;
    double floor = 0;
    double excess = 0;                  // as Agreement::excess
    std::vector<std::uint8_t> ignored;  // entries that do not count; empty for none
    std::string module;                 // if it is not that of the value's maker
    // The step of each entry, where one pass stands for several; else empty.
    std::vector<int> steps;
  };

  // A fault is not replaced by a later sighting of its value.
  void note(const Sample& seen);

  // Call it before the judged replay lets go of its other values.
  void keep_only(const std::set<ValueId>& values);

  [[nodiscard]] Charts finish(int step) const;

 private:
  std::optional<Tensor> untouched(ValueId value);
  void note_steps(const Sample& seen, const std::string& module);

  const Replay& judged_;
  Replay free_;

  std::map<ValueId, ChartPoint> points_;
  std::map<ValueId, std::vector<StepError>> steps_;
  std::vector<ErrorMap> fault_maps_;
  std::optional<ErrorMap> closest_map_;  // of the agreeing tensor that came nearest to a fault
  double closest_ = 0;
};

}  // namespace driftline
