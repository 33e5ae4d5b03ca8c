#include "generate/sizes.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "engine/feeds.h"
#include "support/lists.h"
#include "support/progress.h"

namespace driftline {
namespace {

constexpr int kIntegerDraws = 3;
constexpr std::int64_t kLongestDoubled = 64;
constexpr std::size_t kMostTextInputs = 4;  // ids, mask, types and positions; no picture among them
constexpr std::int64_t kUsualStride = 32;  // of a vision model, whose sizes must be multiples of it

// The axes of the inputs that must have one size, since they have one name.
struct DynamicAxis {
  std::string label;
  std::int64_t size = 0;
  std::vector<std::pair<std::string, std::size_t>> places;
};

std::vector<DynamicAxis> dynamic_axes(const Signature& signature, const TensorMap& feeds) {
  std::vector<DynamicAxis> axes;
  for (const Port& input : signature.inputs) {
    const auto fed = feeds.find(input.name);
    if (!input.shape || fed == feeds.end() || fed->second.size() == 0) continue;
    for (std::size_t axis = 0; axis < input.shape->size(); ++axis) {
      const auto& [declared, name] = (*input.shape)[axis];
      if (declared >= 0) continue;
      const std::int64_t size = fed->second.shape[axis];
      const std::string label = name.empty() ? fmt::format("{} of {}", axis, input.name) : name;
      const auto known = std::ranges::find_if(axes, [&](const DynamicAxis& other) {
        return other.label == label && other.size == size;
      });
      (known != axes.end() ? *known : axes.emplace_back(DynamicAxis{label, size}))
          .places.emplace_back(input.name, axis);
    }
  }
  return axes;
}

// The likeliest to suit the reference come first.
Shape other_sizes(std::int64_t size, bool many, bool qualifies) {
  const std::int64_t unit = size % kUsualStride == 0 && size > kUsualStride ? kUsualStride : 1;
  const std::int64_t smaller = size * 3 / 4 / unit * unit;
  Shape sizes{smaller > 1 ? smaller : size + 1};
  // An edit may hold only below a size that it kept, or where no axis can be squeezed away.
  if (qualifies)
    add_new(sizes, {size + unit + (size <= kLongestDoubled ? size / unit * unit : 0), 1});
  if (many) add_new(sizes, {size + unit, size / 2, size - 1, size + 1, 1, 2, 3});
  std::erase_if(sizes, [&](std::int64_t other) { return other < 1 || other == size; });
  return sizes;
}

// A repeat is moved along by one entry, so that no two rows are equal.
Tensor with_size(const Tensor& tensor, std::size_t axis, std::int64_t size) {
  const std::int64_t held = tensor.shape[axis];
  if (size <= held) return contiguous(sliced(tensor, axis, 0, size));
  Shape shape = tensor.shape;
  shape[axis] = size;
  const std::int64_t inner = row_major_strides(shape)[axis];
  std::vector<double> values(element_count(shape));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const std::int64_t index = i / inner % size;
    const std::int64_t moved = is_float(tensor.dtype) ? index / held : 0;
    values[i] =
        tensor.at((((i / inner / size * held) + (index % held)) * inner) + ((i + moved) % inner));
  }
  return make_tensor(tensor.dtype, shape, values);
}

// Its values in another order, so that they stay as likely as they were.
Tensor shuffled(const Tensor& tensor, std::mt19937& random) {
  std::vector<double> values(tensor.size());
  for (std::int64_t i = 0; i < tensor.size(); ++i) values[i] = tensor.at(i);
  std::ranges::shuffle(values, random);
  return make_tensor(tensor.dtype, tensor.shape, values);
}

// Each value moved some way towards zero, so that it keeps its sign and stays in its range.
Tensor shrunk(const Tensor& tensor, std::mt19937& random) {
  std::uniform_real_distribution<double> share(0.5, 1);
  std::vector<double> values(tensor.size());
  for (std::int64_t i = 0; i < tensor.size(); ++i) values[i] = tensor.at(i) * share(random);
  return make_tensor(tensor.dtype, tensor.shape, values);
}

// Integers from its own range.
Tensor redrawn(const Tensor& tensor, std::mt19937& random) {
  const auto [least, most] = std::ranges::minmax(Floats(tensor));
  std::uniform_int_distribution<std::int64_t> draw(static_cast<std::int64_t>(least),
                                                   static_cast<std::int64_t>(most));
  std::vector<double> values(tensor.size());
  for (double& value : values) value = static_cast<double>(draw(random));
  return make_tensor(tensor.dtype, tensor.shape, values);
}

std::set<std::string> lines_run(const ReferenceGraph& graph) {
  std::set<std::string> lines;
  for (const Operation& operation : graph.operations) lines.insert(operation.source);
  return lines;
}

// A trace keeps only the branch that it took.
void blame_new_branch(Reference& reference, const std::set<std::string>& before, Finding& fault) {
  if (fault.cause != Cause::unknown || before.empty()) return;
  reference.record(false);
  const ReferenceGraph& graph = reference.graph();
  const auto added = std::ranges::find_if(graph.operations, [&](const Operation& operation) {
    return !operation.source.empty() && !before.contains(operation.source);
  });
  if (added == graph.operations.end()) return;
  fault.cause = Cause::traced_shape;
  fault.site.modules = {added->module};
  fault.site.source = added->source;
  fault.site.operation = added->name;
  fault.explanation = "the reference runs " + added->name +
                      " only at this size, and a trace keeps only the branch that it took; " +
                      fault.explanation;
}

// Returns false if the reference does not take those inputs.
bool attempt(Generation& generation, const TensorMap& feeds, int steps = 0, const char* what = "") {
  const Session& session = generation.session();
  InputSources sources{{.seed = session.request.inputs.seed}};
  for (const auto& [name, tensor] : feeds) sources.tensors.push_back({name, tensor});
  const std::set<std::string> lines = session.reference.steps_taken() == 0
                                          ? lines_run(session.reference.graph())
                                          : std::set<std::string>();
  const auto taken = generation.rehearse(sources, session.engine.traits().convention);
  if (!taken) return false;
  const PreparedInputs& inputs = *taken;
  std::vector<Finding>& faults = session.evidence.faults;
  try {
    session.engine.run(inputs, Phase::prefill, true);
  } catch (const WorkerLost& lost) {
    faults.push_back(session.engine.explain_crash(lost));
  } catch (const Error& error) {
    faults.push_back(session.engine.explain_refusal(error));
    blame_new_branch(session.reference, lines, faults.back());
  }
  const std::string input = what + describe_feeds(inputs.feeds);
  const std::size_t known = session.evidence.doubts.size();
  if (faults.empty()) generation.judge(inputs, {.steps = steps, .rehearsed = true, .input = input});
  for (Finding& fault : faults) fault.site.input = input;
  for (Finding& doubt : std::span(session.evidence.doubts).subspan(known))
    doubt.summary += ", with " + input;
  ++session.evidence.coverage.trials;
  return true;
}

}  // namespace

bool has_dynamic_axes(const Signature& signature) {
  return std::ranges::any_of(signature.inputs, [](const Port& input) {
    return input.shape && contains(*input.shape, -1, &onnx::Dimension::size);
  });
}

void try_other_values(Generation& generation, const PreparedInputs& first, int steps, int seed) {
  const Session& session = generation.session();
  if (!session.evidence.faults.empty() || !session.evidence.doubts.empty()) return;
  std::mt19937 random(seed);
  const auto feeds = [&](bool integers) {
    TensorMap made;
    for (const Port& input : session.engine.signature().inputs) {
      if (contains(first.states, input.name) || !first.feeds.contains(input.name)) continue;
      const Tensor& given = first.feeds.at(input.name);
      const bool is_text = input.name.ends_with("input_ids") &&
                           first.feeds.size() <= first.states.size() + kMostTextInputs;
      const bool counts = integers && given.dtype != DType::boolean && !is_float(given.dtype) &&
                          given.size() > 1 && !input.name.ends_with("mask");
      made[input.name] = is_signal(input) || is_text ? shuffled(given, random)
                                                     : (counts ? redrawn(given, random) : given);
    }
    return made;
  };
  if (!attempt(generation, feeds(false), steps, "other values of "))
    session.evidence.coverage.unexercised.emplace_back(
        "other values of the inputs (the reference refused them)");
  // A mean is the same in any order, and many a wrong edit fits so few values.
  const auto is_small = [](const OutputError& output) { return output.size < kTellingValues; };
  if (session.evidence.faults.empty() && std::ranges::any_of(session.evidence.outputs, is_small)) {
    TensorMap smaller = feeds(false);
    for (const Port& input : session.engine.signature().inputs) {
      if (smaller.contains(input.name) && is_signal(input))
        smaller[input.name] = shrunk(smaller[input.name], random);
    }
    attempt(generation, smaller, steps, "other values of ");
  }
  // Lengths and indices have few values, so a wrong repair may fit one set of them.
  const bool has_integers = std::ranges::any_of(
      first.feeds, [](const auto& feed) { return !is_float(feed.second.dtype); });
  for (int draw = 0;
       draw < kIntegerDraws && has_integers && first.added == 0 && session.evidence.faults.empty();
       ++draw)
    attempt(generation, feeds(true), steps, "other values of ");
}

void sweep_sizes(Generation& generation, const PreparedInputs& first, bool many) {
  Evidence& evidence = generation.session().evidence;
  const bool mends = generation.session().request.mending != nullptr;
  for (const DynamicAxis& axis :
       dynamic_axes(generation.session().engine.signature(), first.feeds)) {
    bool tried = false;
    const auto try_size = [&](std::int64_t size) {
      show_progress("trying other sizes");
      TensorMap feeds = first.feeds;
      for (const auto& [name, place] : axis.places)
        feeds[name] = with_size(feeds[name], place, size);
      tried |= attempt(generation, feeds);
    };
    const Shape sizes = other_sizes(axis.size, many, mends);
    for (const std::int64_t size : sizes) {
      if (!evidence.faults.empty() || !evidence.doubts.empty()) return;
      try_size(size);
    }
    // A table of integers, such as a graph's edges, may index this axis, so that it can only grow.
    if (!tried && first.added > 0 && !contains(sizes, axis.size + 1)) try_size(axis.size + 1);
    if (!tried)
      evidence.coverage.unexercised.push_back("other sizes of axis " + axis.label +
                                              " (the reference refused those tried)");
  }
}

}  // namespace driftline
