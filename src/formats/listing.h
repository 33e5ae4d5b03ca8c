// What the readers of folders share: finding files, and reading the numbers in their names.
#pragma once
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "driftline/trace.h"

namespace driftline {

// What the folder holds, or only the `wanted` part; hidden entries are left out. Shorter names
// come first, so that `dump_2` precedes `dump_10`.
std::vector<std::filesystem::path> entries_of(
    const std::filesystem::path& folder, bool (*wanted)(const std::filesystem::path&) = nullptr);

// Takes `prefix` and the number after it off the front of `text`; leaves `text` alone if it does
// not start that way.
std::optional<int> take_number(std::string_view& text, std::string_view prefix);

// The number that follows `prefix` at the start of the path's last part.
std::optional<int> number_in_name(const std::filesystem::path& path, std::string_view prefix);

// Moves the records, metadata and skipped entries of `part` to the end of `whole`.
void absorb(Trace& whole, Trace part);

// A file that an index names. Throws Error unless it lies in the index's own folder.
std::filesystem::path file_beside(const std::filesystem::path& index, std::string_view name);

}  // namespace driftline
