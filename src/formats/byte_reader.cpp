#include "formats/byte_reader.h"

#include <fmt/format.h>

#include <utility>

#include "support/files.h"

namespace driftline {

ByteReader::ByteReader(std::string_view bytes, std::shared_ptr<const void> owner,
                       std::string origin)
    : bytes_(bytes), owner_(std::move(owner)), origin_(std::move(origin)) {}

ByteReader ByteReader::open(const std::filesystem::path& path) {
  const std::shared_ptr<const MappedFile> file = map_file(path);
  // A process gets about 65,000 mappings, and a dump may hold more small files than that.
  constexpr std::size_t kLargestCopied = 16 << 10;
  if (file->text().size() > kLargestCopied) return {file->text(), file, path};
  const auto copy = std::make_shared<const std::string>(file->text());
  return {*copy, copy, path};
}

void ByteReader::seek(std::uint64_t offset, std::string_view what) {
  if (offset > size()) {
    throw damaged(fmt::format("{} lies past the end of the data", what))
        .note(fmt::format("it should start at byte {} of {}", offset, size()));
  }
  offset_ = offset;
}

std::string_view ByteReader::take(std::uint64_t count, std::string_view what) {
  if (count > size() - offset_) {
    throw damaged(fmt::format("{} is truncated", what))
        .note(fmt::format("it takes {} bytes; found {}", count, size() - offset_));
  }
  offset_ += count;
  return bytes_.substr(offset_ - count, count);
}

ByteReader ByteReader::part(std::uint64_t count, std::string_view what) {
  const std::uint64_t start = offset_;
  ByteReader result(take(count, what), owner_, origin_);
  result.base_ = base_ + start;
  return result;
}

Tensor ByteReader::tensor(std::string_view name, DType dtype, Shape shape) {
  if (shape.size() > kMaxRank) {
    throw damaged(fmt::format("tensor {} has more than {} axes", quote(name), kMaxRank));
  }
  std::uint64_t needed = 0;
  try {
    needed = element_count(shape) * dtype_bytes(dtype);
  } catch (const Error& error) {
    throw damaged(fmt::format("tensor {}: {}", quote(name), error.what()));
  }
  Tensor result{dtype, std::move(shape), {}, nullptr, owner_};
  if (needed > rest().size()) {
    Error error = damaged(fmt::format("tensor {} is shorter than its shape needs", quote(name)))
                      .note(fmt::format("{} takes {} bytes; found {}", describe(result), needed,
                                        rest().size()));
    if (dtype != DType::f32 || needed != 2 * rest().size()) throw std::move(error);
    throw std::move(error).help("that is exactly half; check whether the engine wrote f16");
  }
  result.data = reinterpret_cast<const std::byte*>(take(needed, name).data());
  return result;
}

ByteReader ByteReader::renamed(std::string origin) const {
  return {bytes_, owner_, std::move(origin)};
}

Error ByteReader::damaged(const std::string& what) const {
  return Error(what)
      .at(fmt::format("{}, byte {}", origin_, base_ + offset_))
      .help("the file is damaged or incomplete; write or copy it again");
}

void done_reading(std::string_view bytes) { done_reading(std::as_bytes(std::span(bytes))); }

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 120;
  return fmt::format("`{}{}`", text.substr(0, kLongest), text.size() > kLongest ? "..." : "");
}

}  // namespace driftline
