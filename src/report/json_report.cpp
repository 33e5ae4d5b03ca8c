#include "report/json_report.h"

#include <nlohmann/json.hpp>

#include "report/placement.h"
#include "support/files.h"

namespace driftline {

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

namespace {

Json fault_json(const Fault& fault) {
  Json parameters = Json::object();
  for (const auto& [name, values] : fault.parameters) {
    parameters[name] = values.size() == 1 ? Json(values[0]) : Json(values);
  }
  return {{"modules", fault.modules},
          {"node", or_null(fault.node)},
          {"step", fault.step},
          {"stream", or_null(fault.stream)},
          {"cause", fault.cause},
          {"proven", fault.proven},
          {"summary", fault.summary},
          {"operation", or_null(fault.operation)},
          {"source", or_null(fault.source)},
          {"nodes", fault.nodes},
          {"error", or_null(fault.error)},
          {"floor", or_null(fault.floor)},
          {"explanation", or_null(fault.explanation)},
          {"parameters", parameters},
          {"passes", fault.passes},
          {"proof", or_null(fault.proof)},
          {"evidence", or_null(fault.evidence)},
          {"input", or_null(fault.input)}};
}

Json faults_json(const std::vector<Fault>& faults) {
  Json entries = Json::array();
  for (const Fault& fault : faults) entries.push_back(fault_json(fault));
  return entries;
}

Json repeat_json(const Repeat& repeat) {
  Json stages = Json::array();
  for (const auto& [name, verdict] : repeat.stages)
    stages.push_back({{"name", name}, {"verdict", verdict ? verdict_name(*verdict) : "not run"}});
  return {{"stages", stages},
          {"fixed", faults_json(repeat.fixed)},
          {"remaining", faults_json(repeat.remaining)},
          {"new", faults_json(repeat.added)},
          {"unchecked", faults_json(repeat.unchecked)}};
}

Json preflight_json(const Preflight& preflight) {
  const auto files = [](const std::vector<FileDigest>& digests) {
    Json entries = Json::array();
    for (const auto& [path, bytes, xxh128] : digests)
      entries.push_back({{"path", path}, {"bytes", bytes}, {"xxh128", xxh128}});
    return entries;
  };
  return {{"reference",
           {{"files", files(preflight.reference)},
            {"revision", or_null(preflight.revision)},
            {"dtype", or_null(preflight.reference_dtype)}}},
          {"candidate",
           {{"files", files(preflight.candidate)}, {"dtype", or_null(preflight.candidate_dtype)}}},
          {"differing", preflight.differing},
          {"missing", preflight.missing},
          {"unpaired", preflight.unpaired},
          {"unused", preflight.unused},
          {"settings", preflight.settings}};
}

}  // namespace

Json report_json(const Report& report) {
  Json outputs = Json::array();
  for (const OutputAgreement& output : report.outputs) {
    outputs.push_back({{"name", output.name},
                       {"error", output.error},
                       {"kl", or_null(output.kl)},
                       {"top1", or_null(output.top1)}});
  }
  Json costs = Json::array();
  for (const PrecisionCost& cost : report.costs) {
    costs.push_back({{"module", cost.module}, {"source", cost.source}, {"error", cost.error}});
  }
  return {{"schema", kJsonSchema},
          {"verdict", verdict_name(report.verdict)},
          {"faults", faults_json(report.faults)},
          {"doubts", faults_json(report.doubts)},
          {"coverage",
           {{"compared", report.coverage.compared},
            {"unmatched", report.coverage.unmatched},
            {"unexercised", report.coverage.unexercised},
            {"steps", report.coverage.steps},
            {"trials", report.coverage.trials}}},
          {"command", report.command},
          {"headline", report.headline},
          {"outputs", outputs},
          {"costs", costs},
          {"acceptance", report.acceptance},
          {"placements", placements_json(report.placements)},
          {"stages", report.stages},
          {"warnings", report.warnings},
          {"notes", report.notes},
          {"preflight", report.preflight ? preflight_json(*report.preflight) : Json()},
          {"again", report.again ? repeat_json(*report.again) : Json()}};
}

Json error_json(const Error& error) {
  return {{"schema", kJsonSchema},
          {"error",
           {{"what", error.what()},
            {"where", or_null(error.where())},
            {"note", or_null(error.note_text())},
            {"help", or_null(error.help_text())}}}};
}

void write_json(const std::filesystem::path& path, const Json& json) {
  write_text(path, json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace driftline
