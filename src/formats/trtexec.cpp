// What trtexec writes:
//
//   --saveAllDebugTensors     0007_name.npy or .raw, and tensor_summary.json with the true names
//   --dumpRawBindingsToFile   name.output.1.3.4.fp32.raw
//   --exportOutput            [{"name": ..., "dimensions": "1x3x4", "values": [...]}]
#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "formats/json_reader.h"
#include "formats/listing.h"
#include "formats/raw.h"
#include "formats/readers.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSummary = "tensor_summary.json";
constexpr std::size_t kCounterDigits = 4;

struct Binding {
  Record record;
  Shape shape;
  std::string type;
};

std::optional<Binding> binding_of(const fs::path& file) {
  const std::string stem = file.stem();
  const std::size_t type = stem.rfind('.');
  for (const Role role : {Role::input, Role::output}) {
    const std::string mark = fmt::format(".{}.", role_name(role));
    const std::size_t at = stem.rfind(mark);
    const std::size_t sizes = at + mark.size();
    if (file.extension() != ".raw" || at == std::string::npos || type < sizes) continue;
    if (const auto shape = parse_shape(stem.substr(sizes, type - sizes), '.'))
      return Binding{{.name = stem.substr(0, at), .role = role}, *shape, stem.substr(type + 1)};
  }
  return std::nullopt;
}

bool is_numbered(const fs::path& file) {
  const std::string name = file.filename();
  const std::size_t digits = name.find_first_not_of("0123456789");
  return file.extension() == ".npy" && digits >= kCounterDigits && name[digits] == '_';
}

void add_numbered(const fs::path& file, Trace& trace) {
  std::string name = file.stem();
  name.erase(0, name.find('_') + 1);
  for (const std::string_view widened : {"_to_float", "_to_int8"}) {
    if (name.ends_with(widened)) name.erase(name.rfind(widened));
  }
  add_npy_array(ByteReader::open(file), {.name = name, .origin = file}, trace);
}

void add_listed(JsonReader& json, const fs::path& summary, Trace& trace) {
  Binding entry;
  Metadata files;
  json.members({
      {"name", [&] { entry.record.name = json.string(); }},
      {"type", [&] { entry.type = json.string(); }},
      {"shape", [&] { entry.shape = json.integers(); }},
      {"files", [&] { read_metadata(json, files); }},
  });
  // Raw files keep the engine's own type.
  if (files.contains("raw")) {
    add_raw(ByteReader::open(file_beside(summary, files["raw"])), entry.type, entry.shape,
            entry.record, trace);
  } else if (files.contains("numpy")) {
    entry.record.origin = file_beside(summary, files["numpy"]);
    add_npy_array(ByteReader::open(entry.record.origin), entry.record, trace);
  } else {
    trace.skipped.push_back(entry.record.name + " (saved as neither numpy nor raw)");
  }
}

void read_summary(const fs::path& summary, Trace& trace) {
  JsonReader json(ByteReader::open(summary));
  json.members({{"tensors", [&] { json.array([&] { add_listed(json, summary, trace); }); }}});
}

void add_exported(JsonReader& json, const std::string& origin, Trace& trace) {
  Record record{.role = Role::output, .origin = origin};
  std::optional<Shape> shape;
  std::vector<float> values;
  const auto add_value = [&] { values.push_back(static_cast<float>(json.number())); };
  json.members({
      {"name", [&] { record.name = json.string(); }},
      {"dimensions", [&] { shape = parse_shape(json.string(), 'x'); }},
      {"values", [&] { json.array(add_value); }},
  });
  double count = 1;
  double extent = 1;
  for (const std::int64_t size : shape.value_or(Shape())) {
    count *= static_cast<double>(size);
    extent *= static_cast<double>(size + 1.0L);
  }
  if (!shape || count != static_cast<double>(values.size()) || extent > 0x1p58) {
    throw json.damaged(fmt::format("output {} has {} values, which its dimensions do not fit",
                                   quote(record.name), values.size()));
  }
  record.tensor = make_tensor(*shape, std::move(values));
  trace.records.push_back(std::move(record));
}

}  // namespace

bool is_trtexec_entry(const fs::path& entry) {
  return entry.filename() == kSummary || binding_of(entry) ||
         (is_numbered(entry) && number_in_name(entry, "") == 0);
}

Trace read_trtexec_folder(const fs::path& folder) {
  std::vector<fs::path> files = entries_of(folder);
  std::ranges::stable_sort(files, {}, [](const fs::path& f) { return number_in_name(f, ""); });
  Trace trace;
  const auto add_bindings = [&](Role role) {
    for (const fs::path& file : files) {
      const auto binding = binding_of(file);
      if (binding && binding->record.role == role)
        add_raw(ByteReader::open(file), binding->type, binding->shape, binding->record, trace);
    }
  };
  add_bindings(Role::input);
  const std::size_t inputs = trace.records.size();
  if (std::error_code ignored; fs::exists(folder / kSummary, ignored)) {
    read_summary(folder / kSummary, trace);
  } else {
    for (const fs::path& file : files) {
      if (is_numbered(file)) add_numbered(file, trace);
    }
  }
  // The counter runs on across iterations, which all have the same inputs.
  std::unordered_map<std::string, int> uses;
  for (Record& record : std::span(trace.records).subspan(inputs)) record.step = uses[record.name]++;
  add_bindings(Role::output);
  return trace;
}

bool is_trtexec_output(const ByteReader& file) {
  return JsonReader(file).peek() == '[' &&
         file.rest().substr(0, 4096).find("\"dimensions\"") != std::string_view::npos;
}

Trace read_trtexec_output(const ByteReader& file) {
  Trace trace{.ordered = false, .metadata = {{"digits", "6"}}};
  JsonReader json(file);
  json.array([&] { add_exported(json, file.origin(), trace); });
  json.finish();
  return trace;
}

}  // namespace driftline
