// A child process that answers requests, one line of JSON each way, with tensors in an Arena.
#pragma once
#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "driftline/error.h"
#include "support/json.h"
#include "support/non_copyable.h"
#include "worker/arena.h"

namespace driftline {

// The worker died, or gave no answer in time. The message goes on from its name: "crashed (...)".
class WorkerLost : public Error {
 public:
  enum class How : std::uint8_t { crashed, hung, failed };  // failed: alive, but unusable

  WorkerLost(How how, const std::string& what) : Error(what), how(how) {}
  How how;
};

// One end of a worker's socket.
class Line {
 public:
  explicit Line(int descriptor) : descriptor_(descriptor) {}

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] bool send(const Json& message) const;

  enum class Outcome : std::uint8_t { received, closed, timed_out };
  // Waits without limit when `seconds` is 0.
  Outcome receive(Json& message, double seconds);

  // The first byte on the socket carries the arena's descriptor.
  void send_descriptor(int other) const;
  [[nodiscard]] int receive_descriptor() const;

 private:
  int descriptor_;
  std::string buffer_;
};

inline constexpr int kWorkerSocket = 3;

class Worker : NonCopyable {
 public:
  // Starts `command` with its socket as descriptor kWorkerSocket, and its standard output sent
  // to our standard error. It is killed when this object or this process ends. `environment`
  // holds defaults, which this process's own variables override.
  Worker(Arena& arena, const std::vector<std::string>& command,
         const std::vector<std::string>& environment);
  // Talks over a socket that our parent process serves.
  Worker(Arena& arena, int socket);
  ~Worker();

  // A reply of {"error": {...}} is thrown as Error; death or silence as WorkerLost.
  Json call(const Json& request, double seconds = 0);

  // Makes a call under way on another thread fail at once.
  void hang_up() const;

  // The most that it has had resident, in bytes.
  [[nodiscard]] std::int64_t peak_memory() const;

  // Collects the tensors that the last reply offered, in order. A null entry gives no tensor.
  std::vector<std::optional<Tensor>> collect(const Json& offered);

 private:
  std::string stop();

  Arena& arena_;
  Line line_{-1};
  pid_t pid_ = 0;
};

// The path of the running program.
std::string own_executable();

}  // namespace driftline
