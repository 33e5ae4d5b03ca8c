#include "worker/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <system_error>

#include "driftline/error.h"
#include "support/cleanup.h"
#include "support/files.h"
#include "support/memory.h"
#include "support/non_copyable.h"

namespace driftline {
namespace {

constexpr std::int64_t kLargest = std::int64_t{1} << 40;
constexpr std::int64_t kSmallest = std::int64_t{1} << 28;
constexpr std::int64_t kAlignment = 64;
// Under a memory limit, this much is worth giving back at once.
constexpr std::int64_t kWorthFreeing = 256 << 10;
constexpr std::int64_t kChunk = 4 << 20;

int open_unnamed_memory() {
#ifdef __linux__
  return memfd_create("driftline", MFD_CLOEXEC);
#else
  const TemporaryPath folder = TemporaryPath::scratch_folder();
  return open((folder.path() / "arena").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
#endif
}

}  // namespace

struct Arena::Heap : NonCopyable {
  int descriptor = open_unnamed_memory();
  std::byte* base = nullptr;
  std::int64_t size = kLargest;
  std::mutex mutex;
  std::map<std::int64_t, std::int64_t> free;  // offset to length

  Heap() {
    // Only touched pages cost memory; a smaller mapping is for limits on address space.
    for (; descriptor >= 0 && size >= kSmallest; size /= 4) {
      if (ftruncate(descriptor, size) != 0) continue;
      void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
      if (address == MAP_FAILED) continue;
      base = static_cast<std::byte*>(address);
      free[0] = size;
      count_shared_file(descriptor, true);
      return;
    }
    throw Error("cannot set up shared memory")
        .note(std::generic_category().message(errno))
        .help("raise the limits that `ulimit -v` and `ulimit -f` show");
  }
  ~Heap() {
    count_shared_file(descriptor, false);
    munmap(base, size);
    close(descriptor);
  }

  // First fit keeps reusing the lowest pages, which are already resident.
  std::int64_t take(std::int64_t length) {
    const std::scoped_lock lock(mutex);
    const auto found =
        std::ranges::find_if(free, [&](const auto& gap) { return gap.second >= length; });
    if (found == free.end())
      throw Error("out of shared memory").help("use shorter or fewer inputs");
    const auto [offset, available] = *found;
    free.erase(found);
    if (available > length) free[offset + length] = available - length;
    return offset;
  }

  void release([[maybe_unused]] std::int64_t offset, [[maybe_unused]] std::int64_t length) const {
#ifdef __linux__
    fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length);
#endif
  }

  void give_back(std::int64_t offset, std::int64_t length) {
    if (length >= kWorthFreeing && memory_limit() > 0) release(offset, length);
    const std::scoped_lock lock(mutex);
    if (const auto after = free.find(offset + length); after != free.end()) {
      length += after->second;
      free.erase(after);
    }
    if (auto before = free.lower_bound(offset); before != free.begin()) {
      --before;
      if (before->first + before->second == offset) {
        before->second += length;
        return;
      }
    }
    free[offset] = length;
  }
};

Arena::Arena() : heap_(std::make_shared<Heap>()) {}

int Arena::descriptor() const { return heap_->descriptor; }

NewTensor Arena::allocate(DType dtype, Shape shape) {
  const std::int64_t bytes = element_count(shape) * dtype_bytes(dtype);
  const std::int64_t length = (bytes / kAlignment + 1) * kAlignment;
  const std::int64_t offset = heap_->take(length);
  std::byte* data = heap_->base + offset;
  std::shared_ptr<std::byte> owner(
      data, [heap = heap_, offset, length](std::byte*) { heap->give_back(offset, length); });
  return {{dtype, std::move(shape), {}, data, std::move(owner)}, data};
}

Tensor Arena::share(const Tensor& tensor) {
  const bool inside = tensor.data >= heap_->base && tensor.data < heap_->base + heap_->size;
  if (inside && tensor.is_contiguous()) return contiguous(tensor);
  auto [copy, data] = allocate(tensor.dtype, tensor.shape);
  if (memory_limit() == 0 || !tensor.is_contiguous()) {
    copy_elements(tensor, data);
    return copy;
  }
  // A weight passes from its file to the arena without being resident in both.
  for (std::int64_t at = 0; at < tensor.bytes(); at += kChunk) {
    const std::span chunk(tensor.data + at, std::min(kChunk, tensor.bytes() - at));
    std::memcpy(data + at, chunk.data(), chunk.size());
    done_reading(chunk);
  }
  return copy;
}

Json Arena::locate(const Tensor& tensor) const {
  return {{"dtype", dtype_name(tensor.dtype)},
          {"shape", tensor.shape},
          {"offset", tensor.data - heap_->base}};
}

void Arena::trim() {
  const std::scoped_lock lock(heap_->mutex);
  for (const auto& [offset, length] : heap_->free) heap_->release(offset, length);
}

void Arena::unmap() { madvise(heap_->base, heap_->size, MADV_DONTNEED); }

Json SharedTensors::locations() const {
  Json located = Json::object();
  for (const auto& [name, tensor] : tensors_) located[name] = arena_.locate(tensor);
  return located;
}

}  // namespace driftline
