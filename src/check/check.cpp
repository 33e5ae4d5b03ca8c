// The driver of `check`: it finds the candidate's back end, checks each part, and decides.
#include "check/check.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "check/part_check.h"
#include "check/within_memory.h"
#include "pipeline/parts.h"
#include "reference/inputs.h"
#include "support/digest.h"
#include "support/lists.h"
#include "support/text.h"
#include "verdict/allowance.h"
#include "verdict/decide.h"

namespace driftline {
namespace {

void require_options_apply(const CheckRequest& request, const Backend& backend) {
  const auto refuse_if = [&](bool misfit, std::string_view options) {
    if (!misfit) return;
    throw Error(fmt::format("{} cannot be used on {}", options, backend.kind))
        .at(request.candidate)
        .help("leave that out; `driftline inspect` shows what the path holds");
  };
  const DumpRequest& dump = request.dump;
  const auto& can = backend.can;

  refuse_if(!can.runs && (request.decode || request.sweep), "--decode and --sweep");
  refuse_if(can.recording && !request.reproducer.empty(), "--reproducer");
  refuse_if(!can.recording && !(dump.weights + dump.precision + dump.graph).empty(),
            "--weights, --precision and --graph are for dumps, and");
  refuse_if(!can.draft && !dump.draft.empty(), "--draft");
  refuse_if(!can.options && !(request.engine.options.empty() && request.engine.python.empty()),
            "--engine-option and --engine-python");
  if (!dump.precision.empty()) arithmetic_named(dump.precision);
}

void note_files(const std::vector<Part>& parts, Evidence& evidence) {
  std::vector<std::string> checked;
  for (const Part& part : parts) {
    checked.push_back(part.file.filename());
    if (!part.step_file.empty()) checked.push_back(part.step_file.filename());
  }
  std::vector<std::string> others;
  for (const std::filesystem::path& file : onnx_files(parts[0].file.parent_path())) {
    if (!contains(checked, file.filename().string())) others.push_back(file.filename());
  }
  if (!others.empty())
    evidence.notes.push_back(fmt::format("checked {}, and not {}; name a file to check that one",
                                         listed(checked), listed(others)));
}

// One model, or an encoder and then a decoder that the reference's encoder feeds.
Evidence check_parts(const CheckRequest& request, Reference& reference) {
  const InputSources sources = read_inputs(request.inputs);
  const std::vector<Part> parts = parts_of(request.candidate, request.engine);
  Evidence evidence;
  for (const Part& part : parts) {
    PartCheck check(request, part, sources, reference);
    const auto get_ready = [&] {
      ReferenceSource source = request.reference;
      source.layers = std::max(source.layers, check.engine().traits().layers);
      const bool briefly = !request.sweep && !request.mending && !check.engine().traits().records;
      if (&part == parts.data()) reference.load(source, request.engine.threads, briefly);
      reference.forget_part();
    };
    check.judge(sources, {.meanwhile = get_ready});
    evidence.add(check.finish(), part.stream);
    if (evidence.stopped() != nullptr) break;
  }
  if (!parts[0].folder.empty()) note_files(parts, evidence);
  if (parts.size() == 1 && !reference.part().empty())
    evidence.notes.push_back("the inputs drive " + reference.part() + "; the rest was not run");
  return evidence;
}

// Its files are hashed only if `whole`: a check of a few layers must not read the rest.
void identify_reference(Reference& reference, bool whole, Evidence& evidence) {
  const Json reply = reference.call({{"call", "identify"}});
  Preflight& preflight = evidence.preflight.value();
  if (whole) {
    for (const std::string path : reply.at("files"))
      preflight.reference.push_back(remembered_digest(path));
  }
  preflight.revision = reply.at("revision");
  preflight.reference_dtype = reply.at("dtype");
  const std::vector<std::string> unused = reply.at("unused");
  append(preflight.unused, unused);
  if (!unused.empty())
    evidence.notes.push_back("the reference's class has no use for " + listed(unused, 2));
}

}  // namespace

Evidence gather_evidence(const CheckRequest& request) {
  require_options_apply(request, backend_for(request.candidate, request.engine));
  Arena arena;
  Reference reference(arena);
  return gather_evidence(request, reference);
}

Evidence gather_evidence(const CheckRequest& request, Reference& reference) {
  const Backend& backend = backend_for(request.candidate, request.engine);
  Evidence evidence = backend.check_together != nullptr ? backend.check_together(request, reference)
                                                        : check_parts(request, reference);
  const int layers = request.reference.layers;
  if (evidence.preflight) identify_reference(reference, layers == 0, evidence);
  add_new(evidence.notes, reference.notes());
  if (layers > 0 && !reference.stack().empty())
    evidence.coverage.unexercised.insert(
        evidence.coverage.unexercised.begin(),  // the terminal shows only the first few
        fmt::format("the layers of {} after the first {}", reference.stack(), layers));
  return evidence;
}

Report check(const CheckRequest& request) {
  std::ranges::for_each(request.allow, require_allowance);
  return within_memory(request, [&](const CheckRequest& limited) {
    Evidence evidence = gather_evidence(limited);
    append(evidence.warnings, unused_allowances(request.allow, evidence.allowed));
    return decide(std::move(evidence), request.gate);
  });
}

}  // namespace driftline
