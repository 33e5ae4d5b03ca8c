#include "graph/cache_ports.h"

#include <algorithm>
#include <cctype>
#include <deque>
#include <set>
#include <tuple>

#include <array>
#include "graph/operators.h"
#include "support/text.h"

namespace driftline::onnx {
namespace {

// The words and numbers of a name, less those that only say which way it goes.
std::vector<std::string> stem(const std::string& name) {
  static const std::set<std::string, std::less<>> directions{
      "past", "present", "presents", "new",   "next",   "prev",    "previous",
      "old",  "in",      "out",      "input", "output", "updated", "orig"};
  std::string text = lower_case(name);
  for (const std::string_view both : {"key_values", "key_value"}) {
    if (const std::size_t at = text.find(both); at != std::string::npos)
      text.erase(at, both.size());
  }
  std::vector<std::string> words{""};
  for (const unsigned char letter : text) {
    const bool turns = !words.back().empty() && (std::isdigit(letter) != 0) !=
                                                    (std::isdigit(words.back().back() & 0xFF) != 0);
    if (std::isalnum(letter) == 0 || turns) words.emplace_back();
    if (std::isalnum(letter) != 0) words.back() += static_cast<char>(letter);
  }
  std::erase_if(words,
                [](const std::string& word) { return word.empty() || directions.contains(word); });
  std::ranges::sort(words);
  return words;
}

// Lengths may differ along one axis, since a cache grows.
bool could_feed(const Port& output, const Port& input) {
  if (output.type != input.type || output.name.ends_with("logits")) return false;
  if (!output.shape || !input.shape) return true;
  if (output.shape->size() != input.shape->size() || input.shape->size() < 2) return false;
  int differing = 0;
  for (std::size_t axis = 0; axis < input.shape->size(); ++axis) {
    const std::int64_t in = (*input.shape)[axis].size;
    const std::int64_t out = (*output.shape)[axis].size;
    differing += in >= 0 && out >= 0 && in != out ? 1 : 0;
  }
  return differing == 0 || (differing == 1 && input.shape->size() > 3);
}

// The number of nodes on the shortest path to each output that `input` reaches.
std::map<std::string, int> distances(const Flow& flow, const std::string& input) {
  constexpr int kFarthest = 24;
  std::map<std::string, int> found;
  std::set<int> seen;
  for (std::deque<std::pair<std::string, int>> waiting{{input, 0}}; !waiting.empty();
       waiting.pop_front()) {
    const auto [name, distance] = waiting.front();
    if (flow.value(name).is_output) found.emplace(name, distance);
    for (const int index : flow.value(name).consumers) {
      const Node& node = flow.node(index);
      if (distance == kFarthest || reads_only_shape(node) || !seen.insert(index).second) continue;
      for (const std::string& output : node.outputs)
        waiting.emplace_back(output, distance + (node.op == "Identity" ? 0 : 1));
    }
  }
  return found;
}

}  // namespace

std::map<std::string, std::string> link_cache(const Flow& step, const Graph& prefill) {
  const Graph& graph = step.model().graph;
  std::map<std::vector<std::string>, std::string> by_stem;
  for (const Graph* source : {&graph, &prefill}) {
    for (const Port& output : source->outputs) {
      if (is_signal(output)) by_stem.emplace(stem(output.name), output.name);
    }
  }
  by_stem.erase(std::vector<std::string>());
  std::map<std::string, std::string> links;
  std::set<std::string> taken;
  for (const Port& input : graph.inputs) {
    const auto named = by_stem.find(stem(input.name));
    if (is_signal(input) && named != by_stem.end() && taken.insert(named->second).second)
      links[input.name] = named->second;
  }
  // A fused attention is as near to its keys as to its values; their order then decides.
  constexpr int kUnreached = 1000;
  std::vector<std::tuple<int, std::size_t, std::size_t>> options;
  for (std::size_t in = 0; in < graph.inputs.size() && graph.outputs.size() > 1; ++in) {
    const Port& input = graph.inputs[in];
    if (!is_signal(input) || links.contains(input.name) || input.name.ends_with("embeds") ||
        input.name.find("hidden_state") != std::string::npos)
      continue;
    const std::map<std::string, int> reached = distances(step, input.name);
    for (std::size_t out = 0; out < graph.outputs.size(); ++out) {
      const auto path = reached.find(graph.outputs[out].name);
      if (could_feed(graph.outputs[out], input) &&
          (out > 0 || input.shape.value_or(std::vector<Dimension>()).size() > 3))
        options.emplace_back(path != reached.end() ? path->second : kUnreached, in, out);
    }
  }
  std::ranges::sort(options);
  for (const auto& [distance, in, out] : options) {
    if (!links.contains(graph.inputs[in].name) && taken.insert(graph.outputs[out].name).second)
      links[graph.inputs[in].name] = graph.outputs[out].name;
  }
  return links;
}

bool is_named_as_present(const std::string& output) {
  const std::string name = lower_case(output);
  return std::ranges::any_of(
      std::array{"present", "past", "cache", "key_values"},
      [&](const char* word) { return name.find(word) != std::string::npos; });
}

MaskUse mask_use(const Flow& flow) {
  MaskUse use;
  std::vector<std::string> waiting;
  for (const Port& input : flow.model().graph.inputs) {
    if (input.name.find("mask") != std::string::npos && !input.name.starts_with("encoder"))
      waiting.push_back(input.name);
  }
  while (!waiting.empty()) {
    const std::vector<int>& readers = flow.value(waiting.back()).consumers;
    waiting.pop_back();
    for (const int index : readers) {
      const Node& node = flow.node(index);
      use.counts |= node.op == "CumSum";
      if (is_one_of(node, {"Cast", "Identity"})) waiting.push_back(node.outputs[0]);
    }
  }
  use.compacts = std::ranges::any_of(
      flow.live(), [&](int index) { return flow.node(index).op == "GroupQueryAttention"; });
  use.counts |= use.compacts;
  return use;
}

}  // namespace driftline::onnx
