// The driver of `fix`. Each round checks the model as it is written, and makes the repairs that the
// check found. One that does not hold is taken back, and the check then finds another.
#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <set>

#include "check/check.h"
#include "driftline/check.h"
#include "engine/table.h"
#include "fix/advice.h"
#include "fix/mended_copy.h"
#include "graph/read.h"
#include "support/lists.h"
#include "support/progress.h"
#include "support/text.h"
#include "verdict/allowance.h"
#include "verdict/decide.h"

namespace driftline {
namespace {

constexpr int kMostRounds = 16;
constexpr int kMostRetreats = 2;  // a splice has three ways to be exported

// A model, the edits that made it, and its check.
struct Version {
  std::unique_ptr<MendedCopy> copy;  // null for the user's own
  std::vector<Repair> repairs;       // since the version before
  std::vector<Finding> targets;      // the fault that each is for
  Evidence evidence;
};

// Two layers with one wrong mask or table share the edit of it.
void add_or_join(Repair repair, const Finding& fault, Version& version) {
  const auto same = std::ranges::find_if(version.repairs, [&](const Repair& known) {
    return known.key == repair.key && known.file == repair.file &&
           known.patches.size() == repair.patches.size();
  });
  if (same != version.repairs.end()) {
    for (std::size_t i = 0; i < repair.patches.size(); ++i) {
      add_new(same->patches[i].shared, repair.patches[i].shared);
      add_new(same->patches[i].readers, repair.patches[i].readers);
      add_new(same->patches[i].stale, repair.patches[i].stale);
    }
    return;
  }
  repair.shown.cause = cause_name(fault.cause);
  if (repair.shown.upstream.empty()) repair.shown.upstream = upstream_advice(fault);
  version.repairs.push_back(std::move(repair));
  version.targets.push_back(fault);
}

bool is_at(const Finding& fault, const Finding& earlier) {
  return fault.site.stream == earlier.site.stream && fault.site.source == earlier.site.source &&
         std::ranges::find_first_of(fault.site.modules, earlier.site.modules) !=
             fault.site.modules.end();
}

class Fixer {
 public:
  Fixer(const CheckRequest& request, const std::filesystem::path& output)
      : request_(request), output_(output) {}

  Report run() {
    versions_.emplace_back().evidence = check_model(request_.candidate);
    const std::int64_t found = std::ssize(versions_[0].evidence.faults);
    while (mending_.round < kMostRounds && !versions_.back().evidence.faults.empty() &&
           (advance() || retreat())) {
    }
    while (versions_.size() > 1 && !is_better(versions_.back(), versions_[versions_.size() - 2]))
      versions_.pop_back();
    return conclude(found);
  }

 private:
  [[nodiscard]] std::filesystem::path path_of(const Version& version) const {
    return version.copy ? version.copy->path() : request_.candidate;
  }

  Evidence check_model(const std::filesystem::path& model) {
    CheckRequest request = request_;
    request.candidate = model;
    request.mending = std::make_shared<Mending>(mending_);
    ++mending_.round;
    return gather_evidence(request, reference_);
  }

  // Returns false if there is nothing more to try from the last version.
  bool advance() {
    Version next;
    for (const Finding& fault : versions_.back().evidence.faults) {
      for (const auto& repair : fault.repairs) {
        if (!mending_.failed.contains(repair->key)) add_or_join(*repair, fault, next);
      }
    }
    if (next.repairs.empty()) return false;
    std::vector<std::string> failed;
    try {
      show_progress("writing the mended model");
      next.copy =
          std::make_unique<MendedCopy>(path_of(versions_.back()), output_, request_, reference_);
      const std::vector<bool> made = next.copy->write(next.repairs);
      for (std::size_t i = made.size(); i-- > 0;) {
        if (made[i]) continue;
        failed.push_back(next.repairs[i].key);
        next.repairs.erase(next.repairs.begin() + static_cast<std::ptrdiff_t>(i));
        next.targets.erase(next.targets.begin() + static_cast<std::ptrdiff_t>(i));
      }
      if (!next.repairs.empty()) failed = check_version(next);
    } catch (const CannotWrite&) {
      throw;
    } catch (const Error&) {
      std::ranges::transform(next.repairs, std::back_inserter(failed), &Repair::key);
    }
    if (failed.empty()) {
      versions_.push_back(std::move(next));
    } else {
      give_up(failed);
    }
    return true;
  }

  // Returns the repairs that did not hold: their fault is still there, on other inputs perhaps.
  std::vector<std::string> check_version(Version& version) {
    version.evidence = check_model(version.copy->path());
    if (version.evidence.stopped() != nullptr) throw Error(version.evidence.stopped()->summary);
    std::vector<std::string> failed;
    for (std::size_t i = 0; i < version.repairs.size(); ++i) {
      const Finding& target = version.targets[i];
      const auto is_back = [&](const Finding& fault) {
        const bool as_large = fault.error.value_or(1) > kPartialCure * target.error.value_or(1);
        const bool elsewhere = fault.site.input != target.site.input;
        // A fault with no size is told from the next in its module by its node.
        return is_at(fault, target) &&
               (target.error || elsewhere || fault.site.node == target.site.node) &&
               (fault.repairs.empty() ||
                (elsewhere ? fault.cause != Cause::traced_shape
                           : as_large && !version.repairs[i].shown.error_after));
      };
      if (std::ranges::any_of(version.evidence.faults, is_back))
        failed.push_back(version.repairs[i].key);
    }
    return failed;
  }

  void give_up(const std::vector<std::string>& keys) {
    mending_.failed.insert(keys.begin(), keys.end());
    versions_.back().evidence = check_model(path_of(versions_.back()));
  }

  // A fault with no repair may be one that the last repairs brought, as when they kept a size.
  bool retreat() {
    const Version& last = versions_.back();
    const auto is_new = [&](const Finding& fault) {
      return !fault.site.input.empty() && fault.site.node.empty();
    };
    if (versions_.size() == 1 || retreats_ == kMostRetreats ||
        std::ranges::none_of(last.evidence.faults, is_new))
      return false;
    ++retreats_;
    std::vector<std::string> keys;
    for (const Repair& repair : last.repairs) {
      if (repair.shown.splice) keys.push_back(repair.key);
    }
    if (keys.empty()) return false;
    versions_.pop_back();
    give_up(keys);
    return true;
  }

  // Edits that the next check did not confirm must have mended their own place.
  static bool is_better(const Version& version, const Version& before) {
    return version.evidence.faults.size() < before.evidence.faults.size() ||
           std::ranges::any_of(
               version.repairs,
               [](const Repair& repair) { return repair.shown.error_after.has_value(); });
  }

  Report conclude(std::int64_t found) {
    Version& last = versions_.back();
    append(last.evidence.warnings, unused_allowances(request_.allow, last.evidence.allowed));
    for (const Finding& fault : last.evidence.faults) {
      if (const std::string advice = upstream_advice(fault); !advice.empty())
        add_new(last.evidence.notes, {fmt::format("for {}: {}", place_name(fault.site), advice)});
    }
    const std::string written = last.copy ? last.copy->path().string() : "";
    const bool remains = !last.evidence.faults.empty();
    Report report = decide(std::move(last.evidence), request_.gate);
    report.command = "fix";
    for (const Version& version : versions_)
      std::ranges::transform(version.repairs, std::back_inserter(report.edits), &Repair::shown);
    const std::string name = output_.string();
    if (last.copy) {
      if (report.preflight) {
        for (FileDigest& file : report.preflight->candidate) {
          if (file.path.starts_with(written)) file.path.replace(0, written.size(), name);
        }
      }
      last.copy->move_into_place();
      report.headline =
          fmt::format("wrote {} with {}; {}{}", name, counted(std::ssize(report.edits), "edit"),
                      remains ? "it still has " : "", report.headline);
    } else if (found == 0 && report.verdict != Verdict::inconclusive) {
      MendedCopy copy(request_.candidate, output_, request_, reference_);
      copy.write({});
      copy.move_into_place();
      report.headline = fmt::format("nothing to mend, so {} is a copy; {}", name, report.headline);
    } else {
      report.headline = fmt::format("nothing was mended or written; {}", report.headline);
    }
    return report;
  }

  const CheckRequest& request_;
  const std::filesystem::path& output_;
  Arena arena_;
  Reference reference_{arena_};
  Mending mending_;
  std::deque<Version> versions_;
  int retreats_ = 0;
};

}  // namespace

Report fix(const CheckRequest& request, const std::filesystem::path& output) {
  std::ranges::for_each(request.allow, require_allowance);
  const Backend& backend = backend_for(request.candidate, request.engine);
  if (backend.can.recording || onnx::is_ort_file(request.candidate))
    throw cannot_mend(request, backend);
  require_copy_writable(request.candidate, output);
  return Fixer(request, output).run();
}

}  // namespace driftline
