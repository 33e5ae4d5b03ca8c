// Only tensors of one size and kind (float or not) can pair. Among them:
//
// 1. A candidate belongs to the references that it resembles most, and is closed to the others.
//    So a Conv with BatchNorm folded in pairs with the BatchNorm's output, not the convolution's,
//    and a layer whose tensor is missing does not take its neighbour's.
// 2. A reference takes the closest open candidate made inside its module. If none resembles it, as
//    after a gross fault, it takes the last one: the module is then the only anchor.
// 3. Failing that, it takes the closest open candidate anywhere, if that resembles it.
// 4. Where opaque names stop matching by value, and both runs go on with the same shapes up to the
//    next pair, they pair by position.
#include "compare/match_values.h"

#include <algorithm>
#include <map>

#include "compare/fingerprint.h"
#include "judge/margins.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr double kNoSeparation = 3;  // more than any separation
// Each reference looks at the candidates nearest its own position: all that the budget allows.
constexpr std::size_t kComparisonBudget = 10'000'000;
constexpr std::size_t kSmallestWindow = 64;

// Indices of the records of one size and kind.
struct Group {
  std::vector<std::size_t> references;
  std::vector<std::size_t> candidates;
};

struct Choice {
  std::optional<std::size_t> index;
  double separation = kNoSeparation;

  void offer(std::size_t other, double its_separation) {
    if (its_separation < separation) *this = {other, its_separation};
  }
};

class GroupMatcher {
 public:
  GroupMatcher(Pass& pass, const Group& group)
      : pass_(pass), group_(group), closest_(group.candidates.size(), kNoSeparation) {
    for (const std::size_t i : group.references) {
      references_.push_back(fingerprint_of(pass.reference[i]->tensor));
    }
    for (const std::size_t i : group.candidates) {
      candidates_.push_back(fingerprint_of(pass.candidate[i]->tensor));
    }
  }

  void match() {
    for (std::size_t r = 0; r < references_.size(); ++r) {
      for (auto [c, end] = window(r); c < end; ++c) {
        closest_[c] = std::min(closest_[c], separation(references_[r], candidates_[c]));
      }
    }
    for (std::size_t r = 0; r < references_.size(); ++r) {
      std::optional<RecordMatch>& match = pass_.matches[group_.references[r]];
      if (!match) match = choose(r);
    }
  }

 private:
  [[nodiscard]] std::pair<std::size_t, std::size_t> window(std::size_t r) const {
    const std::size_t reach = std::max(kSmallestWindow, kComparisonBudget / references_.size()) / 2;
    const std::size_t centre = r * candidates_.size() / references_.size();
    return {centre - std::min(centre, reach), std::min(centre + reach, candidates_.size())};
  }

  [[nodiscard]] std::optional<RecordMatch> choose(std::size_t r) const {
    const Record& reference = *pass_.reference[group_.references[r]];
    Choice anywhere;
    Choice inside;
    std::optional<std::size_t> last_inside;
    for (auto [c, end] = window(r); c < end; ++c) {
      const double apart = separation(references_[r], candidates_[c]);
      if (apart > 2 * closest_[c]) continue;
      const std::size_t index = group_.candidates[c];
      const Record& candidate = *pass_.candidate[index];
      if (!is_constant(references_[r])) anywhere.offer(index, apart);
      if (!is_within(candidate.module, reference.module)) continue;
      inside.offer(index, apart);
      if (candidate.tensor.shape == reference.tensor.shape) last_inside = index;
    }
    // Fusion can move a module's last step into a neighbour, which then holds the better match.
    const bool moved = anywhere.separation < std::min(kRankedByValue, inside.separation / 4);
    if (anywhere.index && moved) return RecordMatch{*anywhere.index, PairedBy::value};
    if (inside.index && inside.separation < kRankedByValue)
      return RecordMatch{*inside.index, PairedBy::module};
    if (last_inside) return RecordMatch{*last_inside, PairedBy::module};
    return std::nullopt;
  }

  Pass& pass_;
  const Group& group_;
  std::vector<Fingerprint> references_;
  std::vector<Fingerprint> candidates_;
  std::vector<double> closest_;  // each candidate's separation from its closest reference
};

std::vector<bool> used_candidates(const Pass& pass) {
  std::vector<bool> used(pass.candidate.size());
  for (const std::optional<RecordMatch>& match : pass.matches) {
    if (match) used[match->index] = true;
  }
  return used;
}

void match_positions(Pass& pass) {
  const std::vector<bool> used = used_candidates(pass);
  for (std::size_t anchor = 0; anchor < pass.matches.size(); ++anchor) {
    const std::optional<RecordMatch> match = pass.matches[anchor];
    if (!match || match->basis != PairedBy::value) continue;
    std::size_t r = anchor + 1;
    std::size_t c = match->index + 1;
    const auto reference_open = [&] { return r < pass.matches.size() && !pass.matches[r]; };
    const auto candidate_open = [&] { return c < used.size() && !used[c]; };
    while (reference_open() && candidate_open() &&
           pass.reference[r]->tensor.shape == pass.candidate[c]->tensor.shape) {
      ++r;
      ++c;
    }
    const std::size_t length = r - anchor - 1;
    if (!reference_open() && !candidate_open()) {
      for (std::size_t i = 1; i <= length; ++i) {
        pass.matches[anchor + i] = RecordMatch{match->index + i, PairedBy::value};
      }
    }
    anchor += length;
  }
}

}  // namespace

void match_values(Pass& pass) {
  const auto has_gap = [](const auto& flags) {
    return std::ranges::any_of(flags, [](const auto& flag) { return !flag; });
  };
  if (!has_gap(pass.matches) || !has_gap(used_candidates(pass))) return;
  std::map<std::pair<std::int64_t, bool>, Group> groups;
  const auto group_of = [&](const Record* record) -> Group& {
    return groups[{record->tensor.size(), is_float(record->tensor.dtype)}];
  };
  for (std::size_t i = 0; i < pass.reference.size(); ++i) {
    group_of(pass.reference[i]).references.push_back(i);
  }
  for (std::size_t i = 0; i < pass.candidate.size(); ++i) {
    group_of(pass.candidate[i]).candidates.push_back(i);
  }
  for (const auto& [key, group] : groups) {
    const bool wanted =
        std::ranges::any_of(group.references, [&](std::size_t i) { return !pass.matches[i]; });
    if (wanted && !group.candidates.empty()) GroupMatcher(pass, group).match();
  }
  match_positions(pass);
}

}  // namespace driftline
