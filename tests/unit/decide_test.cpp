#include "verdict/decide.h"

#include <doctest/doctest.h>

#include <cmath>
#include <random>

#include "driftline/error.h"

namespace driftline {
namespace {

OutputError output_off_by(float share, const std::string& name = "y") {
  return measure_output(name, make_tensor({1, 2}, {1, 2}),
                        make_tensor({1, 2}, {1 + share, 2 * (1 + share)}), {}, name == "logits");
}

Evidence sound() { return {.outputs = {output_off_by(1e-7F)}, .coverage = {.compared = 5}}; }

std::string doubt_of(const Evidence& evidence, const Gate& gate = {}) {
  const Report report = decide(evidence, gate);
  CHECK(report.verdict == Verdict::inconclusive);
  return report.doubts.at(0).cause;
}

TEST_CASE("a pass is earned, and is not what is left when nothing failed") {
  CHECK(decide(sound(), {}).verdict == Verdict::pass);
  CHECK(doubt_of({}) == "no-values");

  const Tensor nans = make_tensor({2}, {1, NAN});
  const Tensor ones = make_tensor({2}, {1, 1});
  const Tensor none = make_tensor({0}, std::vector<float>());
  const std::vector<std::uint8_t> padding{1, 1};
  for (const OutputError& output :
       {measure_output("z", nans, nans, {}, false), measure_output("z", none, none, {}, false),
        measure_output("z", ones, ones, padding, false)}) {
    Evidence evidence = sound();
    evidence.outputs.push_back(output);
    CHECK(doubt_of(evidence) == "no-values");
  }

  Evidence unfinished = sound();
  unfinished.passes_due = 1;
  CHECK(doubt_of(unfinished) == "not-run");
  CHECK(doubt_of(sound(), {.max_kl = 1}) == "no-gate");
  CHECK(doubt_of({.tensors = 9}, {.max_error = 1}) == "no-gate");
}

TEST_CASE("an output that is far off passes only as the cost of a low precision") {
  Evidence evidence{.outputs = {output_off_by(0.02F)}};
  CHECK(doubt_of(evidence) == "noise");
  CHECK(doubt_of(evidence, {.max_error = 0.5}) == "noise");
  evidence.rounds = true;
  CHECK(decide(evidence, {}).verdict == Verdict::pass);
  CHECK(decide(evidence, {.max_error = 0.01}).verdict == Verdict::fail);
  evidence.outputs = {output_off_by(0.6F)};
  CHECK(doubt_of(evidence) == "noise");
  CHECK(decide(evidence, {.max_error = 0.7}).verdict == Verdict::pass);
}

TEST_CASE("no doubt, in any order or part, hides a fault or lets a port pass") {
  std::mt19937 random(0);
  for (int round = 0; round < 200; ++round) {
    Evidence all;
    std::size_t faults = 0;
    std::size_t doubts = 0;
    for (int index = 0; index < 3; ++index) {
      Evidence part = sound();
      if (random() % 4 == 0) part.faults.push_back({.cause = Cause::scale, .proven = true});
      if (random() % 4 == 0)
        part.doubts.push_back({.cause = Cause::randomness, .stops = random() % 2 == 0});
      faults += part.faults.size();
      doubts += part.doubts.size();
      all.add(part, "part" + std::to_string(index));
    }
    const Report report = decide(all, {});
    CHECK(report.faults.size() == faults);
    CHECK((report.verdict == Verdict::fail) == (faults > 0));
    CHECK((report.verdict == Verdict::pass) == (faults + doubts == 0));
  }
}

TEST_CASE("a gate that cannot apply is refused") {
  CHECK_THROWS_AS(require_gate_applies({.max_error = 1}, {}), Error);
  CHECK_THROWS_AS(require_gate_applies({.min_top1 = 1}, std::array{output_off_by(0)}), Error);
  CHECK_NOTHROW(require_gate_applies({.min_top1 = 1}, std::array{output_off_by(0, "logits")}));
}

TEST_CASE("two findings are one fault where their sites overlap, unless proofs differ") {
  const auto at = [](const std::string& module, Cause cause, bool proven) {
    return Finding{{{module}}, cause, proven};
  };
  const Finding known = at("layers.1.attn", Cause::rope, true);
  CHECK(is_same_fault(known, at("layers.1", Cause::unknown, false)));
  CHECK(is_same_fault(known, at("layers.1.attn.q", Cause::rope, true)));
  CHECK_FALSE(is_same_fault(known, at("layers.1.attn", Cause::mask, true)));
  CHECK_FALSE(is_same_fault(known, at("layers.10", Cause::rope, true)));
  CHECK_FALSE(is_same_fault(known, at("", Cause::unknown, false)));
}

TEST_CASE("every cause has a name that leads back to it") {
  for (int index = 0; index <= static_cast<int>(Cause::no_gate); ++index)
    CHECK(cause_named(cause_name(Cause(index))) == Cause(index));
  CHECK(cause_name(Cause::head_mapping) == "head-mapping");
}

}  // namespace
}  // namespace driftline
