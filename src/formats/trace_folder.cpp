// Our own trace: a manifest that lists the records in execution order, each with the safetensors
// file and key that hold its tensor.
#include <fmt/format.h>

#include <limits>
#include <map>
#include <unordered_map>

#include "formats/json_reader.h"
#include "formats/listing.h"
#include "formats/readers.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

// The folder's safetensors files, each opened when first named.
class TensorFiles {
 public:
  explicit TensorFiles(fs::path folder) : folder_(std::move(folder)) {}

  void fill(Record& record, const std::string& file, const std::string& key,
            const JsonReader& json) {
    if (file.empty() || file.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      throw json.damaged(quote(record.name) + " must name a file in the trace's own folder");
    }
    record.origin = folder_ / file;
    const auto [opened, is_new] = files_.try_emplace(file);
    if (is_new) {
      for (Record& held : read_safetensors(ByteReader::open(record.origin)).records) {
        opened->second.emplace(std::move(held.name), std::move(held.tensor));
      }
    }
    const auto found = opened->second.find(key);
    if (found == opened->second.end()) {
      throw json.damaged(fmt::format("{} holds no tensor {}", quote(file), quote(key)));
    }
    record.tensor = found->second;
  }

 private:
  fs::path folder_;
  std::map<std::string, std::unordered_map<std::string, Tensor>> files_;
};

int read_index(JsonReader& json) {
  const std::int64_t index = json.integer();
  if (index < 0 || index > std::numeric_limits<int>::max()) {
    throw json.damaged(fmt::format("{} is no step or rank", index));
  }
  return static_cast<int>(index);
}

Role read_role(JsonReader& json) {
  const std::string name = json.string();
  for (const Role role : {Role::input, Role::intermediate, Role::output}) {
    if (name == role_name(role)) return role;
  }
  throw json.damaged("unknown role " + quote(name)).help("use input, intermediate or output");
}

Record read_record(JsonReader& json, TensorFiles& files) {
  Record record;
  std::string file;
  std::string key;
  const std::initializer_list<std::pair<std::string_view, std::string*>> texts = {
      {"name", &record.name}, {"module", &record.module}, {"operation", &record.operation},
      {"node", &record.node}, {"stream", &record.stream}, {"file", &file},
      {"key", &key}};
  json.object([&](const std::string& field) {
    if (json.peek() == 'n') return json.skip();  // null
    for (const auto& [name, text] : texts) {
      if (field != name) continue;
      *text = json.string();
      return;
    }
    if (field == "role") {
      record.role = read_role(json);
    } else if (field == "step") {
      record.step = read_index(json);
    } else if (field == "rank") {
      record.rank = read_index(json);
    } else {
      json.skip();
    }
  });
  files.fill(record, file, key.empty() ? record.name : key, json);
  return record;
}

// A pass of its own, since a newer manifest may have another layout.
void require_known_version(const ByteReader& manifest) {
  JsonReader json(manifest);
  std::int64_t version = 0;
  json.members({{"version", [&] { version = json.integer(); }}});
  json.finish();
  if (version < 1) throw manifest.damaged("the manifest has no valid `version`");
  if (version > kTraceVersion) {
    throw Error(fmt::format("the trace has version {}; this driftline reads up to {}", version,
                            kTraceVersion))
        .at(manifest.origin())
        .help("upgrade driftline");
  }
}

}  // namespace

bool is_trace_folder(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::is_regular_file(folder / kManifestName, ignored)) return false;
  const ByteReader manifest = ByteReader::open(folder / kManifestName);
  // A manifest that lost its content is a damaged trace, not a folder of plain files.
  return manifest.rest().find(kTraceFormat) != std::string::npos ||
         (manifest.rest().find('}') == std::string::npos &&
          fs::exists(folder / kFirstTensorFile, ignored));
}

Trace read_trace_folder(const fs::path& folder) {
  const ByteReader manifest = ByteReader::open(folder / kManifestName);
  require_known_version(manifest);
  Trace trace;
  TensorFiles files(folder);
  JsonReader json(manifest);
  const auto add_record = [&] { trace.records.push_back(read_record(json, files)); };
  json.members({
      {"metadata", [&] { read_metadata(json, trace.metadata); }},
      {"tensors", [&] { json.array(add_record); }},
  });
  return trace;
}

// "rank-1", or "draft-rank-1".
bool is_rank_trace(const fs::path& entry) {
  return entry.filename().native().find("rank-") != std::string::npos && is_trace_folder(entry);
}

Trace read_trace_set(const fs::path& folder) {
  Trace trace;
  for (const fs::path& entry : entries_of(folder)) {
    if (is_rank_trace(entry)) absorb(trace, read_trace_folder(entry));
  }
  // An earlier run with more ranks leaves the folders that this one did not replace.
  std::string_view stated = trace.metadata.try_emplace("ranks", "unknown").first->second;
  if (const auto ranks = take_number(stated, ""))
    std::erase_if(trace.records, [&](const Record& record) { return record.rank >= *ranks; });
  return trace;
}

}  // namespace driftline
