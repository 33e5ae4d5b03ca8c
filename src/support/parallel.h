// Spreads independent tasks over threads.
#pragma once
#include <cstddef>
#include <functional>

namespace driftline {

// `threads` if it is positive, else the number of cores that this process may run on.
int thread_count(int threads);

// Calls `task` once for each index below `count`, on up to thread_count(threads) threads. If tasks
// throw, the rest may be skipped, and the exception of the lowest index is rethrown.
void parallel_for(std::size_t count, int threads, const std::function<void(std::size_t)>& task);

}  // namespace driftline
