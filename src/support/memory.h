// A limit on the memory of this process and its workers together.
//
// There is one for the whole process, as there is one sum. Code that can trade time for memory asks
// memory_limit(). A thread measures the sum, and ends the workers if it passes the limit after all.
#pragma once
#include <atomic>
#include <cstdint>
#include <exception>
#include <string_view>
#include <thread>

#include "support/non_copyable.h"

namespace driftline {

// "900MB", "4 GiB", "1.5g". Throws Error for anything else.
std::int64_t parse_size(std::string_view text);

// In bytes; 0 if there is none.
std::int64_t memory_limit();

// Not derived from Error, so that no handler mistakes it for an engine's failure.
struct MemoryLimitReached : std::exception {};

// Throws that if the limit in force has been reached. From then on, every worker is killed.
void require_within_memory_limit();

// The resident memory of each process, added up, and shared memory that none of them has mapped.
std::int64_t memory_in_use();

// Has memory_in_use() count a file in shared memory, or stop counting it.
void count_shared_file(int descriptor, bool counted);

// Takes the pages of every MappedFile out of resident memory. They stay readable.
void evict_mapped_files();

// Gives the heap's free pages back to the system.
void trim_heap();

class MemoryLimit : NonCopyable {
 public:
  // In force while this lives. Throws Error if another is, or the system cannot measure the sum.
  explicit MemoryLimit(std::int64_t bytes);
  ~MemoryLimit();

 private:
  void watch(std::int64_t bytes);

  std::atomic<bool> done_ = false;
  std::thread watcher_;
};

}  // namespace driftline
