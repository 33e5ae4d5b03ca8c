// Hashes of files, remembered between runs.
#pragma once
#include <filesystem>

#include "driftline/report.h"
#include "support/files.h"

namespace driftline {

FileDigest digest(const MappedFile& file);

// The same, but read from the cache if the file has kept its device, inode, size and both its
// times. If the entry is damaged or of another version, the file is hashed again.
FileDigest remembered_digest(const std::filesystem::path& path);

}  // namespace driftline
