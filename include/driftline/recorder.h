// Writes a driftline trace from inside an engine. This header stands alone: it needs C++17 and
// POSIX, and can be copied into any project. See docs/recording.md.
//
//   driftline::Recorder recorder("run.trace");
//   recorder.add("input_ids", "I64", {1, 12}, ids, driftline::Recorder::kInput);
//   recorder.add("model.layers.0", "F16", {1, 12, 1024}, hidden);
//   recorder.next_step();
//
// The trace is readable after every call, however the process ends. Each JSON list ends in blanks
// that later entries overwrite, after their data is written and within one page, so that a kill
// cannot tear them.
#pragma once
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace driftline {

class Recorder {
 public:
  static constexpr const char* kInput = "input";
  static constexpr const char* kIntermediate = "intermediate";
  static constexpr const char* kOutput = "output";

  // Replaces an earlier trace at `path`, and throws if anything else is there. Give each process
  // its rank, and each model its stream, to record several into one `path`.
  explicit Recorder(const std::filesystem::path& path, const std::string& stream = "", int rank = 0,
                    int ranks = 1)
      : folder_(path), place_(",\"rank\":" + std::to_string(rank)) {
    if (ranks > 1 || !stream.empty()) {
      if (std::filesystem::exists(path / "manifest.json")) refuse(path);
      folder_ /= stream + (stream.empty() ? "rank-" : "-rank-") + std::to_string(rank);
    }
    if (!stream.empty()) place_ += ",\"stream\":" + quoted(stream);
    clear_folder();
    manifest_text_ = R"({"format":"driftline-trace","version":1,"metadata":{"ranks":")" +
                     std::to_string(ranks) + R"("},"tensors":[)";
    rewrite_manifest(kPage);
  }

  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  Recorder(Recorder&&) = delete;
  Recorder& operator=(Recorder&&) = delete;
  ~Recorder() {
    ::close(manifest_);
    ::close(tensors_);
  }

  // Stores dense, row-major host memory. `type` is safetensors' name: F64, F32, F16, BF16,
  // F8_E4M3, F8_E5M2, I64, I32, I16, I8, U64, U32, U16, U8 or BOOL. Thread-safe.
  void add(const std::string& name, const std::string& type, const std::vector<std::int64_t>& shape,
           const void* data, const char* role = kIntermediate) {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::size_t bytes = element_bytes(type);
    std::string sizes;
    for (const std::int64_t size : shape) {
      if (size < 0) throw std::invalid_argument("driftline: " + name + " has a negative size");
      bytes *= static_cast<std::size_t>(size);
      sizes += (sizes.empty() ? "" : ",") + std::to_string(size);
    }
    if (tensors_ < 0 || header_.size() + (2 * kPage) > kHeader) start_file();
    const std::string key = quoted(std::to_string(count_));
    write_at(tensors_, data, bytes, kHeader + stored_);
    append(tensors_, header_,
           "," + key + ":{\"dtype\":" + quoted(type) + ",\"shape\":[" + sizes +
               "],\"data_offsets\":[" + std::to_string(stored_) + "," +
               std::to_string(stored_ + bytes) + "]}");
    stored_ += bytes;
    if (manifest_text_.size() + (2 * kPage) > room_) rewrite_manifest(4 * room_);
    append(manifest_, manifest_text_,
           std::string(count_++ > 0 ? "," : "") +
               "\n{\"name\":" + quoted(name.substr(0, kLongestName)) + ",\"role\":" + quoted(role) +
               ",\"step\":" + std::to_string(step_) + place_ + ",\"file\":" + quoted(file_) +
               ",\"key\":" + key + "}");
  }

  // Call it after each forward pass.
  void next_step() {
    const std::lock_guard<std::mutex> lock(mutex_);
    ++step_;
  }

  static std::size_t element_bytes(const std::string& type) {
    if (type == "F64" || type == "I64" || type == "U64") return 8;
    if (type == "F32" || type == "I32" || type == "U32") return 4;
    if (type == "F16" || type == "BF16" || type == "I16" || type == "U16") return 2;
    if (type == "F8_E4M3" || type == "F8_E5M2" || type == "I8" || type == "U8" || type == "BOOL")
      return 1;
    throw std::invalid_argument("driftline: unknown tensor type " + type);
  }

 private:
  static constexpr std::size_t kPage = 4096;
  static constexpr std::size_t kHeader = 16 * kPage;
  static constexpr std::size_t kLongestName = 512;

  [[noreturn]] static void refuse(const std::filesystem::path& path) {
    throw std::runtime_error("driftline: " + path.string() +
                             " holds something that this recording must not replace");
  }

  [[noreturn]] void fail() const {
    throw std::system_error(errno, std::generic_category(),
                            "driftline: cannot write to " + folder_.string());
  }

  static std::string quoted(const std::string& text) {
    std::string out = "\"";
    for (const char letter : text) {
      const auto code = static_cast<unsigned char>(letter);
      if (code < 0x20 || letter == '"' || letter == '\\') {
        out += std::string("\\u00") + "0123456789abcdef"[code / 16] + "0123456789abcdef"[code % 16];
      } else {
        out += letter;
      }
    }
    return out + "\"";
  }

  void clear_folder() const {
    std::filesystem::create_directories(folder_);
    std::string head(kPage, '\0');
    std::ifstream(folder_ / "manifest.json").read(head.data(), kPage);
    std::vector<std::filesystem::path> files;
    for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
      const std::string name = entry.path().filename().string();
      const bool ours = name == "manifest.json" || name == ".manifest" ||
                        (name.find("tensors-") < 1 && entry.path().extension() == ".safetensors");
      if (!ours || head.find("driftline-trace") == std::string::npos) refuse(folder_);
      files.push_back(entry.path());
    }
    for (const std::filesystem::path& file : files) std::filesystem::remove(file);
  }

  void write_at(int file, const void* data, std::size_t bytes, std::size_t offset) const {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count = ::pwrite(file, static_cast<const char*>(data) + done, bytes - done,
                                     static_cast<off_t>(offset + done));
      if (count < 0 && errno != EINTR) fail();
      done += count > 0 ? static_cast<std::size_t>(count) : 0;
    }
  }

  void append(int file, std::string& text, const std::string& entry) const {
    if ((text.size() % kPage) + entry.size() > kPage)
      text.append(kPage - (text.size() % kPage), ' ');
    write_at(file, entry.data(), entry.size(), text.size());
    text += entry;
  }

  void create(int& file, const std::string& name, std::string text, std::size_t size,
              const std::string& ending) const {
    ::close(file);
    file = ::open((folder_ / name).c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (file < 0) fail();
    text.resize(size - ending.size(), ' ');
    write_at(file, (text + ending).data(), size, 0);
  }

  void rewrite_manifest(std::size_t room) {
    create(manifest_, ".manifest", manifest_text_, room_ = room, "]}\n");
    std::filesystem::rename(folder_ / ".manifest", folder_ / "manifest.json");
  }

  void start_file() {
    file_ = "tensors-" + std::to_string(100000 + files_++).substr(1) + ".safetensors";
    const std::uint64_t length = kHeader - sizeof length;
    header_.assign(reinterpret_cast<const char*>(&length), sizeof length);
    header_ += R"({"__metadata__":{})";
    create(tensors_, file_, header_, kHeader, "}");
    stored_ = 0;
  }

  std::mutex mutex_;
  std::filesystem::path folder_;
  std::string place_;  // the rank and stream, as JSON
  std::string manifest_text_;
  std::string header_;
  std::string file_;
  int manifest_ = -1;
  int tensors_ = -1;
  std::size_t room_ = 0;    // of the manifest
  std::size_t stored_ = 0;  // bytes of data in the open file
  std::int64_t count_ = 0;
  int files_ = 0;
  int step_ = 0;
};

}  // namespace driftline
