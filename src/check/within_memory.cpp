#include "check/within_memory.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "engine/provider.h"
#include "engine/table.h"
#include "graph/gguf_parts.h"
#include "graph/lower.h"
#include "graph/read.h"
#include "support/memory.h"
#include "support/text.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

// No PyTorch starts in less, and a CPU build with transformers, the workers and the tensors of a
// short input stay under the second.
constexpr std::int64_t kLeastBase = 200'000'000;
constexpr std::int64_t kUsualBase = 650'000'000;

// A weight is never split, so the largest sets the need.
struct Need {
  std::string weight;
  std::int64_t bytes = 0;  // in fp32
  int copies = 2;          // that may be held at once
  std::int64_t all = 0;    // the weights of the largest graph, in fp32
  std::int64_t file = 0;   // that an engine maps whole

  // Returns its bytes.
  std::int64_t take(const std::string& name, const Shape& shape) {
    const std::int64_t own = 4 * element_count(shape);
    if (own > bytes) std::tie(weight, bytes) = std::pair(name, own);
    return own;
  }

  [[nodiscard]] std::int64_t usual() const {
    return kUsualBase + std::max(copies * bytes, file + (2 * bytes));
  }
  // Of a check that loads both sides whole. A rounded model is widened too.
  [[nodiscard]] std::int64_t whole() const { return kUsualBase + ((copies > 2 ? 4 : 3) * all); }
};

Need need_of_gguf(const fs::path& candidate) {
  Need need{.copies = 5};
  for (const gguf::File& part : gguf::read_parts(candidate)) {
    need.file += std::ssize(part.mapped->bytes());
    for (const auto& [name, entry] : part.tensors) need.all += need.take(name, entry.shape);
  }
  return need;
}

Need need_of(const fs::path& candidate) {
  if (gguf::looks_like_file(candidate)) return need_of_gguf(candidate);
  std::vector<fs::path> files{candidate};
  std::error_code ignored;
  for (const auto& entry : fs::recursive_directory_iterator(candidate, ignored)) {
    if (entry.path().extension() == ".onnx") files.push_back(entry.path());
  }
  Need need;
  for (const fs::path& file : files) {
    if (!fs::is_regular_file(file, ignored) || !onnx::looks_like_model(file)) continue;
    const onnx::Model model = onnx::read_model(file);
    if (is_low_precision(model)) need.copies = 5;
    std::int64_t sum = 0;
    for (const auto& [name, constant] : model.graph.constants)
      sum += need.take(name, constant.shape);
    need.all = std::max(need.all, sum);
  }
  return need;
}

// The number after `key` in a file of Linux's; 0 if it is not there.
std::int64_t number_in(const char* file, std::string_view key = "") {
  std::ifstream in(file);
  for (std::string word; !key.empty() && in >> word && word != key;) {
  }
  std::int64_t number = 0;
  return in >> number ? number : 0;
}

// What the machine, the container and `ulimit -m` all leave; 0 if that is unknown.
std::int64_t free_memory() {
  std::int64_t free = 1024 * number_in("/proc/meminfo", "MemAvailable:");
  if (const std::int64_t most = number_in("/sys/fs/cgroup/memory.max"); most > 0)
    free = std::min(free, most - number_in("/sys/fs/cgroup/memory.stat", "anon"));
  if (rlimit limit{}; getrlimit(RLIMIT_RSS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    free = std::min(free, static_cast<std::int64_t>(limit.rlim_cur));
  return free;
}

// The limit under which a check that would not fit can be run in pieces; 0 if it needs none.
std::int64_t unasked_limit(const CheckRequest& request) {
  if (request.mending || request.reference.layers > 0 || !is_cpu(request.engine.provider) ||
      !backend_for(request.candidate, request.engine).can.memory)
    return 0;
  try {
    const Need need = need_of(request.candidate);
    const std::int64_t limit = free_memory() / 10 * 9;
    return need.whole() > limit && need.usual() <= limit ? limit : 0;
  } catch (const Error&) {
    return 0;  // the check itself says what is wrong with the file
  }
}

Error too_little(const CheckRequest& request, const std::string& what) {
  const Need need = need_of(request.candidate);
  constexpr std::int64_t kRound = 100'000'000;
  const std::int64_t advised = std::max(need.usual(), request.memory * 3 / 2);
  std::string note = "PyTorch and the workers take about " + byte_size(kUsualBase);
  if (need.bytes > 0)
    note += fmt::format(", and up to {} copies are held of the largest weight, {} ({})",
                        need.copies, need.weight, byte_size(need.bytes));
  if (need.file > 0) note += "; llama.cpp maps the whole file, " + byte_size(need.file);
  const bool built = is_python_function(request.reference.name);
  if (built) note += "; a reference that a function builds stays in memory whole";
  return Error(what).note(note).help(
      fmt::format("it needs about --memory {}MB, and more for long inputs",
                  (advised + kRound - 1) / kRound * (kRound / 1'000'000)));
}

void require_supported(const CheckRequest& request) {
  if (const Backend& backend = backend_for(request.candidate, request.engine);
      !backend.can.memory) {
    throw Error(
        fmt::format("--memory does not support {}: its engine loads it whole", backend.kind))
        .at(request.candidate)
        .help("leave it out, and check fewer layers with --layers");
  }
  if (!is_cpu(request.engine.provider)) {
    throw Error("--memory supports only the CPU provider: another is judged by a whole session")
        .help("leave out one of the two, or check fewer layers with --layers");
  }
}

}  // namespace

Report within_memory(CheckRequest request, const std::function<Report(const CheckRequest&)>& run) {
  const bool unasked = request.memory == 0;
  if (unasked) request.memory = unasked_limit(request);
  if (request.memory == 0) return run(request);
  require_supported(request);
  const std::string shown = byte_size(request.memory);
  const bool lent = std::getenv("DRIFTLINE_REFERENCE_SOCKET") != nullptr;
  if (!lent && request.memory < kLeastBase)
    throw too_little(request, "a memory limit of " + shown + " cannot be met");
  const MemoryLimit limit(request.memory);
  try {
    Report report = run(request);
    if (unasked)
      report.notes.push_back("ran in pieces within " + shown + ", since no more memory is free");
    if (lent)
      report.notes.emplace_back("the memory limit did not cover the Python process that called");
    require_within_memory_limit();
    return report;
  } catch (const MemoryLimitReached&) {
    throw too_little(request,
                     "the check reached its memory limit of " + shown + ", and was stopped");
  }
}

}  // namespace driftline
