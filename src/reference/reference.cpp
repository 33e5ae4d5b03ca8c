#include "reference/reference.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>

#include "formats/file_kind.h"
#include "support/lists.h"
#include "support/memory.h"
#include "worker/python.h"

namespace driftline {
namespace {

// A Python that started us lends a list of sockets, and serves one reference after another on them.
std::optional<int> next_lent_socket() {
  static const char* const kList = std::getenv("DRIFTLINE_REFERENCE_SOCKET");
  static std::istringstream sockets(kList != nullptr ? kList : "");
  int socket = 0;
  return sockets >> socket ? std::optional(socket) : std::nullopt;
}

std::vector<Value> read_values(const Json& entries) {
  static const std::map<std::string, Value::Kind, std::less<>> kinds{
      {"computed", Value::Kind::computed},
      {"input", Value::Kind::input},
      {"weight", Value::Kind::weight},
      {"buffer", Value::Kind::buffer},
      {"constant", Value::Kind::constant}};
  std::vector<Value> values;
  for (const Json& entry : entries) {
    values.push_back({kinds.at(entry.at("kind").get<std::string>()), entry.at("name"),
                      dtype_from_name(entry.at("dtype").get<std::string>()).value(),
                      entry.at("shape"), entry.value("leaves", std::vector<std::string>())});
  }
  return values;
}

void read_argument(const Json& entry, Argument& argument) {
  if (entry.is_object()) argument.values.push_back(entry.at("value"));
  if (entry.is_number()) argument.numbers.push_back(entry);
  if (entry.is_boolean()) argument.numbers.push_back(entry.get<bool>() ? 1 : 0);
  if (entry.is_string()) argument.text = entry;
  if (!entry.is_array()) return;
  for (const Json& item : entry) read_argument(item, argument);
}

Operation read_operation(const Json& entry) {
  Operation operation{.name = entry.at("name"),
                      .outputs = entry.at("outputs"),
                      .module = entry.at("module"),
                      .source = entry.at("source"),
                      .random = entry.at("random")};
  for (const auto& [name, item] : entry.at("arguments").items()) {
    Argument& argument = operation.arguments[name];
    read_argument(item, argument);
    for (const ValueId value : argument.values) {
      if (std::ranges::find(operation.inputs, value) == operation.inputs.end())
        operation.inputs.push_back(value);
    }
  }
  return operation;
}

Json port_json(const onnx::Port& port) {
  const auto dtype = onnx::dtype_of(port.type);
  if (!dtype) {
    throw Error("the candidate's input `" + port.name + "` is not a numeric tensor")
        .note("it is " + port.describe())
        .help("export the model without its preprocessing");
  }
  Json shape = port.shape ? Json::array() : Json();
  for (const auto& [size, name] : port.shape.value_or(std::vector<onnx::Dimension>())) {
    shape.push_back(size >= 0 ? Json(size) : Json(name));
  }
  return {{"name", port.name}, {"dtype", dtype_name(*dtype)}, {"shape", shape}};
}

Json ports_json(const std::vector<onnx::Port>* ports) {
  if (ports == nullptr) return {};
  Json entries = Json::array();
  for (const onnx::Port& port : *ports) entries.push_back(port_json(port));
  return entries;
}

Json step_json(const Step& step) {
  Json entry{{"operation", step.operation}};
  for (const Edit& edit : step.edits) {
    std::visit([&](const auto& value) { entry["edits"][edit.argument] = value; }, edit.value);
  }
  if (!step.input_noise.empty()) entry["input_noise"] = step.input_noise;
  if (step.relative_noise > 0) entry["output_noise"] = {step.relative_noise, step.absolute_noise};
  if (!step.drop.empty()) entry["drop"] = step.drop;
  return entry;
}

}  // namespace

bool is_python_function(const std::filesystem::path& name) {
  const std::string text = name;
  return text.ends_with(".py") || text.substr(0, text.rfind(':')).ends_with(".py");
}

Reference::Reference(Arena& arena) : arena_(arena) {
  const auto socket = next_lent_socket();
  worker_ = socket ? std::make_unique<Worker>(arena, *socket) : start_python(arena);
}

Json Reference::call(const Json& request) {
  try {
    Json reply = worker_->call(request);
    answered_ = true;
    return reply;
  } catch (const WorkerLost& lost) {
    throw Error(std::string("the Python process that runs the reference ") + lost.what())
        .at(python_program())
        .help(answered_ ? "run the reference on its own, on the same inputs, to see why"
                        : kPythonHelp);
  }
}

std::filesystem::path Reference::locate(const std::string& package) {
  return call({{"call", "locate"}, {"package", package}}).at("folder").get<std::string>();
}

void Reference::load(const ReferenceSource& source, int threads, bool briefly) {
  if (std::exchange(loaded_, true)) return;
  if (std::error_code ignored; std::filesystem::is_regular_file(source.name, ignored))
    refuse_other_kind(ByteReader::open(source.name), FileKind::onnx);
  const Json reply = call({{"call", "load"},
                           {"reference", source.name},
                           {"revision", source.revision},
                           {"trust_remote_code", source.trust_remote_code},
                           {"layers", source.layers},
                           {"device", source.device},
                           {"lazy", memory_limit() > 0},
                           {"briefly", briefly},
                           {"threads", threads}});
  stack_ = reply.at("stack");
  causal_ = reply.at("causal");
  graph_.values = read_values(reply.at("values"));
  config_ = reply.at("config");
  untrained_ = reply.at("untrained");
}

PreparedInputs Reference::prepare(const InputSources& sources,
                                  const std::vector<onnx::Port>* signature,
                                  const Convention& convention) {
  step_ = 0;
  const SharedTensors given(arena_, sources.tensors);
  const Json reply = call({{"call", "prepare"},
                           {"signature", ports_json(signature)},
                           {"convention",
                            {{"linked", convention.linked},
                             {"counts", convention.counts},
                             {"compacts", convention.compacts},
                             {"room", convention.room},
                             {"steps", convention.steps},
                             {"pads_left", convention.pads_left},
                             {"block", convention.block},
                             {"split_past", convention.split_past},
                             {"waits_past", convention.waits_past}}},
                           {"lengths", sources.lengths},
                           {"left", sources.left},
                           {"given", given.locations()},
                           {"prompts", sources.request.prompts},
                           {"images", sources.request.images},
                           {"sounds", sources.request.sounds},
                           {"seed", sources.request.seed}});
  if (sources.lengths.empty()) add_new(notes_, reply.at("notes").get<std::vector<std::string>>());
  return take_inputs(reply);
}

PreparedInputs Reference::advance(const std::vector<onnx::Port>* signature, int count, bool cached,
                                  const TensorMap& rows) {
  ++step_;
  const SharedTensors shared(arena_, rows);
  return take_inputs(call({{"call", "advance"},
                           {"signature", ports_json(signature)},
                           {"count", count},
                           {"cached", cached},
                           {"rows", shared.locations()}}));
}

PreparedInputs Reference::present_inputs(const std::vector<onnx::Port>& signature) {
  return take_inputs(call({{"call", "present_inputs"}, {"signature", ports_json(&signature)}}));
}

TensorMap Reference::exchange(Json request, const std::vector<NamedTensor>& given) {
  const SharedTensors shared(arena_, given);
  if (!given.empty()) request["given"] = shared.locations();
  return collect_named(*worker_, call(request));
}

PreparedInputs Reference::take_inputs(const Json& reply) {
  const std::vector<Tensor> tensors = collect(reply);
  PreparedInputs inputs{.states = reply.at("states"),
                        .added = reply.at("new"),
                        .held_back = reply.at("held_back"),
                        .order = reply.at("names"),
                        .split = reply.value("split", 0),
                        .waiting = reply.at("waiting")};
  auto next = tensors.begin();
  for (const Json& name : reply.at("names")) inputs.feeds[name] = *next++;
  if (inputs.added > 0) inputs.sequence = *next++;
  for (const Json& name : reply.at("masks")) inputs.token_masks.push_back({name, *next++});
  masks_ = inputs.token_masks;
  added_ = inputs.added;
  return inputs;
}

std::vector<Tensor> Reference::step(Lane lane, bool with_cache,
                                    const std::vector<OutputName>& wants, double noise) {
  Json names = Json::array();
  for (const auto& [module, name] : wants) names.push_back(Json::array({module, name}));
  return collect(call({{"call", "step"},
                       {"lane", lane == Lane::local ? "local" : "free"},
                       {"cache", with_cache},
                       {"wants", names},
                       {"noise", noise}}));
}

void Reference::adopt(ValueId weight, std::optional<bool> lookup, const Tensor& tensor) {
  const Tensor shared = arena_.share(converted(tensor, graph_.values[weight].dtype));
  call({{"call", "adopt"},
        {"value", weight},
        {"lookup", lookup ? Json(*lookup) : Json()},
        {"tensor", arena_.locate(shared)}});
}

void Reference::record(bool with_cache) {
  const Json reply = call({{"call", "record"}, {"cache", with_cache}});
  if (!reply.at("part").is_null()) part_ = reply.at("part");
  graph_ = {.values = read_values(reply.at("values")), .step = step_, .masks = masks_};
  for (const Json& entry : reply.at("operations"))
    graph_.operations.push_back(read_operation(entry));
  for (const Json& entry : reply.at("outputs")) {
    graph_.outputs.push_back(
        {entry.at("name"), entry.at("value"), entry.at("module"), entry.at("inner")});
    if (const auto state = entry.find("state"); state != entry.end())
      graph_.outputs.back().state = {state->at("axis"), state->at("grows"), state->at("fixed")};
  }
  trace_axes(graph_, added_);
}

void Reference::forget_part() { call({{"call", "forget_part"}}); }

void Reference::forget_outputs() { call({{"call", "forget_outputs"}}); }

std::vector<Tensor> Reference::run(const std::vector<Step>& steps,
                                   const std::map<ValueId, Tensor>& feeds,
                                   const std::vector<ValueId>& wants, int seed) {
  Json program = Json::array();
  std::vector<Tensor> shared;
  for (const Step& step : steps) {
    program.push_back(step_json(step));
    for (const auto& [value, tensor, fill] : step.shifts) {
      shared.push_back(arena_.share(converted(tensor, graph_.values[value].dtype)));
      program.back()["shifts"].push_back(
          {value, arena_.locate(shared.back()), fill ? Json(*fill) : Json()});
    }
  }
  Json located = Json::array();
  for (const auto& [value, tensor] : feeds) {
    shared.push_back(arena_.share(converted(tensor, graph_.values[value].dtype)));
    located.push_back({value, arena_.locate(shared.back())});
  }
  try {
    return collect(call({{"call", "run"},
                         {"steps", program},
                         {"feeds", located},
                         {"wants", wants},
                         {"seed", seed}}));
  } catch (const Error& error) {
    throw ReplayFailure(error);
  }
}

std::vector<Tensor> Reference::collect(const Json& reply) {
  std::vector<Tensor> tensors;
  for (const auto& tensor : worker_->collect(reply.at("tensors")))
    tensors.push_back(tensor.value());
  return tensors;
}

}  // namespace driftline
