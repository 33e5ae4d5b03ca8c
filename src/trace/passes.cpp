#include "trace/passes.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "driftline/error.h"
#include "support/lists.h"

namespace driftline {

const Tensor* ForwardPass::input(std::initializer_list<std::string_view> names) const {
  const auto found = std::ranges::find_first_of(inputs, names, {}, &NamedTensor::name);
  return found == inputs.end() ? nullptr : &found->tensor;
}

const Tensor* ForwardPass::ids() const {
  const Tensor* found = input({"input_ids", "tokens", "token_ids", "ids", "idx"});
  return found != nullptr && !is_float(found->dtype) ? found : nullptr;
}

std::vector<ForwardPass> passes_of(std::span<const Record* const> records, std::string_view stream,
                                   bool (*is_input)(const Record&)) {
  std::map<std::pair<int, int>, ForwardPass> by_rank;
  for (const Record* record : records) {
    if (record->stream != stream) continue;
    ForwardPass& pass = by_rank[{record->step, record->rank}];
    pass.step = record->step;
    if (!is_input(*record)) {
      pass.records.push_back(record);
    } else if (pass.input({record->name}) == nullptr) {
      pass.inputs.push_back({record->name, record->tensor});
    }
  }
  // Data-parallel ranks have tokens of their own. Later pipeline stages may have none.
  std::vector<ForwardPass> passes;
  for (auto& entry : by_rank) {
    ForwardPass& pass = entry.second;
    const auto step = std::ranges::equal_range(passes, pass.step, {}, &ForwardPass::step);
    const auto same = std::ranges::find_if(step, [&](const ForwardPass& held) {
      return pass.ids() == nullptr || held.ids() == nullptr || identical(*pass.ids(), *held.ids());
    });
    if (same == step.end()) {
      passes.push_back(std::move(pass));
    } else {
      append(same->records, pass.records);
    }
  }
  return passes;
}

std::vector<std::string> streams_of(const Trace& trace) {
  std::set<std::string_view> names;
  for (const Record& record : trace.records) names.insert(record.stream);
  std::vector<std::string> streams(names.begin(), names.end());
  std::ranges::stable_partition(streams, [](const std::string& name) { return name != "draft"; });
  return streams;
}

std::string forced_tokens(const Trace& trace) {
  std::vector<std::string> lines;
  for (const Record& record : trace.records) {
    const Tensor& ids = record.tensor;
    const bool decoded = record.name == "input_ids" && record.step > 0 && record.rank == 0 &&
                         record.stream != "draft";
    if ((record.name != "generated_ids" && !decoded) || ids.shape.size() != 2 || ids.size() == 0)
      continue;
    lines.resize(std::max<std::size_t>(lines.size(), ids.shape[0]));
    for (std::int64_t i = 0; i < ids.size(); ++i) {
      std::string& line = lines[i / ids.shape[1]];
      line += fmt::format("{}{:.0f}", line.empty() ? "" : " ", ids.at(i));
    }
  }
  if (lines.empty()) {
    throw Error("the dump holds no generated tokens")
        .at(trace.path)
        .help("give Edge-LLM's golden dump, or a recording of one call of `generate`");
  }
  std::string text;
  for (const std::string& line : lines) text += line + "\n";
  return text;
}

}  // namespace driftline
