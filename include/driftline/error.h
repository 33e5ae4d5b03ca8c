// The one error the library throws: what went wrong, where, and what to try.
#pragma once
#include <stdexcept>
#include <string>
#include <utility>

namespace driftline {

// A run that cannot go on. The command line prints it and exits with 2.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& what) : std::runtime_error(what) {}

  // Each sets one line of the message: `throw Error("...").at(path).help("...")`.
  Error&& at(std::string text) && { return set(where_, std::move(text)); }
  Error&& note(std::string text) && { return set(note_, std::move(text)); }
  Error&& help(std::string text) && { return set(help_, std::move(text)); }

  [[nodiscard]] const std::string& where() const { return where_; }
  [[nodiscard]] const std::string& note_text() const { return note_; }
  [[nodiscard]] const std::string& help_text() const { return help_; }

  // What went wrong and its note, on one line.
  [[nodiscard]] std::string one_line() const {
    return what() + (note_.empty() ? "" : ": " + note_);
  }
  // The note, which holds an engine's own words, or else what went wrong.
  [[nodiscard]] std::string reason() const { return note_.empty() ? what() : note_; }

 private:
  Error&& set(std::string& field, std::string text) {
    field = std::move(text);
    return std::move(*this);
  }

  std::string where_;
  std::string note_;
  std::string help_;
};

}  // namespace driftline
