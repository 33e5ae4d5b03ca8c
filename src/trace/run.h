// One forward pass of the reference, and what a dump holds of it.
//
// A causal model gives a token the same values whether it is prefilled, decoded, packed with other
// requests or verified in a batch. So each request's tokens are gathered from all the passes that
// touched it, the reference runs once on the whole sequence, and each dumped tensor becomes rows
// of that run. Any other model has a run for each pass.
#pragma once
#include <map>
#include <string>
#include <vector>

#include "trace/passes.h"

namespace driftline {

// One dumped name, gathered over ranks and passes. Points into the trace.
struct Source {
  const Record* record = nullptr;  // the first
  Shape shape;                     // on one rank; in a sequence, tokens lead
  bool by_token = false;
  bool cache = false;                     // keys or values that later steps read
  std::vector<int> ranks;                 // the processes that hold it
  std::vector<std::vector<Tensor>> rows;  // by rank, then by token; one row if not by token
  std::vector<std::int64_t> known;        // the rows that every rank holds; the rest are empty

  [[nodiscard]] std::int64_t row_count() const { return std::ssize(rows[0]); }
  [[nodiscard]] double at(int rank, std::int64_t position) const;
  // Rows that are not known read as zeros.
  [[nodiscard]] std::vector<float> values(int rank) const;
};

struct Run {
  std::vector<NamedTensor> inputs;  // the reference's; empty if the user's are to be used
  std::vector<Source> sources;      // in execution order, if the dump keeps it
  std::vector<std::int64_t> ids;    // of a sequence
  std::vector<int> steps;           // for each of its tokens, or one for a whole pass
  bool guessed = false;             // the tokens after the prompt were not in the dump

  // Adds one row on one rank. `key` tells apart the uses of one name.
  void put(const std::string& key, const Record& record, std::int64_t token, const Tensor& row);
  void put_whole(const std::string& key, const Record& record);
  // Call it once, last.
  void finish();

 private:
  Source& source_for(const std::string& key, const Record& record, std::int64_t rows);

  std::map<std::string, std::size_t> by_key_;
};

// Sets `ids`, and the inputs that feed them from position `first` on.
void set_tokens(Run& run, std::vector<std::int64_t> ids, std::int64_t first = 0);

// The name of each record, numbered where a rank repeats it.
std::vector<std::string> keys_of(const ForwardPass& pass);

Run whole_pass(const ForwardPass& pass);

// The tensor without that axis, at that index.
Tensor taken(const Tensor& tensor, std::size_t axis, std::int64_t index);

}  // namespace driftline
