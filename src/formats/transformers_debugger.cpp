// The tree that transformers' model_addition_debugger_context writes. Each module has
// {"module_path", "inputs", "outputs", "children"}, and each tensor names a safetensors file.
#include "formats/json_reader.h"
#include "formats/listing.h"
#include "formats/readers.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

class Tree {
 public:
  explicit Tree(const ByteReader& file) : origin_(file.origin()), json_(file) {}

  Trace read() {
    read_module(true);
    json_.finish();
    if (trace_.records.empty()) {
      throw Error("the debugger's tree holds no whole tensor")
          .at(origin_)
          .help("record it with use_repr=False and do_prune_layers=False");
    }
    return std::move(trace_);
  }

 private:
  void read_tensors(const std::string& name, std::vector<Record>& found) {
    if (json_.peek() == '[') {
      int index = 0;
      return json_.array([&] { read_tensors(name + "." + std::to_string(index++), found); });
    }
    if (json_.peek() != '{') return json_.skip();
    json_.object([&](const std::string& key) {
      if (key != "value" || json_.peek() != '"') {
        return read_tensors(key == "args" || key == "kwargs" ? name : name + "." + key, found);
      }
      const std::string file = json_.string();
      if (!file.ends_with(".safetensors")) return;
      for (Record& record :
           read_safetensors(ByteReader::open(file_beside(origin_, file))).records) {
        record.name = name;
        found.push_back(std::move(record));
      }
    });
  }

  void read_module(bool root) {
    std::string path;
    std::vector<Record> outputs;
    json_.object([&](const std::string& key) {
      if (key == "module_path") {
        path = json_.string();
        path.erase(0, root ? path.size() : path.find('.') + 1);  // the model's class
      } else if (key == "inputs") {
        read_tensors(root ? "" : path + ".inputs", trace_.records);
        if (!root) return;
        for (Record& record : trace_.records) {
          record.role = Role::input;
          record.name.erase(0, 1);
        }
      } else if (key == "outputs") {
        read_tensors(path, outputs);
      } else if (key == "children") {
        json_.array([&] { read_module(false); });
      } else {
        json_.skip();
      }
    });
    for (Record& record : outputs) {
      record.module = path;
      if (root) record.name = record.name.empty() ? "output" : record.name.substr(1);
      if (root) record.role = Role::output;
      trace_.records.push_back(std::move(record));
    }
  }

  fs::path origin_;
  JsonReader json_;
  Trace trace_;
};

}  // namespace

bool is_transformers_tree(const ByteReader& file) {
  return JsonReader(file).peek() == '{' &&
         file.rest().substr(0, 256).find("\"module_path\"") != std::string_view::npos;
}

Trace read_transformers_tree(const ByteReader& file) { return Tree(file).read(); }

bool is_full_transformers_tree(const fs::path& entry) {
  return entry.native().ends_with("_debug_tree_FULL_TENSORS.json");
}

Trace read_transformers_folder(const fs::path& folder) {
  const std::vector<fs::path> files = entries_of(folder, is_full_transformers_tree);
  if (files.size() > 1) {
    throw Error("the folder holds the trees of several models")
        .at(folder)
        .help("name one `_debug_tree_FULL_TENSORS.json` file");
  }
  return read_transformers_tree(ByteReader::open(files.at(0)));
}

}  // namespace driftline
