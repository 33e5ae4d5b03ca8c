// Polygraphy's JSON, in which an array is the base64 of a whole npy file:
//
//   --save-inputs    [{name: {"array": ...}}, ...], one object for each iteration
//   --save-outputs   {"lst": [[runner, [{"outputs": {name: {"values": {"array": ...}}}}, ...]]]}
//
// A path with no extension is a folder with a file for each iteration. Iterations become steps.
// Runners become streams if there are several.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "formats/json_reader.h"
#include "formats/listing.h"
#include "formats/readers.h"
#include "formats/spool.h"
#include "formats/zip.h"

namespace driftline {
namespace {

constexpr std::uint32_t kNotADigit = 1U << 24U;

constexpr std::array<std::uint32_t, 256> kBase64Values = [] {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::array<std::uint32_t, 256> values{};
  values.fill(kNotADigit);
  for (std::uint32_t i = 0; i < kDigits.size(); ++i) {
    values[static_cast<unsigned char>(kDigits[i])] = i;
  }
  return values;
}();

// Each digit's bits, where they lie among the three bytes that four digits give.
constexpr auto kPlacedValues = [] {
  std::array<std::array<std::uint32_t, 256>, 4> placed{};
  for (unsigned place = 0; place < 4; ++place) {
    for (std::size_t digit = 0; digit < 256; ++digit) {
      const std::uint32_t bits = kBase64Values[digit] << (18 - (6 * place));
      placed[place][digit] =
          kBase64Values[digit] == kNotADigit ? kNotADigit : __builtin_bswap32(bits) >> 8U;
    }
  }
  return placed;
}();

// Decodes whole groups of four for as long as they are plain digits. Writes one byte too many.
void decode_groups(std::string_view& text, char*& to) {
  const auto* from = reinterpret_cast<const unsigned char*>(text.data());
  char* next = to;
  std::size_t done = 0;
  for (const std::size_t size = text.size(); done + 4 <= size; done += 4, next += 3) {
    const std::uint32_t bytes = kPlacedValues[0][from[done]] | kPlacedValues[1][from[done + 1]] |
                                kPlacedValues[2][from[done + 2]] | kPlacedValues[3][from[done + 3]];
    if (bytes >= kNotADigit) break;
    std::memcpy(next, &bytes, sizeof bytes);
  }
  text.remove_prefix(done);
  to = next;
}

// False if the text is not base64. Backslashes are passed over: some tools write "/" as "\/".
bool decode_base64(std::string_view text, Spool& spool) {
  constexpr std::size_t kChunk = 1 << 18;
  while (text.ends_with('=')) text.remove_suffix(1);
  std::string out(std::min(kChunk, text.size()), '\0');
  std::uint32_t bits = 0;
  unsigned held = 0;
  for (std::size_t start = 0; start < text.size(); start += kChunk) {
    const std::string_view chunk = text.substr(start, kChunk);
    char* next = out.data();
    std::string_view rest = chunk;
    if (held == 0) decode_groups(rest, next);
    for (const unsigned char digit : rest) {
      if (kBase64Values[digit] == kNotADigit) {
        if (digit == '\\') continue;
        return false;
      }
      bits = (bits << 6U) | kBase64Values[digit];
      held += 6;
      if (held < 8) continue;
      held -= 8;
      *next++ = static_cast<char>(bits >> held);
    }
    spool.append({out.data(), next});
    done_reading(chunk);
  }
  return true;
}

// "onnxrt-runner-N0-12/25/26-05:03:03" without its time, which differs from run to run.
std::string without_time(const std::string& runner) {
  const std::size_t mark = runner.rfind("-N");
  return runner.substr(0, mark == std::string::npos ? mark : runner.find('-', mark + 1));
}

bool mentions(const ByteReader& file, std::string_view key) {
  return file.rest().substr(0, 4096).find(key) != std::string_view::npos;
}

class Parser {
 public:
  explicit Parser(const ByteReader& file)
      : origin_(file.origin()), json_(file), has_results_(mentions(file, "\"lst\"")) {}

  Trace parse() {
    if (json_.peek() == '[') {
      each_step({.role = Role::input}, [this](const Record& place) { read_arrays(place); });
    } else if (!has_results_) {
      read_arrays({.role = Role::input});
    } else {
      read_member("lst", [this] { json_.array([this] { read_runner(); }); });
    }
    json_.finish();
    if (runners_.size() == 1) trace_.metadata["engine"] = runners_[0];
    ByteReader decoded = spool_.finish(origin_);
    for (auto& [record, size] : arrays_) {
      if (runners_.size() == 1) record.stream.clear();
      record.origin = origin_;
      ByteReader array = decoded.part(size, record.name).renamed(origin_ + ", " + record.name);
      if (is_torch(array)) {
        for (const Record& held : read_torch(array).records) {
          record.tensor = held.tensor;
          trace_.records.push_back(record);
        }
      } else {
        add_npy_array(unzipped(std::move(array)), std::move(record), trace_);
      }
    }
    trace_.ordered = !is_sorted_by_name(trace_.records);
    return std::move(trace_);
  }

 private:
  // Older releases wrapped each array in an npz file.
  static ByteReader unzipped(ByteReader array) {
    if (!is_zip(array)) return array;
    const std::vector<ZipMember> members = read_zip(array);
    if (members.empty()) throw array.damaged("the array is empty");
    return members[0].content;
  }

  // Reads an object, of which only one member matters.
  void read_member(std::string_view wanted, const std::function<void()>& read) {
    bool found = false;
    json_.object([&](const std::string& key) {
      if (key != wanted) return json_.skip();
      found = true;
      read();
    });
    if (found) return;
    throw json_.damaged(fmt::format("Polygraphy's `{}` is missing", wanted))
        .help("give a file from `polygraphy run --save-outputs` or `--save-inputs`");
  }

  void each_step(Record place, const std::function<void(const Record&)>& read) {
    json_.array([&] {
      read(place);
      ++place.step;
    });
  }

  void read_runner() {
    int field = 0;
    json_.array([&] {
      if (field++ == 0) {
        runners_.push_back(without_time(json_.string()));
        return;
      }
      each_step({.stream = runners_.back()}, [this](const Record& place) {
        read_member("outputs", [&] { read_arrays(place); });
      });
    });
  }

  void read_arrays(const Record& place) {
    json_.object([&](const std::string& name) {
      Record record = place;
      record.name = name;
      if (!read_array(record)) trace_.skipped.push_back(name + " (not an array)");
    });
  }

  // False for anything but a NumPy array or a torch tensor.
  bool read_array(const Record& record) {
    bool found = false;
    if (json_.peek() != '{') {
      json_.skip();
      return found;
    }
    json_.object([&](const std::string& key) {
      if (found || (key != "values" && key != "array" && key != "tensor")) return json_.skip();
      found = key != "values" || read_array(record);
      if (key == "values") return;
      const std::uint64_t start = spool_.size();
      if (!decode_base64(json_.raw_string(), spool_)) {
        throw json_.damaged(fmt::format("array {} is not base64", quote(record.name)))
            .help("save it again with a current Polygraphy");
      }
      arrays_.emplace_back(record, spool_.size() - start);
    });
    return found;
  }

  std::string origin_;
  JsonReader json_;
  bool has_results_;
  Spool spool_;
  std::vector<std::pair<Record, std::uint64_t>> arrays_;  // each with its size in the spool
  std::vector<std::string> runners_;
  Trace trace_;
};

}  // namespace

bool is_polygraphy(const ByteReader& file) {
  const char first = JsonReader(file).peek();
  return (first == '{' && mentions(file, "\"lst\"")) ||
         (first == '[' && (mentions(file, "\"array\"") || mentions(file, "\"tensor\"")));
}

Trace read_polygraphy(const ByteReader& file) { return Parser(file).parse(); }

bool is_polygraphy_iteration(const std::filesystem::path& entry) {
  const std::string name = entry.filename();
  std::string_view rest = name;
  return take_number(rest, "") && rest == ".json";
}

Trace read_polygraphy_folder(const std::filesystem::path& folder) {
  Trace trace;
  for (const std::filesystem::path& file : entries_of(folder, is_polygraphy_iteration)) {
    Trace iteration = read_polygraphy(ByteReader::open(file));
    for (Record& record : iteration.records) record.step = number_in_name(file, "").value();
    trace.ordered = iteration.ordered;
    absorb(trace, std::move(iteration));
  }
  return trace;
}

}  // namespace driftline
