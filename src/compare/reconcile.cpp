#include "compare/reconcile.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "align/layout.h"
#include "compare/order.h"
#include "driftline/drift.h"
#include "formats/listing.h"
#include "formats/spool.h"
#include "judge/margins.h"
#include "support/files.h"
#include "support/text.h"
#include "trace/passes.h"
#include "trace/ranks.h"

namespace driftline {
namespace {

constexpr int kSamples = 128;

using Notes = std::vector<std::string>;

std::vector<float> content_of(const ForwardPass& pass) {
  std::vector<float> content = Floats(*pass.ids()).copy();
  for (const Tensor* more : {pass.positions(), pass.input({"seq_lens"})}) {
    if (more != nullptr) std::ranges::copy(Floats(*more), std::back_inserter(content));
  }
  return content;
}

// Whether it reads a cache that earlier passes wrote.
bool continues(const ForwardPass& pass) {
  const Tensor* mask = pass.input({"attention_mask"});
  if (mask != nullptr && mask->shape.size() == 2) return mask->size() > pass.ids()->size();
  const Tensor* positions = pass.positions();
  return positions != nullptr && positions->size() > 0 && std::ranges::min(Floats(*positions)) > 0;
}

// Maps the candidate's steps to the reference's with the same tokens. A pass that reads a cache
// pairs only if the one before it did, since the same token may follow another history.
std::map<int, int> pair_steps(const std::vector<ForwardPass>& reference,
                              const std::vector<ForwardPass>& candidate) {
  std::map<std::vector<float>, std::set<std::size_t>> free;
  for (std::size_t i = 0; i < reference.size(); ++i) free[content_of(reference[i])].insert(i);
  std::map<int, int> steps;
  std::size_t expected = 0;
  for (const ForwardPass& pass : candidate) {
    std::set<std::size_t>& same = free[content_of(pass)];
    const auto found = continues(pass) ? same.find(expected) : same.begin();
    expected = reference.size();
    if (found == same.end()) continue;
    steps[pass.step] = reference[*found].step;
    expected = *found + 1;
    same.erase(found);
  }
  return steps;
}

void renumber(const Trace& reference, Trace& candidate, const std::string& stream, Notes& notes) {
  const auto passes = [&](const Trace& trace) {
    std::vector<const Record*> inputs;
    for (const Record& record : trace.records) {
      if (record.rank == 0 && is_input(record)) inputs.push_back(&record);
    }
    std::vector<ForwardPass> found = passes_of(inputs, stream, is_input);
    std::erase_if(found, [](const ForwardPass& pass) { return pass.ids() == nullptr; });
    return found;
  };
  const std::vector<ForwardPass> ref = passes(reference);
  const std::vector<ForwardPass> got = passes(candidate);
  const std::map<int, int> steps = pair_steps(ref, got);
  const bool moved =
      std::ranges::any_of(steps, [](const auto& pair) { return pair.first != pair.second; });
  if (steps.empty() || (!moved && steps.size() == got.size())) return;
  const int past = std::min(ref.back().step, 1 << 30) + 1;
  for (Record& record : candidate.records) {
    const auto paired = steps.find(record.step);
    if (record.stream == stream)
      record.step = paired != steps.end() ? paired->second : past + (record.step % (1 << 29));
  }
  notes.push_back(fmt::format(
      "{} of the candidate's {}{} had the same tokens as one of the reference's, and only those "
      "were compared",
      steps.size(), counted(std::ssize(got), "step"), stream.empty() ? "" : " in " + stream));
}

// One name in one step, on every rank that has it.
struct RankGroup {
  std::vector<const Record*> records;
  Joining joining;

  [[nodiscard]] RankElement element() const {
    return [this](int rank, std::int64_t position) { return records[rank]->tensor.at(position); };
  }

  [[nodiscard]] std::vector<Joining> ways() const {
    const Tensor& first = records[0]->tensor;
    const bool alike = std::ranges::all_of(
        records, [&](const Record* r) { return r->tensor.shape == first.shape; });
    const int ranks = alike && first.size() > 0 ? static_cast<int>(records.size()) : 1;
    return joinings(first.shape, ranks, 0, sample_positions(first.size(), kSamples), element());
  }

  [[nodiscard]] std::vector<float> samples(const Joining& way) const {
    std::vector<float> values;
    for (const std::int64_t position : sample_positions(element_count(way.shape), kSamples))
      values.push_back(static_cast<float>(way.at(position, element())));
    return values;
  }
};

using Key = std::tuple<std::string, int, std::string, int>;  // stream, step, name, use

// A trace's groups, in the order of their first records.
struct Groups {
  std::vector<RankGroup> list;
  std::map<Key, std::size_t> index;

  explicit Groups(const Trace& trace) {
    std::map<std::pair<Key, int>, int> uses;
    for (const Record& record : trace.records) {
      Key key{record.stream, record.step, record.name, 0};
      std::get<3>(key) = uses[{key, record.rank}]++;
      const auto [found, is_new] = index.try_emplace(key, list.size());
      (is_new ? list.emplace_back() : list[found->second]).records.push_back(&record);
    }
    for (RankGroup& group : list) group.joining = group.ways()[0];
  }
};

// Picks the way of joining each side's ranks under which the two are closest. If none makes them
// alike, the likeliest stays, so that a wrong tensor is still compared.
void choose_joinings(RankGroup& reference, RankGroup& candidate) {
  double least = 3;
  const std::vector<Joining> candidate_ways = candidate.ways();
  for (const Joining& way : reference.ways()) {
    const std::vector<float> samples = reference.samples(way);
    for (const Joining& other : candidate_ways) {
      if (element_count(way.shape) != element_count(other.shape)) continue;
      const double distance =
          std::min(sample_distance(samples, candidate.samples(other)), kUnrelated);
      if (distance < 0.9 * least) {
        reference.joining = way;
        candidate.joining = other;
        least = distance;
      }
    }
  }
}

// Joined tensors go to a spool, so that they need not all be in memory.
std::vector<Record> joined(const Groups& groups) {
  Spool spool;
  std::vector<Record> records;
  for (const RankGroup& group : groups.list) {
    Record& record = records.emplace_back(*group.records[0]);
    record.rank = 0;
    if (group.joining.kind == Joining::Kind::copies) continue;
    std::vector<std::vector<float>> parts;
    for (const Record* part : group.records) {
      parts.push_back(Floats(part->tensor).copy());
      done_reading(memory_of(part->tensor));
    }
    const Tensor whole = converted(make_tensor(group.joining.shape, group.joining.apply(parts)),
                                   record.tensor.dtype);
    spool.append(
        {reinterpret_cast<const char*>(whole.data), static_cast<std::size_t>(whole.bytes())});
  }
  ByteReader bytes = spool.finish("the joined ranks");
  for (std::size_t i = 0; i < records.size(); ++i) {
    const Joining& joining = groups.list[i].joining;
    if (joining.kind != Joining::Kind::copies)
      records[i].tensor = bytes.tensor(records[i].name, records[i].tensor.dtype, joining.shape);
  }
  return records;
}

std::set<int> ranks_of(const Trace& trace) {
  std::set<int> ranks;
  for (const Record& record : trace.records) ranks.insert(record.rank);
  return ranks;
}

// Two ranks may be two stages on one side and two shards on the other.
bool ranks_differ(const Trace& reference, const Trace& candidate) {
  const std::set<int> ref = ranks_of(reference);
  if (ref != ranks_of(candidate) || ref.size() < 2) return ref != ranks_of(candidate);
  const auto names = [&](const Trace& trace) {
    std::set<std::string_view> found;
    for (const Record& record : trace.records) {
      if (record.rank == *ref.begin()) found.insert(record.name);
    }
    return found.size();
  };
  return 3 * std::min(names(reference), names(candidate)) <
         2 * std::max(names(reference), names(candidate));
}

void join_ranks(Trace& reference, Trace& candidate, Notes& notes) {
  notes.push_back(
      fmt::format("the reference has {} and the candidate {}; each side's tensors were joined",
                  counted(std::ssize(ranks_of(reference)), "rank"), ranks_of(candidate).size()));
  Groups ref(reference);
  Groups got(candidate);
  for (const auto& [key, index] : ref.index) {
    if (const auto other = got.index.find(key); other != got.index.end())
      choose_joinings(ref.list[index], got.list[other->second]);
  }
  reference.records = joined(ref);
  candidate.records = joined(got);
}

// Unless tokens were forced, two greedy runs part at the first near tie. The first layer's values
// of a token depend on little else, so they show whether it was the same.
void drop_other_tokens(Trace& reference, Trace& candidate, Notes& notes) {
  std::map<std::pair<std::string, int>, const Tensor*> ref;
  for (const Record& record : reference.records) ref[{record.name, record.step}] = &record.tensor;
  std::map<int, int> parted;  // by row: the step
  std::map<int, int> picked;
  const auto generated = std::ranges::find(reference.records, "generated_ids", &Record::name);
  for (const Record& record : candidate.records) {
    if (generated == reference.records.end()) break;
    std::string_view name = record.name;
    const int row = take_number(name, "row_").value_or(-1);
    const Tensor& ids = generated->tensor;
    if (name == ".pick" && ids.shape.size() == 2 && row < ids.shape[0] &&
        record.step < ids.shape[1] && record.tensor.size() == 1 &&
        record.tensor.at(0) != ids.at((row * ids.shape[1]) + record.step))
      picked[row] = record.step;
    const auto own = ref.find({record.name, record.step});
    if (name != ".layer_0.value" || !picked.contains(row) || own == ref.end() ||
        own->second->shape != record.tensor.shape || record.tensor.size() == 0)
      continue;
    const auto newest = [](const Tensor& cache) { return sliced(cache, 1, cache.shape[1] - 1, 1); };
    if (measure_drift(newest(*own->second), newest(record.tensor)).relative_l2() > 0.3)
      parted.try_emplace(row, record.step);
    picked.erase(row);
  }
  for (Trace* trace : {&reference, &candidate}) {
    std::erase_if(trace->records, [&](const Record& record) {
      std::string_view name = record.name;
      const auto row = parted.find(take_number(name, "row_").value_or(-1));
      return name == ".pick" || (row != parted.end() && record.step >= row->second) ||
             (record.role == Role::input && reference.metadata.contains("num_layers") !=
                                                candidate.metadata.contains("num_layers"));
    });
    for (Record& record : trace->records) {
      if (record.name.ends_with(".length") && record.step == 0) record.role = Role::input;
    }
  }
  for (const auto& [row, step] : parted)
    notes.push_back(
        fmt::format("row {} was fed other tokens from step {} on, which were not compared; see "
                    "`inspect --forced-tokens`",
                    row, step));
}

}  // namespace

std::vector<std::string> reconcile(Trace& reference, Trace& candidate) {
  Notes notes;
  if (reference.format == "edge-llm" && candidate.format == "edge-llm") {
    drop_other_tokens(reference, candidate, notes);
    return notes;
  }
  for (const std::string& stream : streams_of(reference))
    renumber(reference, candidate, stream, notes);
  if (ranks_differ(reference, candidate)) join_ranks(reference, candidate, notes);
  return notes;
}

}  // namespace driftline
