// Takes prompts, tensor values and paths out of a result. The names of modules, nodes and tensors
// stay, and so do the sizes of errors, and a source line's file name.
#pragma once
#include <string>
#include <vector>

#include "report/document.h"
#include "support/json.h"

namespace driftline {

class Redactor {
 public:
  // Both are taken out wherever they stand as whole words. Any absolute path of this machine is
  // too, given or not.
  void hide_path(const std::string& path);
  void hide_text(const std::string& text) { hide(text, false); }

  [[nodiscard]] std::string text(std::string text) const;
  [[nodiscard]] Error error(const Error& error) const;
  void apply(Report& report) const;
  void apply(Table& table) const;
  void apply(Document& document) const;
  void apply(Json& json) const;  // to every string in it

 private:
  void hide(const std::string& secret, bool path);
  void apply(Fault& fault) const;
  void apply(std::vector<std::string>& texts) const;

  struct Secret {
    std::string text;
    bool path = false;
  };
  std::vector<Secret> secrets_;  // the longest first
};

}  // namespace driftline
