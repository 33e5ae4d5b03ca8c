// Looks for the smallest edit of the candidate's nodes that gives the reference's result.
//
// An edit holds if the edited nodes agree with the reference as any healthy nodes must. It is then
// the cause, its proof and the repair at once. A number that is fitted sees half of the entries.
#pragma once
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "align/localize.h"
#include "align/weights.h"
#include "repair/facts.h"
#include "repair/span.h"
#include "verdict/repair.h"

namespace driftline {

struct Proposal {
  Cause cause = Cause::unknown;
  std::string kind;  // the same for this edit in another layer
  std::string node;  // its label
  std::string before;
  std::string after;
  onnx::Patch patch;
  bool fitted = false;
  bool splice = false;
  std::vector<std::string> values;  // whose makers are at fault, if those are not in the span
  int operation = -1;  // the reference's that it concerns, if that is one of several in the span
};

// What an operator's schema says of an attribute.
struct AttributeChoice {
  onnx::Attribute usual;  // its name, kind and default
  bool has_default = false;
  std::vector<std::string> words;  // that a text may be
};

// What lasts from one search to the next: a fault is often in every layer.
struct Experience {
  std::set<std::string> kinds;  // of the edits that held
  std::vector<double> numbers;  // that were fitted
  std::map<std::string, std::vector<AttributeChoice>> schemas;
};

// A dynamic axis of one of the candidate's inputs.
struct InputAxis {
  std::string input;
  std::string name;
  std::int64_t axis = 0;
  std::int64_t size = 0;
  std::int64_t first_size = 0;  // in the first pass
};

// All that a search borrows.
struct Workshop {
  Reference& reference;
  Alignment& alignment;
  const WeightMap& weights;
  const Mending* mending;
  Experience& experience;
  std::vector<InputAxis> axes;
  Cause suspected = Cause::unknown;  // from the reference's side; edits for it go first
};

class Search {
 public:
  using Step = void (*)(Search&);
  struct Found {
    std::vector<Proposal> edits;  // each comes on top of the one before
    Agreement agreement;
  };

  Search(Workshop& workshop, TrialSpan& span);

  Workshop& shop;
  TrialSpan& span;
  Facts facts;

  // Of the usual edits, one; or for `fix`, a few together, and last of all a splice.
  std::optional<Found> run();
  // Only what that one proposes.
  std::optional<Found> run(Step step);

  [[nodiscard]] bool wants(const std::string& kind) const;
  // Tries it, unless the search is over.
  void offer(Proposal proposal);
  // Offers the proposal for the number that fits best.
  void offer_fitted(const std::function<Proposal(double)>& propose,
                    const std::vector<double>& starts);

 private:
  [[nodiscard]] bool is_over() const;
  void try_usual_edits();

  std::optional<Found> found_;
  std::vector<Proposal> taken_;
  std::optional<std::pair<double, Proposal>> partial_;  // the best that did not hold
  double error_;
  std::int64_t budget_ = 0;
  std::optional<bool> recalled_;  // try only the kinds that held before, or only the others
};

std::string key_of(const Proposal& proposal);

// Edits of one node.
void try_attributes(Search& search, const onnx::Node& node);
void try_attribute_pairs(Search& search, const onnx::Node& node);
void try_constants(Search& search, const onnx::Node& node);
void try_stated_constants(Search& search, const onnx::Node& node);
void try_siblings(Search& search, const onnx::Node& node);
void try_removal(Search& search, const onnx::Node& node);
void try_operands(Search& search, const onnx::Node& node);
void try_transposes(Search& search, const onnx::Node& node);

// Edits of the span as a whole.
void try_weights(Search& search);
void try_equal_constants(Search& search);
void try_exchanges(Search& search);
void try_other_order(Search& search);
void try_functions(Search& search);
void try_missing_terms(Search& search);
void try_splice(Search& search);

}  // namespace driftline
