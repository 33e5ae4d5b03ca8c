#include "tune/ledger.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace driftline {
namespace {

constexpr std::string_view kStart = R"({"driftline_ledger":)";
constexpr const char* kAfresh =
    "run the first command to resume; to start afresh, remove the ledger or name another with "
    "--ledger";
constexpr int kDeepest = 8;

std::string first_line() { return std::string(kStart) + std::to_string(kLedgerVersion) + "}\n"; }

std::string dumped(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

bool is_ledger(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  std::string head(kStart.size(), '\0');
  std::ifstream(path, std::ios::binary).read(head.data(), std::ssize(head));
  return head == kStart;
}

Ledger::Ledger(std::filesystem::path path, Access access) : path_(std::move(path)) {
  if (access == Access::write) {
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor_ < 0) {
      throw Error("cannot open the ledger")
          .at(path_)
          .note(std::generic_category().message(errno))
          .help("name another with --ledger");
    }
  }
  try {
    if (descriptor_ >= 0 && flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      throw Error("another run is using the ledger")
          .at(path_)
          .help("wait for it, or choose another output");
    load();
  } catch (const Error&) {
    if (descriptor_ >= 0) close(descriptor_);
    throw;
  }
}

Ledger::~Ledger() {
  if (descriptor_ < 0) return;
  if (length_ == 0) unlink(path_.c_str());
  close(descriptor_);
}

void Ledger::load() {
  const MappedFile file(path_);
  std::string_view text = file.text();
  unwritten_ = first_line();
  if (unwritten_.starts_with(text) && text.size() < unwritten_.size()) return;
  if (!text.starts_with(kStart))
    throw Error("this file is not a ledger").at(path_).help("name another with --ledger");
  if (!text.starts_with(unwritten_))
    throw Error("the ledger is of another version")
        .at(path_)
        .help("use the driftline that wrote it, or start afresh");
  text = text.substr(0, text.rfind('\n') + 1);
  length_ = std::ssize(text);
  text.remove_prefix(std::exchange(unwritten_, "").size());
  for (int number = 2; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(line.size() + 1);
    const auto shallow = [](int depth, auto, const Json&) { return depth <= kDeepest; };
    const Json entry = Json::parse(line, shallow, false);
    const bool whole =
        entry.is_object() && entry.value("key", Json()).is_string() && entry.contains("value");
    if (!whole ||
        entry.value("hash", Json()) != hash_text(dumped(entry["key"]) + dumped(entry["value"]))) {
      throw Error("the ledger has been damaged or edited")
          .at(path_.string() + ":" + std::to_string(number))
          .help("remove that line and those after it, or the whole ledger");
    }
    values_[entry["key"]] = dumped(entry["value"]);
  }
}

void Ledger::flush() {
  bool written = ftruncate(descriptor_, length_) == 0;
  for (std::size_t done = 0; written && done < unwritten_.size();) {
    const ssize_t count = pwrite(descriptor_, &unwritten_[done], unwritten_.size() - done,
                                 length_ + static_cast<off_t>(done));
    written = count > 0;
    done += count;
  }
  if (!written || fsync(descriptor_) != 0) {
    throw Error("cannot write the ledger")
        .at(path_)
        .note(std::generic_category().message(errno))
        .help("make room, and run the same command again to resume");
  }
  length_ += std::ssize(std::exchange(unwritten_, ""));
}

void Ledger::begin_writing() {
  writing_ = true;
  flush();
}

Json Ledger::remember(const std::string& key, const std::function<Json()>& make) {
  if (!has(key)) {
    const std::string value = dumped(make());
    values_[key] = value;
    unwritten_ += R"({"key":)" + dumped(key) + R"(,"value":)" + value + R"(,"hash":")" +
                  hash_text(dumped(key) + value) + "\"}\n";
    if (writing_) flush();
  }
  // Read back even when new, so that a resumed search sees the very same values.
  return Json::parse(values_.at(key));
}

void Ledger::freeze(const std::string& key, const Facts& facts) {
  const Json wanted = Json::parse(dumped(facts_json(facts)));
  const Json held = remember(key, [&] { return facts_json(facts); });
  for (const auto& [name, value] : wanted.items()) {
    if (held.value(name, Json()) == value) continue;
    throw Error("the ledger was written under another " + name)
        .at(path_)
        .note("it has " + held.value(name, "none") + "; this run has " + value.get<std::string>())
        .help(kAfresh);
  }
}

Facts Ledger::facts(const std::string& key) const {
  const Json held = has(key) ? Json::parse(values_.at(key)) : Json::object();
  Facts facts;
  for (const auto& [name, value] : held.items()) facts.emplace_back(name, value);
  return facts;
}

std::vector<Attempt> Ledger::attempts() const {
  std::vector<Attempt> attempts;
  for (const auto& [key, value] : values_) {
    if (!key.starts_with(attempt_key(""))) continue;
    Attempt& attempt = attempts.emplace_back(attempt_from(Json::parse(value)));
    if (const auto cost = values_.find(cost_key(attempt.number)); cost != values_.end())
      attempt.cost = cost_from(Json::parse(cost->second));
  }
  std::ranges::sort(attempts, {}, &Attempt::number);
  for (int number = 0; number < std::ssize(attempts); ++number) {
    if (attempts[number].number != number)
      throw Error("the ledger lacks attempt " + std::to_string(number))
          .at(path_)
          .help("remove it, and start afresh");
  }
  return attempts;
}

}  // namespace driftline
