// Rows of text, for a terminal or a file. Cells are escaped for each.
#pragma once
#include <string>
#include <string_view>
#include <vector>

namespace driftline {

struct Table {
  std::vector<std::string> heading;
  std::vector<std::vector<std::string>> rows;

  // Aligned, and without the columns that are empty in every row.
  [[nodiscard]] std::string terminal() const;
  [[nodiscard]] std::string markdown() const;
  [[nodiscard]] std::string csv() const;
  [[nodiscard]] std::string html() const;
};

std::string markdown_text(std::string_view text);
std::string html_text(std::string_view text);

}  // namespace driftline
