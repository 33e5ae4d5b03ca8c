#include <doctest/doctest.h>

#include <array>
#include <filesystem>
#include <random>

#include "driftline/drift.h"
#include "formats/json_reader.h"
#include "formats/open.h"
#include "formats/readers.h"
#include "formats/trace_writer.h"
#include "support/files.h"

namespace driftline {
namespace {

namespace fs = std::filesystem;

const fs::path& data_folder() {
  static const fs::path folder = DRIFTLINE_TEST_DATA;
  return folder;
}

// In memory of exactly that size, so that AddressSanitizer sees any read past the end.
ByteReader reader_of(std::string_view text) {
  const auto held = std::make_shared<std::vector<char>>(text.begin(), text.end());
  return {{held->data(), held->size()}, held, "memory"};
}

std::string mutated(std::string bytes, std::mt19937& random) {
  constexpr std::string_view kTokens{"\0\xff{}[](),:\"\\-09", 15};
  for (auto edits = 1 + (random() % 3); edits > 0 && !bytes.empty(); --edits) {
    const std::size_t at = random() % bytes.size();
    const auto kind = random() % 8;
    if (kind == 0) bytes.resize(at);
    if (kind == 1) bytes.erase(at, 1);
    if (kind == 2) bytes.insert(at, 1 + (random() % 20), '9');
    if (kind == 3) bytes.replace(at, 4, "\xff\xff\xff\xff");
    if (kind == 4) bytes[at] = static_cast<char>(random());
    if (kind >= 5) bytes[at] = kTokens[random() % kTokens.size()];
  }
  return bytes;
}

// Each damaged copy must be refused with Error, or give tensors that can be read whole.
void check_mutations(const fs::path& sample, int rounds,
                     const std::function<Trace(const std::string&)>& read) {
  INFO(sample.string());
  const std::string original(MappedFile(sample).text());
  REQUIRE_FALSE(read(original).records.empty());
  std::mt19937 random(3);
  int refused = 0;
  for (int round = 0; round < rounds; ++round) {
    try {
      for (const Record& record : read(mutated(original, random)).records) {
        CHECK(measure_drift(record.tensor, record.tensor).exact());
      }
    } catch (const Error& error) {
      CHECK_FALSE(error.where().empty());
      ++refused;
    }
  }
  CHECK(refused > rounds / 4);
}

Tensor counting(DType dtype, const Shape& shape) {
  std::vector<double> values(element_count(shape));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i % 100);
  return make_tensor(dtype, shape, values);
}

TEST_CASE("damaged files are refused or read safely") {
  const auto readers = std::to_array<std::pair<const char*, Trace (*)(const ByteReader&)>>(
      {{"version1.trace/tensors-00000.safetensors", read_safetensors},
       {"big_endian.npy", read_npy},
       {"stored.npz", read_npz},
       {"deflated.npz", read_npz},
       {"views.pt", read_torch},
       {"polygraphy.json", read_polygraphy}});
  for (const auto& row : readers) {
    check_mutations(data_folder() / row.first, 3000,
                    [&](const std::string& bytes) { return row.second(reader_of(bytes)); });
  }
}

TEST_CASE("damaged manifests are refused or read safely") {
  const TemporaryPath folder = TemporaryPath::scratch_folder();
  fs::copy(data_folder() / "version1.trace", folder.path());
  check_mutations(folder.path() / "manifest.json", 300, [&](const std::string& bytes) {
    write_text(folder.path() / "manifest.json", bytes);
    return read_trace_folder(folder.path());
  });
}

TEST_CASE("JSON strings are unescaped") {
  JsonReader json(reader_of(R"("a\"\\\/\n\u0041\u00e9\u20ac\ud83d\ude00\\")"));
  CHECK(json.string() == "a\"\\/\nAé€😀\\");
  for (const char* bad : {R"("\x")", R"("\u12")", R"("\ud83dxxxxxx")", R"("open\")"}) {
    CHECK_THROWS_AS(JsonReader(reader_of(bad)).string(), Error);
  }
}

TEST_CASE("JSON numbers and nesting are bounded") {
  CHECK_THROWS_AS(JsonReader(reader_of("9223372036854775808")).integer(), Error);
  CHECK_THROWS_AS(JsonReader(reader_of("1.5")).integer(), Error);
  CHECK_THROWS_AS(JsonReader(reader_of(std::string(100'000, '['))).skip(), Error);
  CHECK_NOTHROW(JsonReader(reader_of(R"([NaN, -Infinity, 1e-3, null, {"a": [true]}])")).skip());
}

TEST_CASE("a trace keeps every field and tensor") {
  const TemporaryPath folder = TemporaryPath::scratch_folder();
  const Tensor large = sliced(counting(DType::f64, {1100, 2001}), 1, 1, 2000);
  const std::vector<Record> records = {
      {.name = "ids", .tensor = counting(DType::u8, {3}), .role = Role::input},
      {"x\n\"é", permuted(counting(DType::bf16, {2, 3}), std::array{1, 0}), Role::intermediate,
       "layers.0", "MatMul", "node_1", "draft", 2, 1},
      {.name = "ids", .tensor = counting(DType::i64, {})},
      {.name = "__metadata__", .tensor = counting(DType::f32, {0, 2})},
      {.name = "large", .tensor = large},
      {.name = "", .tensor = counting(DType::boolean, {2}), .role = Role::output}};
  TraceWriter writer(folder.path() / "run", {{"model", "toy"}});
  for (const Record& record : records) writer.add(record);
  writer.finish();

  const Trace trace = open_trace(folder.path() / "run");
  CHECK(trace.metadata == Metadata{{"model", "toy"}});
  REQUIRE(trace.records.size() == records.size());
  const auto fields = [](const Record& r) {
    return std::tie(r.name, r.role, r.module, r.operation, r.node, r.stream, r.step, r.rank);
  };
  for (std::size_t i = 0; i < records.size(); ++i) {
    CHECK(fields(trace.records[i]) == fields(records[i]));
    CHECK(identical(trace.records[i].tensor, records[i].tensor));
  }
  const std::vector<NamedTensor> inputs = read_tensors(folder.path() / "run");
  REQUIRE(inputs.size() == 1);
  CHECK(inputs[0].name == "ids");
}

TEST_CASE("a trace appears whole, and replaces only a trace") {
  const TemporaryPath folder = TemporaryPath::scratch_folder();
  const fs::path path = folder.path() / "run";
  const auto write = [&](const std::string& name, bool finish) {
    TraceWriter writer(path / "");
    writer.add({.name = name, .tensor = counting(DType::f32, {2})});
    if (finish) writer.finish();
  };
  write("abandoned", false);
  CHECK(fs::is_empty(folder.path()));
  write("first", true);
  write("second", true);
  write("abandoned", false);
  CHECK(open_trace(path).records[0].name == "second");
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);

  write_text(path / "notes.txt", "mine");
  CHECK_THROWS_AS(write("third", true), Error);
  CHECK_THROWS_AS(TraceWriter(path / "notes.txt"), Error);
  CHECK_THROWS_AS(TraceWriter(folder.path()), Error);
  CHECK(MappedFile(path / "notes.txt").text() == "mine");
}

}  // namespace
}  // namespace driftline
