#include "fix/advice.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <vector>

#include "check/check.h"
#include "support/lists.h"

namespace driftline {

std::string upstream_advice(const Finding& fault) {
  const std::string line =
      fault.site.source.empty()
          ? ""
          : " at " + std::filesystem::path(fault.site.source).filename().string();
  switch (fault.cause) {
    case Cause::training_mode:
      return "call model.eval() before the export";
    case Cause::traced_shape:
      return "keep sizes out of int() and Python conditions, or export with dynamo=True and "
             "dynamic_shapes";
    case Cause::attribute:
    case Cause::operation:
      return fmt::format(
          "check that {}{} is what was exported; if so, try the other exporter (dynamo=True or "
          "False), or a newer opset",
          fault.site.operation, line);
    case Cause::weights:
      return "export from the reference's checkpoint and revision, and check the converter's "
             "mapping of this weight";
    case Cause::epsilon:
    case Cause::rope:
    case Cause::softcap:
    case Cause::routing:
      return "give the converter the reference's config, and check that it reads this setting";
    case Cause::quantization:
      return "leave this layer out of the conversion, or calibrate on inputs like these";
    case Cause::overflow:
      return fmt::format("convert with --keep-fp32 {}, or to bf16", place_name(fault.site));
    case Cause::preprocessing:
      return "save the reference's own tokenizer and processor beside the model";
    case Cause::optimizer:
      return fault.passes.empty()
                 ? "lower the session's graph_optimization_level"
                 : fmt::format("set optimization.disable_specified_optimizers={} in the session",
                               fmt::join(fault.passes, ";"));
    case Cause::kernel:
      return "report it to the engine's makers; `driftline check --reproducer DIR` writes the case";
    default:
      return "";
  }
}

Error cannot_mend(const CheckRequest& request, const Backend& backend) {
  constexpr std::size_t kMostAdvised = 3;
  if (!backend.can.recording) {
    return Error("fix cannot write ONNX Runtime's own format")
        .at(request.candidate)
        .help("mend the ONNX file that it was made from, and convert that again");
  }
  const Evidence evidence = gather_evidence(request);
  std::vector<std::string> changes;
  for (const Finding& fault : first_of(evidence.faults, kMostAdvised)) {
    changes.push_back(fmt::format("in {}, {}{}", place_name(fault.site), fault.summary,
                                  fault.explanation.empty() ? "" : " (" + fault.explanation + ")"));
  }
  return Error(fmt::format("fix writes ONNX and GGUF models, and this is {}", backend.kind))
      .at(request.candidate)
      .note(changes.empty() ? "the check found no fault in it"
                            : fmt::format("{}", fmt::join(changes, "; ")))
      .help(changes.empty()
                ? "run `driftline check` for its report"
                : "change that in the engine's code or settings, and then run `driftline check`");
}

}  // namespace driftline
