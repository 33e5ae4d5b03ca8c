// The record of a search: lines of JSON that are only ever added to.
//
// A search is a function of its measurements, and each is stored under a key. So resuming is
// running the same search again, with what is stored in place of the work.
#pragma once
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "support/non_copyable.h"
#include "tune/attempt.h"

namespace driftline {

inline constexpr int kLedgerVersion = 1;

bool is_ledger(const std::filesystem::path& path);

class Ledger : NonCopyable {
 public:
  enum class Access : std::uint8_t { read, write };

  // To write, it creates the file and locks it. A last line that a kill or a full disk cut short is
  // dropped. Throws Error if the file is something else, is damaged, or is in use.
  Ledger(std::filesystem::path path, Access access);
  ~Ledger();  // removes the file if nothing was ever written

  // Stores the facts under that key, or throws Error if it holds others there.
  void freeze(const std::string& key, const Facts& facts);
  [[nodiscard]] Facts facts(const std::string& key) const;

  // What is stored under the key; `make` is called, and its result stored, if nothing is.
  Json remember(const std::string& key, const std::function<Json()>& make);
  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key); }

  // Nothing reaches the file before this, so that a baseline that fails leaves no ledger to refuse
  // the mended one. After it, each entry is on the disk before it is used.
  void begin_writing();

  // The attempts in order, with their recorded costs.
  [[nodiscard]] std::vector<Attempt> attempts() const;
  static std::string attempt_key(const std::string& name) { return "attempt " + name; }
  static std::string cost_key(int number) { return "cost " + std::to_string(number); }

 private:
  void load();
  void flush();

  std::filesystem::path path_;
  int descriptor_ = -1;
  std::int64_t length_ = 0;  // of the whole lines in the file
  bool writing_ = false;
  std::string unwritten_;
  std::map<std::string, std::string> values_;  // as JSON
};

}  // namespace driftline
