// Work on another thread that is stopped if this one fails, so that the error is not kept waiting.
#pragma once
#include <functional>
#include <future>
#include <utility>

#include "support/memory.h"
#include "support/non_copyable.h"

namespace driftline {

class Background : NonCopyable {
 public:
  explicit Background(std::function<void()> interrupt) : interrupt_(std::move(interrupt)) {}
  ~Background() {
    if (running()) interrupt_();
  }

  // Under a memory limit the work waits for finish(), so that the two needs do not add up.
  void start(std::function<void()> work) {
    work_ = std::async(memory_limit() > 0 ? std::launch::deferred : std::launch::async,
                       std::move(work));
  }
  [[nodiscard]] bool running() const { return work_.valid(); }
  void finish() { work_.get(); }  // throws what the work threw

 private:
  std::function<void()> interrupt_;
  std::future<void> work_;
};

}  // namespace driftline
