// An npy file is a magic string, a version, a header length, a Python dict literal such as
// {'descr': '<f4', 'fortran_order': False, 'shape': (2, 4), }, and the data. The literal is
// matched, never evaluated. An npz file is a zip archive of npy files, in the order saved.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "formats/readers.h"
#include "formats/spool.h"
#include "formats/zip.h"

namespace driftline {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::uint64_t kLargestNpyHeader = 1 << 20;

constexpr auto kNpyTypes =
    std::to_array<std::pair<std::string_view, DType>>({{"f8", DType::f64},
                                                       {"f4", DType::f32},
                                                       {"f2", DType::f16},
                                                       {"i8", DType::i64},
                                                       {"i4", DType::i32},
                                                       {"i2", DType::i16},
                                                       {"i1", DType::i8},
                                                       {"u8", DType::u64},
                                                       {"u4", DType::u32},
                                                       {"u2", DType::u16},
                                                       {"u1", DType::u8},
                                                       {"b1", DType::boolean}});

void skip_any(std::string_view& text, std::string_view characters) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
}

class Header {
 public:
  explicit Header(ByteReader bytes) : bytes_(std::move(bytes)) {}

  // Such as "<f4"; empty for a structured type.
  [[nodiscard]] std::string_view descr() const {
    const std::string_view text = value_of("descr");
    if (text[0] == '[') return {};
    const std::size_t end = text.find(text[0], 1);
    if ((text[0] != '\'' && text[0] != '"') || end == std::string_view::npos) throw bad("descr");
    return text.substr(1, end - 1);
  }

  [[nodiscard]] bool fortran_order() const {
    const std::string_view text = value_of("fortran_order");
    if (!text.starts_with("True") && !text.starts_with("False")) throw bad("fortran_order");
    return text[0] == 'T';
  }

  [[nodiscard]] Shape shape() const {
    std::string_view text = value_of("shape");
    if (text[0] != '(') throw bad("shape");
    text.remove_prefix(1);
    Shape shape;
    for (skip_any(text, " "); !text.starts_with(')'); skip_any(text, "L, ")) {  // Python 2 adds L
      const char* begin = text.data();
      const auto [stop, code] = std::from_chars(begin, begin + text.size(), shape.emplace_back());
      if (code != std::errc()) throw bad("shape");
      text.remove_prefix(stop - begin);
    }
    return shape;
  }

 private:
  [[nodiscard]] Error bad(std::string_view key) const {
    return bytes_.damaged(fmt::format("the npy header has no valid `{}`", key));
  }

  // The text from the key's value on; never empty.
  [[nodiscard]] std::string_view value_of(std::string_view key) const {
    std::string_view text = bytes_.rest();
    const std::size_t found = text.find(key);
    if (found == std::string_view::npos || found + key.size() == text.size()) throw bad(key);
    text.remove_prefix(found + key.size() + 1);  // and its closing quote
    skip_any(text, " :");
    if (text.empty()) throw bad(key);
    return text;
  }

  ByteReader bytes_;
};

Header read_npy_header(ByteReader& file) {
  constexpr std::string_view kWhat = "the npy header";
  if (!is_npy(file)) throw file.damaged("expected an npy array");
  file.take(kMagic.size(), kWhat);
  const int major = file.little_endian<std::uint16_t>(kWhat) % 256;
  if (major < 1 || major > 3) {
    throw file.damaged(fmt::format("npy version {} is unknown", major))
        .help("versions 1 to 3 are read; save the array again with numpy.save");
  }
  const std::uint64_t length = major == 1 ? file.little_endian<std::uint16_t>(kWhat)
                                          : file.little_endian<std::uint32_t>(kWhat);
  if (length > kLargestNpyHeader) throw file.damaged("the npy header is over 1 MB");
  done_reading(file.rest().substr(0, length));
  return Header(file.part(length, kWhat));
}

std::string why_unsupported(std::string_view descr) {
  if (descr.empty()) return "a structured array";
  if (descr.ends_with('O')) return "pickled objects, which are never loaded";
  if (descr.ends_with("V2") || descr.ends_with("V1")) {
    return "untyped bytes; save bf16 and fp8 as safetensors, or widen them to float32";
  }
  return "unsupported type " + quote(descr);
}

Tensor byte_swapped(const Tensor& tensor, const std::string& origin) {
  constexpr std::size_t kChunk = 1 << 20;
  const std::string_view bytes(reinterpret_cast<const char*>(tensor.data), tensor.bytes());
  const std::int64_t width = dtype_bytes(tensor.dtype);
  Spool spool;
  for (std::size_t start = 0; start < bytes.size(); start += kChunk) {
    std::string chunk(bytes.substr(start, kChunk));
    done_reading(bytes.substr(start, kChunk));
    for (auto element = chunk.begin(); element != chunk.end(); element += width) {
      std::reverse(element, element + width);
    }
    spool.append(chunk);
  }
  return spool.finish(origin).tensor("", tensor.dtype, tensor.shape);
}

}  // namespace

bool is_npy(const ByteReader& file) { return file.rest().starts_with(kMagic); }

void add_npy_array(ByteReader file, Record record, Trace& trace) {
  const Header header = read_npy_header(file);
  const std::string_view descr = header.descr();
  std::string_view code = descr;
  skip_any(code, "<>|=");
  const auto* type = std::ranges::find(kNpyTypes, code, [](const auto& row) { return row.first; });
  if (type == kNpyTypes.end()) {
    trace.skipped.push_back(fmt::format("{} ({})", record.name, why_unsupported(descr)));
    return;
  }
  Tensor& tensor = record.tensor;
  tensor = file.tensor(record.name, type->second, header.shape());
  if (!file.rest().empty()) {
    throw file.damaged(fmt::format("{} bytes follow the npy array", file.rest().size()))
        .note(fmt::format("{} takes {} bytes", describe(tensor), tensor.bytes()))
        .help("save one array in each npy file, or several with numpy.savez");
  }
  if (descr.starts_with('>')) tensor = byte_swapped(tensor, file.origin());
  if (header.fortran_order()) {
    tensor.strides = row_major_strides({tensor.shape.rbegin(), tensor.shape.rend()});
    std::ranges::reverse(tensor.strides);
  }
  trace.records.push_back(std::move(record));
}

Trace read_npy(const ByteReader& file) {
  Trace trace;
  Record record{.name = std::filesystem::path(file.origin()).stem(), .origin = file.origin()};
  add_npy_array(file, std::move(record), trace);
  return trace;
}

Trace read_npz(const ByteReader& file) {
  constexpr std::string_view kSuffix = ".npy";
  Trace trace;
  for (auto& [name, content] : read_zip(file)) {
    if (name.ends_with("/data.pkl")) return read_torch(file);  // packed again, in another order
    if (name.ends_with(kSuffix)) {
      name.resize(name.size() - kSuffix.size());
    } else if (!is_npy(content)) {
      trace.skipped.push_back(name + " (not an npy array)");
      continue;
    }
    add_npy_array(std::move(content), {.name = name, .origin = file.origin()}, trace);
  }
  trace.ordered = !is_sorted_by_name(trace.records);
  return trace;
}

}  // namespace driftline
