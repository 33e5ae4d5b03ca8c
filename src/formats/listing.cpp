#include "formats/listing.h"

#include <algorithm>
#include <charconv>

#include "formats/byte_reader.h"

namespace driftline {

namespace fs = std::filesystem;

std::vector<fs::path> entries_of(const fs::path& folder, bool (*wanted)(const fs::path&)) {
  std::vector<fs::path> entries;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename().native().starts_with('.')) continue;
    if (wanted == nullptr || wanted(entry.path())) entries.push_back(entry.path());
  }
  std::ranges::sort(entries, {}, [](const fs::path& path) {
    return std::pair(path.native().size(), std::string_view(path.native()));
  });
  return entries;
}

std::optional<int> take_number(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return std::nullopt;
  int number = 0;
  const auto [end, error] =
      std::from_chars(text.data() + prefix.size(), text.data() + text.size(), number);
  if (error != std::errc() || text[prefix.size()] == '-') return std::nullopt;
  text.remove_prefix(end - text.data());
  return number;
}

std::optional<int> number_in_name(const fs::path& path, std::string_view prefix) {
  const std::string name = path.filename();
  std::string_view text = name;
  return take_number(text, prefix);
}

void absorb(Trace& whole, Trace part) {
  std::ranges::move(part.records, std::back_inserter(whole.records));
  std::ranges::move(part.skipped, std::back_inserter(whole.skipped));
  whole.metadata.merge(part.metadata);
}

fs::path file_beside(const fs::path& index, std::string_view name) {
  if (name.starts_with("./")) name.remove_prefix(2);
  if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string_view::npos) {
    throw Error(quote(name) + " is not a file in the dump's own folder")
        .at(index)
        .help("keep the dump's files together, as their writer left them");
  }
  return index.parent_path() / name;
}

}  // namespace driftline
