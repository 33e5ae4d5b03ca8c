// driftline compare A B
#include "compare/compare.h"

#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "cli/output.h"
#include "compare/describe_jump.h"
#include "compare/reconcile.h"
#include "formats/open.h"
#include "report/json_report.h"
#include "support/text.h"

namespace driftline {
namespace {

struct CompareArguments {
  std::string reference;
  std::string candidate;
  std::string precision;
  bool all = false;
};

std::optional<DType> parse_precision(const std::string& name) {
  if (name.empty()) return std::nullopt;
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    if (name == precision_name(dtype) || name == dtype_name(dtype)) return dtype;
  }
  throw Error("unknown precision `" + name + "`").help("use fp64, fp32, fp16 or bf16");
}

Json pair_json(const Measurement& measured, const PairResult& judgement) {
  const Record& record = *measured.pair.reference;
  const Drift& drift = measured.drift;
  Json json = {{"reference", record.name},
               {"candidate", measured.pair.candidate->name},
               {"paired_by", basis_name(measured.pair.basis)},
               {"stream", or_null(record.stream)},
               {"step", record.step},
               {"rank", record.rank},
               {"status", status_name(judgement.status)}};
  if (measured.fit == Fit::none) return json;
  json["error"] = measured.error;
  json["explained"] = judgement.status == Status::downstream ? Json() : Json(judgement.explained);
  json["relative_l2"] = drift.relative_l2();
  json["max_abs"] = drift.max_abs;
  json["cosine"] = drift.cosine();
  json["norm_ratio"] = drift.norm_ratio();
  json["unequal"] = drift.unequal;
  json["nonfinite"] = drift.nonfinite;
  json["disagreeing"] = drift.disagreeing;
  return json;
}

std::string table_of(const TraceComparison& comparison) {
  constexpr std::string_view kRow = "{:<11} {:>8} {:>9} {:>9} {:>8}  {}\n";
  std::string text =
      "\n" + fmt::format(kRow, "status", "error", "explained", "cosine", "max abs", "tensor");
  for (std::size_t i = 0; i < comparison.measurements.size(); ++i) {
    const Measurement& measured = comparison.measurements[i];
    const PairResult& judgement = comparison.results[i];
    const bool known = measured.fit != Fit::none;
    const bool judged = known && judgement.status != Status::downstream;
    std::string name = label_of(*measured.pair.reference);
    if (measured.pair.candidate->name != measured.pair.reference->name) {
      name += " = " + measured.pair.candidate->name;
    }
    text +=
        fmt::format(kRow, status_name(judgement.status), known ? scientific(measured.error) : "-",
                    judged ? scientific(judgement.explained) : "-",
                    known ? fmt::format("{:.6f}", measured.drift.cosine()) : "-",
                    known ? scientific(measured.drift.max_abs) : "-", printable(name));
  }
  return text;
}

int run_compare(const CompareArguments& arguments, const CommonOptions& common) {
  const CompareOptions options{parse_precision(arguments.precision), common.threads};
  Trace reference = open_trace(arguments.reference);
  Trace candidate = open_trace(arguments.candidate);
  const std::vector<std::string> arranged = reconcile(reference, candidate);
  TraceComparison comparison = compare_traces(reference, candidate, options);
  std::vector<std::string>& notes = comparison.report.notes;
  notes.insert(notes.begin(), arranged.begin(), arranged.end());
  print_report(comparison.report, common);
  if (arguments.all) print(table_of(comparison), common);
  if (!common.html.empty()) chart_comparison(comparison);
  Json more = {{"tensors", Json::array()}};
  for (std::size_t i = 0; !common.json.empty() && i < comparison.measurements.size(); ++i)
    more["tensors"].push_back(pair_json(comparison.measurements[i], comparison.results[i]));
  write_reports({comparison.report}, std::move(more), common);
  return exit_code(comparison.report.verdict);
}

}  // namespace

Command compare_command() {
  const auto arguments = std::make_shared<CompareArguments>();
  return {
      .name = "compare",
      .summary = "Find where two stored runs first part ways",
      .examples =
          "  driftline compare reference.trace port.trace\n"
          "  driftline compare golden.safetensors engine.npz --all\n"
          "  driftline compare onnxrt.json trt.json --precision fp16 --json report.json",
      .options = {{"A", &arguments->reference, "PATH",
                   "The reference run: a trace, an engine's dump, or tensor files"},
                  {"B", &arguments->candidate, "PATH", "The candidate run, in any of those forms"},
                  {"--precision", &arguments->precision, "P",
                   "The coarser run's arithmetic: fp64, fp32, fp16 or bf16 (default: inferred)"},
                  {"--all", &arguments->all, "", "Also print a line for every pair of tensors"}},
      .inputs =
          [arguments] {
            return std::vector<std::filesystem::path>{arguments->reference, arguments->candidate};
          },
      .run = [arguments](const CommonOptions& common) { return run_compare(*arguments, common); },
      .judges = true};
}

}  // namespace driftline
