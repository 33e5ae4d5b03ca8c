// What torch.save writes: a zip archive of a pickle and its tensors' storages. Tensors in nested
// dicts and lists are named by their path, as in "layers.0.1"; a lone one takes the file's name.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "formats/pickle.h"
#include "formats/readers.h"
#include "formats/zip.h"
#include "support/lists.h"

namespace driftline {
namespace {

using Kind = Pickle::Kind;
using Node = Pickle::Node;

constexpr int kDeepest = 64;
constexpr std::size_t kLongestName = 4096;
constexpr std::string_view kPickleName = "/data.pkl";

// In the order of DType: the storage's class, and the dtype's name.
constexpr auto kTypes = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"torch.DoubleStorage", "torch.float64"},
     {"torch.FloatStorage", "torch.float32"},
     {"torch.HalfStorage", "torch.float16"},
     {"torch.BFloat16Storage", "torch.bfloat16"},
     {"torch.float8_e4m3fn", "torch.float8_e4m3fn"},
     {"torch.float8_e5m2", "torch.float8_e5m2"},
     {"torch.LongStorage", "torch.int64"},
     {"torch.IntStorage", "torch.int32"},
     {"torch.ShortStorage", "torch.int16"},
     {"torch.CharStorage", "torch.int8"},
     {"torch.uint64", "torch.uint64"},
     {"torch.uint32", "torch.uint32"},
     {"torch.uint16", "torch.uint16"},
     {"torch.ByteStorage", "torch.uint8"},
     {"torch.BoolStorage", "torch.bool"}});

class Archive {
 public:
  explicit Archive(const ByteReader& file)
      : file_(file), room_(std::max(kAlwaysInflatedBytes, kLargestInflation * file.size())) {
    for (auto& [name, content] : read_zip(file)) {
      members_.emplace(name.substr(std::min(name.find('/'), name.size())), std::move(content));
    }
  }

  Trace read() {
    const auto order = members_.find("/byteorder");
    if (order != members_.end() && order->second.rest().starts_with("big")) {
      throw file_.damaged("the tensors are big-endian").help("save them as safetensors instead");
    }
    pickle_ = read_pickle(member(std::string(kPickleName)));
    for (const Node& node : pickle_.nodes) visits_ += 4 * node.items.size();
    visit(pickle_.nodes[pickle_.root], "", 0);
    return std::move(trace_);
  }

 private:
  [[nodiscard]] const ByteReader& member(const std::string& name) const {
    const auto found = members_.find(name);
    if (found == members_.end()) throw file_.damaged("the archive lacks " + quote(name.substr(1)));
    return found->second;
  }

  [[nodiscard]] const Node& item(const Node& node, std::size_t index, Kind kind) const {
    if (index >= node.items.size() || pickle_.nodes[node.items[index]].kind != kind) {
      throw file_.damaged("a tensor is not described as torch.save describes one");
    }
    return pickle_.nodes[node.items[index]];
  }

  [[nodiscard]] Shape sizes(const Node& node) const {
    if (node.items.size() > kMaxRank) {
      throw file_.damaged(fmt::format("a tensor has more than {} axes", kMaxRank));
    }
    Shape shape;
    for (std::size_t i = 0; i < node.items.size(); ++i)
      shape.push_back(item(node, i, Kind::integer).number);
    return shape;
  }

  // Views share a storage, and an expanded one has more elements than that holds.
  Tensor view(ByteReader storage, const std::string& name, DType dtype, const Node& call) {
    const std::int64_t held = static_cast<std::int64_t>(storage.size()) / dtype_bytes(dtype);
    Tensor tensor = storage.tensor(name, dtype, {held});
    const std::int64_t offset = item(call, 1, Kind::integer).number;
    tensor.shape = sizes(item(call, 2, Kind::sequence));
    tensor.strides = sizes(item(call, 3, Kind::sequence));
    auto last = static_cast<long double>(offset);
    auto bytes = static_cast<long double>(dtype_bytes(dtype));
    bool valid = offset >= 0 && tensor.shape.size() == tensor.strides.size();
    for (std::size_t axis = 0; valid && axis < tensor.shape.size(); ++axis) {
      valid = tensor.shape[axis] >= 0 && tensor.strides[axis] >= 0;
      if (tensor.shape[axis] <= 1) tensor.strides[axis] = 0;
      last += (tensor.shape[axis] - 1.0L) * tensor.strides[axis];
      bytes *= std::max<std::int64_t>(tensor.shape[axis], 1);
    }
    const bool empty = contains(tensor.shape, 0);
    if (!valid || bytes > (empty ? 0x1p58L : room_) || (!empty && last >= held)) {
      throw file_.damaged(fmt::format("tensor {} does not fit its storage", quote(name)))
          .note(fmt::format("it is {}, over {} bytes", describe(tensor), storage.size()));
    }
    room_ -= tensor.bytes();
    if (!empty) tensor.data += offset * dtype_bytes(dtype);
    if (empty || tensor.is_contiguous()) tensor.strides.clear();
    return tensor;
  }

  void add_tensor(const Node& call, std::string name) {
    if (name.empty()) name = std::filesystem::path(file_.origin()).stem();
    const Node& storage = item(call, 0, Kind::persistent);
    const std::string_view type = call.text.ends_with("_v3") ? item(call, 6, Kind::global).text
                                                             : item(storage, 1, Kind::global).text;
    const auto* row = std::ranges::find_if(
        kTypes, [&](const auto& names) { return names.first == type || names.second == type; });
    if (row == kTypes.end()) {
      trace_.skipped.push_back(fmt::format("{} (unsupported type {})", name, type.substr(0, 80)));
      return;
    }
    const ByteReader& bytes = member("/data/" + std::string(item(storage, 2, Kind::text).text));
    const Tensor tensor = view(bytes, name, static_cast<DType>(row - kTypes.begin()), call);
    trace_.records.push_back({.name = name, .tensor = tensor, .origin = file_.origin()});
  }

  void visit_call(const Node& call, const std::string& name, int depth) {
    if (call.text.starts_with("torch._utils._rebuild_tensor")) {
      add_tensor(call, name);
    } else if (call.text.starts_with("torch._utils._rebuild_parameter")) {
      visit(item(call, 0, Kind::call), name, depth + 1);
    } else if (call.text.ends_with("_rebuild_from_type_v2")) {  // a subclass, or extra attributes
      visit({Kind::call, 0, item(call, 0, Kind::global).text, item(call, 2, Kind::sequence).items},
            name, depth + 1);
    } else if (call.text.ends_with("._reconstruct")) {
      trace_.skipped.push_back(name + " (a pickled NumPy array)");
    }
  }

  void visit(const Node& node, const std::string& name, int depth) {
    if (depth > kDeepest || name.size() > kLongestName || visits_-- == 0) {
      throw file_.damaged("the pickle nests too deeply, or repeats its parts too often");
    }
    const std::string prefix = name.empty() ? name : name + ".";
    if (node.kind == Kind::call) visit_call(node, name, depth);
    for (std::size_t i = 0; node.kind == Kind::sequence && i < node.items.size(); ++i) {
      const Node& element = pickle_.nodes[node.items[i]];
      visit(element, element.items.empty() ? "" : prefix + std::to_string(i), depth + 1);
    }
    for (std::size_t i = 1; node.kind == Kind::dictionary && i < node.items.size(); i += 2) {
      const Node& key = pickle_.nodes[node.items[i - 1]];
      const std::string word = key.kind == Kind::text
                                   ? std::string(key.text.substr(0, kLongestName + 1))
                                   : std::to_string(key.number);
      visit(pickle_.nodes[node.items[i]], prefix + word, depth + 1);
    }
  }

  ByteReader file_;
  std::uint64_t room_;           // for the bytes of all views
  std::size_t visits_ = 10'000;  // left, since parts that are shared could multiply without end
  std::map<std::string, ByteReader> members_;  // without the archive's own folder
  Pickle pickle_;
  Trace trace_;
};

}  // namespace

// torch.save puts the pickle first.
bool is_torch(const ByteReader& file) {
  constexpr std::size_t kNameLengthAt = 26;
  constexpr std::size_t kNameAt = 30;
  const std::string_view bytes = file.rest();
  if (!is_zip(file) || bytes.size() < kNameAt) return false;
  std::uint16_t length = 0;
  std::memcpy(&length, bytes.data() + kNameLengthAt, sizeof length);
  return bytes.substr(kNameAt, length).ends_with(kPickleName);
}

Trace read_torch(const ByteReader& file) {
  Trace trace = Archive(file).read();
  done_reading(file.rest());  // the pages around its headers add up over many files
  return trace;
}

}  // namespace driftline
