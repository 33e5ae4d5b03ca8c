// A node's side of cluster.h. Its standard input is a socket, with one line of JSON each way.
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "reference/inputs.h"
#include "support/cleanup.h"
#include "tune/cluster.h"

namespace driftline {
namespace {

class NodeWorker {
 public:
  explicit NodeWorker(std::filesystem::path root) : root_(std::move(root)) {}

  Json answer(const Json& message) {
    return message.contains("request") ? start(message["request"]) : attempt(message);
  }

 private:
  Json start(const Json& packed) {
    request_ = unpack_request(packed, root_);
    inputs_ = read_inputs(request_.inputs);
    const std::filesystem::path work = root_ / ".driftline-work";
    std::filesystem::create_directory(work);
    builder_ = local_builder(request_, inputs_, work, clock_);
    return {{"facts", facts_json(builder_->start())}};
  }

  // The attempt after each step that Trials would take with it.
  Json attempt(const Json& job) {
    Attempt attempt{.plan = {job.at("precision"), job.at("layers")}, .set = job.at("set")};
    builder_->build(attempt);
    Json reply{{"built", attempt_json(attempt)}};
    if (!attempt.failure.empty()) return reply;
    builder_->judge(attempt);
    if (!attempt.failure.empty()) require_room(root_);
    reply["judged"] = attempt_json(attempt);
    if (attempt.set == kProbeSet ||
        (attempt.failure.empty() && missed_limit(attempt.quality, request_.contract.gate).empty()))
      return reply;
    builder_->localize(attempt);
    reply["localized"] = attempt_json(attempt);
    return reply;
  }

  std::filesystem::path root_;
  TuneRequest request_;
  InputSources inputs_;
  Clock clock_;
  std::unique_ptr<Builder> builder_;
};

}  // namespace

int serve_tune() {
  // Ray kills its workers' children outright, so the one that must clean up is a grandchild.
  if (const pid_t child = fork(); child > 0) {
    int status = 0;
    waitpid(child, &status, 0);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  clean_up_on_signals();
  const TemporaryPath root = TemporaryPath::scratch_folder();
  Line line(STDIN_FILENO);
  // If Ray's process is killed outright, a busy worker must not run on alone.
  std::thread([] {
    pollfd hang_up{STDIN_FILENO, 0, 0};
    while (poll(&hang_up, 1, -1) <= 0) {
    }
    kill(getpid(), SIGTERM);
  }).detach();
  NodeWorker worker(root.path());
  Json reply{{"root", root.path()}};
  for (Json message; line.send(reply) && line.receive(message, 0) == Line::Outcome::received;) {
    try {
      if (message.contains("folder"))
        std::filesystem::current_path(root.path().string() + message["folder"].get<std::string>());
      reply = worker.answer(message);
    } catch (const Error& error) {
      reply = {{"lost", error.one_line()}};
    } catch (const std::exception& error) {
      reply = {{"lost", error.what()}};
    }
  }
  return 0;
}

}  // namespace driftline
