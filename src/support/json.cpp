#include "support/json.h"

#include <nlohmann/json.hpp>

namespace driftline {

std::string json_text(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace driftline
