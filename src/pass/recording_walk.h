// Judges each placed tensor in turn, then goes on from it, so that an error shows where it is born.
//
// What a faulty span made besides its end is tainted, and a later disagreement that reads a tainted
// value is not judged. A dump of keys and values thus gives one entry for one fault, and a dense
// dump one for each.
#pragma once
#include "diagnose/recorded.h"
#include "verdict/evidence.h"

namespace driftline {

struct WalkPlan {
  const Run& run;
  const std::vector<TensorMatch>& matches;
  Replay::Substitute substitute;
  Arithmetic arithmetic;
  bool declared = false;   // by the user; or else it was inferred
  double stored_step = 0;  // the rounding of a recording that is text
  const Checkpoint* checkpoint = nullptr;

  const Features* features = nullptr;  // for a draft: what it is fed
  std::vector<ValueId> keep;           // values to hand back
  bool charts = false;
};

struct Disagreement {
  Diagnosis finding;
  std::optional<std::string> doubt;  // why it may be no fault
  std::set<std::string> weights;     // those that the span applies, without their layers' numbers
  std::int64_t run = -1;             // that showed it, once that is known
};

struct Walked {
  std::vector<Disagreement> disagreements;
  std::set<const Observation*> agreeing;
  std::set<const Observation*> judged;  // those, and the ones that disagree
  std::vector<std::string> downstream;  // of a fault, and so not judged
  std::set<std::string> right_weights;  // applied in spans that agree, as in Disagreement
  std::int64_t operations = 0;          // in the spans that were judged
  std::int64_t near_ties = 0;           // tokens left out where rounding may pick other experts
  std::vector<double> limits;           // the error that each agreeing tensor was allowed
  double largest_excess = 0;            // of a tensor that agrees
  std::optional<Arithmetic> coarser;  // the engine computes in this, not fp32; nothing else is set
  std::vector<QuantizerCost> costs;
  std::vector<Carried> kept;
  Charts charts;
  ValueId vacuous = -1;  // the first value that is all NaN on both sides
};

Walked walk_recording(Reference& reference, const WalkPlan& plan);

}  // namespace driftline
