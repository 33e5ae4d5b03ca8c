#include "trace/run.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "support/files.h"

namespace driftline {
namespace {

std::vector<Tensor>& rows_on(Source& source, int rank) {
  return source.rows[std::ranges::find(source.ranks, rank) - source.ranks.begin()];
}

}  // namespace

double Source::at(int rank, std::int64_t position) const {
  const std::int64_t width = rows[rank][known[0]].size();
  return rows[rank][position / width].at(position % width);
}

std::vector<float> Source::values(int rank) const {
  std::vector<float> all(element_count(shape));
  for (const std::int64_t row : known) {
    const Floats held(rows[rank][row]);
    std::ranges::copy(held, all.begin() + (row * held.size()));
    done_reading(memory_of(rows[rank][row]));
  }
  return all;
}

Source& Run::source_for(const std::string& key, const Record& record, std::int64_t rows) {
  const auto [found, is_new] = by_key_.try_emplace(key, sources.size());
  if (is_new) sources.push_back({&record});
  Source& source = sources[found->second];
  const auto at = std::ranges::lower_bound(source.ranks, record.rank);
  if (at == source.ranks.end() || *at != record.rank) {
    source.rows.emplace(source.rows.begin() + (at - source.ranks.begin()), rows);
    source.ranks.insert(at, record.rank);
  }
  return source;
}

void Run::put(const std::string& key, const Record& record, std::int64_t token, const Tensor& row) {
  Source& source = source_for(key, record, std::ssize(ids));
  Shape shape = row.shape;
  shape.insert(shape.begin(), std::ssize(ids));
  if (!std::exchange(source.by_token, true)) source.shape = shape;
  if (element_count(shape) == element_count(source.shape))
    rows_on(source, record.rank)[token] = row;
}

void Run::put_whole(const std::string& key, const Record& record) {
  Source& source = source_for(key, record, 1);
  source.shape = source.record->tensor.shape;
  if (record.tensor.shape == source.shape) rows_on(source, record.rank)[0] = record.tensor;
}

void Run::finish() {
  for (Source& source : sources) {
    for (std::int64_t row = 0; row < source.row_count(); ++row) {
      const auto holds = [&](const std::vector<Tensor>& rows) { return rows[row].data != nullptr; };
      if (std::ranges::all_of(source.rows, holds)) source.known.push_back(row);
    }
  }
  std::erase_if(sources, [](const Source& source) { return element_count(source.shape) == 0; });
  by_key_.clear();
}

void set_tokens(Run& run, std::vector<std::int64_t> ids, std::int64_t first) {
  const Shape shape{1, std::ssize(ids)};
  std::vector<double> values(ids.begin(), ids.end());
  run.inputs = {{"input_ids", make_tensor(DType::i64, shape, values)}};
  std::iota(values.begin(), values.end(), static_cast<double>(first));
  if (first != 0) run.inputs.push_back({"position_ids", make_tensor(DType::i64, shape, values)});
  run.ids = std::move(ids);
}

std::vector<std::string> keys_of(const ForwardPass& pass) {
  std::map<std::pair<int, std::string_view>, int> uses;
  std::vector<std::string> keys;
  for (const Record* record : pass.records)
    keys.push_back(record->name + "#" + std::to_string(uses[{record->rank, record->name}]++));
  return keys;
}

Run whole_pass(const ForwardPass& pass) {
  Run run;
  run.inputs = pass.inputs;
  run.steps = {pass.step};
  const std::vector<std::string> keys = keys_of(pass);
  for (std::size_t i = 0; i < keys.size(); ++i) run.put_whole(keys[i], *pass.records[i]);
  run.finish();
  return run;
}

Tensor taken(const Tensor& tensor, std::size_t axis, std::int64_t index) {
  Tensor view = sliced(tensor, axis, index, 1);
  view.shape.erase(view.shape.begin() + static_cast<std::ptrdiff_t>(axis));
  view.strides.erase(view.strides.begin() + static_cast<std::ptrdiff_t>(axis));
  return view;
}

}  // namespace driftline
