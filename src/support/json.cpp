#include "support/json.h"

#include <nlohmann/json.hpp>

#include "driftline/error.h"
#include "support/files.h"
#include "support/text.h"

namespace driftline {

std::string json_text(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json read_json_file(const std::filesystem::path& path) {
  const MappedFile file(path);
  const auto refuse = [&](const std::string& why) {
    return Error("cannot read the file as JSON")
        .at(path)
        .note(why)
        .help("save it as one JSON object, in UTF-8");
  };
  if (file.text().size() > kMaxJsonFileBytes)
    throw refuse("it is larger than " + byte_size(kMaxJsonFileBytes));
  const auto limit_depth = [&](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxJsonFileDepth)
      throw refuse("it nests deeper than " + std::to_string(kMaxJsonFileDepth));
    return true;
  };
  try {
    Json json = Json::parse(file.text(), limit_depth);
    if (!json.is_object()) throw refuse("it holds a " + std::string(json.type_name()));
    return json;
  } catch (const Json::exception& error) {
    throw refuse(error.what());
  }
}

}  // namespace driftline
