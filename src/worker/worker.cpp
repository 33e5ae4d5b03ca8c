#include "worker/worker.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <system_error>

#include "support/cleanup.h"
#include "support/memory.h"
#include "support/process.h"

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

namespace driftline {
namespace {

// A one-byte message with room for one descriptor.
struct Envelope {
  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &part,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = sizeof control};
};

}  // namespace

bool Line::send(const Json& message) const {
  const std::string text = message.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  for (std::size_t sent = 0; sent < text.size();) {
    const ssize_t count = ::send(descriptor_, text.data() + sent, text.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) sent += count;
  }
  return true;
}

Line::Outcome Line::receive(Json& message, double seconds) {
  std::array<char, 65536> chunk;  // NOLINT(*-member-init): filled by read
  std::size_t end = buffer_.find('\n');
  while (end == std::string::npos) {
    pollfd waited{descriptor_, POLLIN, 0};
    if (seconds > 0 && poll(&waited, 1, static_cast<int>(std::min(seconds, 2e6) * 1000)) == 0) {
      return Outcome::timed_out;
    }
    const ssize_t count = read(descriptor_, chunk.data(), chunk.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return Outcome::closed;
    buffer_.append(chunk.data(), count);
    end = buffer_.find('\n', buffer_.size() - count);
  }
  message = Json::parse(std::string_view(buffer_).substr(0, end));
  buffer_.erase(0, end + 1);
  return Outcome::received;
}

void Line::send_descriptor(int other) const {
  Envelope envelope;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof other);
  std::memcpy(CMSG_DATA(header), &other, sizeof other);
  sendmsg(descriptor_, &envelope.message, MSG_NOSIGNAL);  // a failure shows at the first call
}

int Line::receive_descriptor() const {
  Envelope envelope;
  int other = -1;
  if (recvmsg(descriptor_, &envelope.message, 0) == 1 && envelope.message.msg_controllen > 0) {
    std::memcpy(&other, CMSG_DATA(CMSG_FIRSTHDR(&envelope.message)), sizeof other);
  }
  return other;
}

Worker::Worker(Arena& arena, const std::vector<std::string>& command,
               const std::vector<std::string>& environment)
    : arena_(arena) {
  ChildSetup setup{.words = command};
  for (const std::string& entry : environment) {
    if (std::getenv(entry.substr(0, entry.find('=')).c_str()) == nullptr)
      setup.environment.push_back(entry);
  }
  static std::mutex starting;  // so that no other worker inherits this one's socket
  const std::scoped_lock lock(starting);
  std::array<int, 2> ends{};
  int error = socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0 ? 0 : errno;
  if (error == 0) {
    for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
    setup.redirections = {{ends[1], kWorkerSocket}, {STDERR_FILENO, STDOUT_FILENO}};
    error = start_child(setup, pid_);
    close(ends[1]);
    if (error != 0) close(ends[0]);
  }
  if (error != 0)
    throw Error("cannot start " + command[0]).note(std::generic_category().message(error));
  line_ = Line(ends[0]);
  line_.send_descriptor(arena.descriptor());
}

Worker::Worker(Arena& arena, int socket) : arena_(arena), line_(socket) {
  fcntl(socket, F_SETFD, FD_CLOEXEC);
  line_.send_descriptor(arena.descriptor());
}

Worker::~Worker() {
  stop();
  close(line_.descriptor());
}

// Kills the worker, and says how it had ended if it already had.
std::string Worker::stop() {
  if (pid_ == 0) return "stopped";
  kill(-pid_, SIGKILL);
  forget_worker(pid_);
  int status = 0;
  waitpid(pid_, &status, 0);
  pid_ = 0;
  if (!WIFSIGNALED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  if (WTERMSIG(status) == SIGKILL) return "was killed, perhaps for lack of memory";
  return fmt::format("crashed ({})", strsignal(WTERMSIG(status)));
}

void Worker::hang_up() const { shutdown(line_.descriptor(), SHUT_RDWR); }

std::int64_t Worker::peak_memory() const {
  std::ifstream status(fmt::format("/proc/{}/status", pid_));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmHWM:")) return 1024 * std::stoll(line.substr(6));
  }
  return 0;
}

Json Worker::call(const Json& request, double seconds) {
  if (memory_limit() > 0) {
    arena_.unmap();
    evict_mapped_files();
  }
  Json reply;
  const auto outcome = line_.send(request) ? line_.receive(reply, seconds) : Line::Outcome::closed;
  if (outcome != Line::Outcome::received) {
    const std::string ending = stop();
    require_within_memory_limit();
    if (outcome == Line::Outcome::closed) throw WorkerLost(WorkerLost::How::crashed, ending);
    throw WorkerLost(WorkerLost::How::hung, fmt::format("hung for {:g} s", seconds));
  }
  if (const auto error = reply.find("error"); error != reply.end()) {
    throw Error(error->value("what", ""))
        .at(error->value("where", ""))
        .note(error->value("note", ""))
        .help(error->value("help", ""));
  }
  return reply;
}

std::vector<std::optional<Tensor>> Worker::collect(const Json& offered) {
  std::vector<std::optional<Tensor>> tensors;
  Json offsets = Json::array();
  for (const Json& entry : offered) {
    const auto dtype =
        entry.is_null() ? std::nullopt : dtype_from_name(entry.at("dtype").get<std::string>());
    if (!dtype) {
      tensors.emplace_back();
      continue;
    }
    const Tensor tensor = arena_.allocate(*dtype, entry.at("shape").get<Shape>()).tensor;
    offsets.push_back(arena_.locate(tensor).at("offset"));
    tensors.emplace_back(tensor);
  }
  call({{"call", "deliver"}, {"offsets", offsets}});
  return tensors;
}

std::string own_executable() {
#ifdef __APPLE__
  std::array<char, 4096> path{};
  auto size = static_cast<std::uint32_t>(path.size());
  _NSGetExecutablePath(path.data(), &size);
  return path.data();
#else
  return std::filesystem::read_symlink("/proc/self/exe");
#endif
}

}  // namespace driftline
