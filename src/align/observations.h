// The ways to read each dumped tensor as one value of the reference, and what its name suggests.
#pragma once
#include <memory>

#include "align/layout.h"
#include "reference/graph.h"
#include "trace/ranks.h"
#include "trace/run.h"

namespace driftline {

// Where readings of one shape are sampled. Those that share a sampling share the reference's
// samples.
struct Sampling {
  Shape shape;
  bool by_token = false;
  std::vector<std::int64_t> positions;
};

struct Assembly {
  Joining joining;
  std::shared_ptr<const Sampling> sampling;
  std::vector<float> samples;
};

// A whole tensor, or one projection of a fused one.
struct Observation {
  const Source* source = nullptr;
  std::vector<Assembly> readings;  // likeliest first
  int parts = 0;                   // into how many its source was cut, if it is such a part
  ValueId named = -1;              // the value that its name stands for, if its size fits
  bool firm = false;               // an output or a cache: it is that value, whatever it holds
  std::string scope;               // a module that its name or the engine's graph places it in

  [[nodiscard]] const std::string& name() const { return source->record->name; }
};

// What the engine's graph says of its tensors, by name.
struct GraphMap {
  struct Entry {
    std::string module;   // as the exporter saw it
    std::string weight;   // the stored weight that its node applies
    bool leaves = false;  // it is the module's result
    int order = 0;
  };
  std::map<std::string, Entry> tensors;
};

// Reads an ONNX file. Its operators need not be known, and nothing in it is run.
GraphMap read_graph_map(const std::filesystem::path& path);

// Borrows `run`. Integer tensors are left out: near ties decide them.
std::vector<Observation> observe(const Run& run, const ReferenceGraph& graph, const GraphMap& map);

// The ways in which a value of that shape may lie in a sampled tensor, likeliest first. Each gives
// the value's position for a position in the tensor.
std::vector<Layout> layouts_for(const Sampling& sampling, const Shape& value);

// The matmul with a weight that makes `value`, seen through moves; -1 if none does.
int matmul_behind(const ReferenceGraph& graph, ValueId value);

// An observation as one of the reference's values.
struct TensorMatch {
  const Observation* observation = nullptr;
  ValueId value = -1;
  const Assembly* reading = nullptr;
  Layout layout;
  double distance = 2;  // as sample_distance
  bool by_name = false;

  // One element of the result for each of the reading's.
  template <typename T>
  [[nodiscard]] std::vector<T> arranged(std::vector<T> elements) const {
    if (layout.shape.size() == 1) return elements;
    std::vector<T> result(elements.size());
    for (std::int64_t i = 0; i < std::ssize(elements); ++i)
      result[layout.position(i)] = elements[i];
    return result;
  }

  // In the value's order: what the dump holds, and which of its entries are unknown (empty if
  // none are). Where ranks hold copies or partial sums, `rank` picks one of them.
  [[nodiscard]] std::vector<float> values(int rank = -1) const;
  [[nodiscard]] std::vector<std::uint8_t> unknown() const;
};

// `values` as a tensor like `expected`, whose entries stand in for the unknown ones.
Tensor filled_from(const Tensor& expected, std::vector<float> values,
                   const std::vector<std::uint8_t>& unknown);

}  // namespace driftline
