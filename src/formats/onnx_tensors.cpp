// Files that each hold one TensorProto: ONNX test data (`test_data_set_0/input_0.pb`) and ONNX
// Runtime's node dump (`name[_rank_0].tensorproto`).
#include <algorithm>
#include <map>

#include "formats/listing.h"
#include "formats/raw.h"
#include "formats/readers.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWhat = "the TensorProto";

// TensorProto's fields.
enum Field : std::uint8_t {
  kDims = 1,
  kType = 2,
  kFloats = 4,
  kInt32s = 5,
  kInt64s = 7,
  kName = 8,
  kRaw = 9,
  kDoubles = 10,
  kUInt64s = 11,
  kExternal = 13,
};

std::string type_name(std::uint64_t type) {
  static const std::map<std::uint64_t, const char*> names{
      {1, "f32"},   {2, "u8"},      {3, "i8"},      {4, "u16"},   {5, "i16"},  {6, "i32"},
      {7, "i64"},   {9, "bool"},    {10, "f16"},    {11, "f64"},  {12, "u32"}, {13, "u64"},
      {16, "bf16"}, {17, "f8e4m3"}, {19, "f8e5m2"}, {22, "int4"}, {23, "fp4"}};
  return names.contains(type) ? names.at(type) : std::to_string(type);
}

std::uint64_t varint(ByteReader& in) {
  std::uint64_t value = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    const auto byte = in.little_endian<std::uint8_t>(kWhat);
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  throw in.damaged("a number in the TensorProto never ends");
}

// A field's content. Numbers read the same from it whether or not they were packed.
ByteReader content(ByteReader& in, std::uint64_t kind) {
  if (kind == 1 || kind == 5) return in.part(kind == 1 ? 8 : 4, kWhat);
  if (kind == 2) return in.part(varint(in), kWhat);
  if (kind != 0) throw in.damaged("the TensorProto has a field of no known kind");
  ByteReader ahead = in;
  varint(ahead);
  return in.part(ahead.offset() - in.offset(), kWhat);
}

void add_proto(ByteReader in, Record record, Trace& trace) {
  Shape shape;
  std::string type = "0";
  std::optional<ByteReader> raw;
  std::vector<std::uint64_t> integers;
  const auto bytes = std::make_shared<std::string>();
  while (!in.rest().empty()) {
    const std::uint64_t tag = varint(in);
    const std::uint64_t number = tag / 8;
    ByteReader field = content(in, tag % 8);
    if (number == kType) type = type_name(varint(field));
    if (number == kName && field.size() > 0) record.name = field.rest();
    if (number == kRaw) raw = field;
    if (number == kFloats || number == kDoubles) *bytes += field.rest();
    if (number == kExternal) {
      trace.skipped.push_back(record.name + " (its data is in another file)");
      return;
    }
    while (number == kDims && !field.rest().empty() && shape.size() <= kMaxRank)
      shape.push_back(static_cast<std::int64_t>(varint(field)));
    while ((number == kInt32s || number == kInt64s || number == kUInt64s) && !field.rest().empty())
      integers.push_back(varint(field));
  }
  // Narrow types, floats among them, keep their bits in the low bytes of an integer.
  const std::int64_t width = dtype_bytes(dtype_from_name(type).value_or(DType::u8));
  for (const std::uint64_t& bits : integers)
    bytes->append(reinterpret_cast<const char*>(&bits), width);
  add_raw(raw.value_or(ByteReader(*bytes, bytes, in.origin())), type, shape, std::move(record),
          trace);
}

bool is_port(const fs::path& file) {
  return file.extension() == ".pb" &&
         (number_in_name(file, "input_") || number_in_name(file, "output_"));
}

void read_data_set(const fs::path& folder, int step, Trace& trace) {
  for (const Role role : {Role::input, Role::output}) {
    for (const fs::path& file : entries_of(folder)) {
      if (is_port(file) && file.filename().native().starts_with(role_name(role)))
        add_proto(ByteReader::open(file), {.name = file.stem(), .role = role, .step = step}, trace);
    }
  }
}

}  // namespace

// The format has no mark. Writers put the sizes first and then the type, and unlike a model's
// version and producer, both are numbers.
bool is_tensor_proto(const ByteReader& file) {
  std::string_view bytes = file.rest().substr(0, 512);
  while (bytes.starts_with('\x08')) {
    const auto* last =
        std::ranges::find_if(bytes.substr(1), [](char c) { return (c & 0x80) == 0; });
    bytes.remove_prefix(std::min<std::size_t>(last - bytes.data() + 1, bytes.size()));
  }
  return bytes.size() > 2 && bytes[0] == '\x10' && bytes[1] > 0 && bytes[1] < 32 &&
         !is_safetensors(file);
}

Trace read_tensor_proto(const ByteReader& file) {
  Trace trace;
  add_proto(file, {.name = fs::path(file.origin()).stem()}, trace);
  return trace;
}

bool is_onnx_test_entry(const fs::path& entry) {
  return is_port(entry) || number_in_name(entry, "test_data_set_");
}

Trace read_onnx_test_data(const fs::path& folder) {
  Trace trace;
  read_data_set(folder, 0, trace);
  for (const fs::path& entry : entries_of(folder)) {
    if (const auto step = number_in_name(entry, "test_data_set_"))
      read_data_set(entry, *step, trace);
  }
  return trace;
}

bool is_ort_node_output(const fs::path& entry) { return entry.extension() == ".tensorproto"; }

Trace read_ort_node_dump(const fs::path& folder) {
  Trace trace{.ordered = false};
  for (const fs::path& file : entries_of(folder, is_ort_node_output)) {
    const std::string stem = file.stem();
    std::string_view tail =
        std::string_view(stem).substr(std::min(stem.rfind("_rank_"), stem.size()));
    const int rank = take_number(tail, "_rank_").value_or(0);
    add_proto(ByteReader::open(file), {.name = stem, .rank = tail.empty() ? rank : 0}, trace);
  }
  return trace;
}

}  // namespace driftline
