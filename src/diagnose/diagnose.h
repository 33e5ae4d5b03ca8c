// Turns a divergence into a fault: its cause, its proof and its place.
#pragma once
#include <map>
#include <string>
#include <vector>

#include "align/constants.h"
#include "diagnose/inquiry.h"

namespace driftline {

// A way to look for one cause.
struct Suspect {
  Cause cause;
  std::function<void(Inquiry&, const Propose&)> propose;
  // A wrong mask is also an offset, and a wrong bias is also a wrong weight. A cause therefore
  // implies those of a higher tier, and has only those of its own as rivals.
  int tier = kArithmeticTier;
  std::optional<Cause> refines;  // it is a special case of this one, which is then no rival

  static constexpr int kArithmeticTier = 4;
};

struct Diagnosis {
  Finding fault;
  int operation = 0;   // the reference's, for order
  ValueId table = -1;  // see Hypothesis
  bool acquitted = false;
  bool only_in_cache = false;
  std::optional<Shift> shift;  // the error that it leaves, if there was room to keep it
};

class Diagnoser {
 public:
  // Borrows everything.
  Diagnoser(Alignment& alignment, const WeightMap& weights, const KnownConstants& constants,
            const std::map<std::string, double>& config)
      : at_(alignment), weights_(weights), constants_(constants), config_(config) {}

  Diagnosis diagnose(const Divergence& divergence);
  // The same, but empty unless one of the `special` causes holds. The usual ones are their rivals.
  std::optional<Diagnosis> diagnose_as(const Divergence& divergence,
                                       std::span<const Suspect> special);

 private:
  struct Held {
    Cause cause;
    Hypothesis hypothesis;
    Agreement agreement;
  };

  static std::vector<Held> examine(Inquiry& inquiry, std::span<const Suspect> special);
  Diagnosis conclude(Inquiry& inquiry, const std::vector<Held>& held, bool comparable);
  std::optional<Shift> shift_of(const Inquiry& inquiry);
  [[nodiscard]] std::string choose_node(const Divergence& divergence,
                                        const Hypothesis& hypothesis) const;

  Alignment& at_;
  const WeightMap& weights_;
  const KnownConstants& constants_;
  const std::map<std::string, double>& config_;
  std::map<std::string, double> recalled_;
  std::map<ValueId, std::int64_t> kept_bytes_;  // in shifts
};

// Whether the later finding is the first one again, in another layer.
bool is_repeat(const Finding& first, const Finding& later);

// One fault for each distinct finding, in execution order; a repeat adds its module to the first.
std::vector<Finding> group_findings(std::vector<Diagnosis> findings, const ReferenceGraph& graph);

// The reference's module that an exporter's node name or metadata points to; empty if none does.
std::optional<std::string> module_named_by(const onnx::Node& node, const ReferenceGraph& graph);

}  // namespace driftline
