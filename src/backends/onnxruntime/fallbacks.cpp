#include "backends/onnxruntime/fallbacks.h"

#include <fmt/format.h>

#include <algorithm>

#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

// Where fused attention kernels, FlashAttention's among them, usually end.
constexpr std::int64_t kLargestFusedHead = 256;

constexpr const char* kOnDevice = "which a runtime that binds its inputs keeps on the device";

std::string device_reads(const PlacedNodes& group) {
  return group.device_inputs.empty()
             ? ""
             : fmt::format("it reads {}, {}", listed(group.device_inputs), kOnDevice);
}

// Of the attentions among the group's nodes.
std::string head_sizes(const PlacedNodes& group, const Placement& placement) {
  std::vector<std::string> sizes;
  for (const PlacedAttention& attention : placement.attention) {
    const std::string size = std::to_string(attention.head_size);
    if (contains(group.nodes, attention.node) && !contains(sizes, size)) sizes.push_back(size);
  }
  return sizes.empty() ? "" : "its head size is " + listed(sizes);
}

}  // namespace

void judge_placement(const Placement& placement, bool strict,
                     const std::function<std::string(const std::string&)>& module_of,
                     Evidence& evidence) {
  evidence.placements.push_back(placement);
  constexpr const char* kProof = "the engine's profile of the untouched run says so";
  if (!took_nodes(placement)) {
    evidence.faults.push_back(
        {.cause = Cause::provider,
         .proven = true,
         .summary =
             fmt::format("provider {} took no node of {}", placement.provider, placement.graph),
         .explanation = "every node fell back, so nothing was checked on that provider",
         .proof = kProof});
    return;
  }
  std::vector<std::string> readers;
  for (const PlacedNodes& group : placement.fallbacks) {
    if (group.on_shapes) continue;
    const std::string summary = fmt::format("{} falls back from {} to {}", group.operation,
                                            placement.provider, group.provider);
    const std::string heads = head_sizes(group, placement);
    const std::string harm = heads.empty() ? device_reads(group) : heads;
    if (!strict && !heads.empty() && group.operation != "Softmax")
      evidence.warnings.push_back(
          fmt::format("{} in node {}; {}", summary, listed(group.nodes, 1), heads));
    if (!group.device_inputs.empty())
      readers.push_back(group.operation + " reads " + listed(group.device_inputs, 1));
    const auto is_known = [&](const Finding& fault) { return fault.site.nodes == group.nodes; };
    if (!strict || std::ranges::any_of(evidence.faults, is_known)) continue;
    Finding fault{
        .site = {.node = group.nodes[0], .nodes = group.nodes},
        .cause = Cause::provider,
        .proven = true,
        .summary = summary,
        .explanation = fmt::format("it takes {:.2g}% of the time{}", 100 * group.time_share,
                                   harm.empty() ? "" : "; " + harm),
        .proof = kProof};
    for (const std::string& node : group.nodes) {
      add_new(fault.site.modules, {module_of(node)});
    }
    evidence.faults.push_back(std::move(fault));
  }
  if (!strict && !readers.empty()) {
    evidence.warnings.push_back(fmt::format("fallbacks of {} read inputs, {}: {}", placement.graph,
                                            kOnDevice, listed(readers, 6)));
  }
  const auto large = std::ranges::find_if(placement.attention, [&](const PlacedAttention& entry) {
    return entry.head_size > kLargestFusedHead && entry.provider == placement.provider;
  });
  if (large != placement.attention.end()) {
    evidence.warnings.push_back(
        fmt::format("{} has head size {}; most fused attention kernels end at {}, so a "
                    "slower one may run",
                    large->node, large->head_size, kLargestFusedHead));
  }
}

}  // namespace driftline
