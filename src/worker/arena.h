// Memory shared with the workers, so that tensors cross between processes without a pipe.
#pragma once
#include <memory>

#include "driftline/tensor.h"
#include "support/json.h"

namespace driftline {

// One large sparse mapping with no name, which the system frees however we exit. This process
// does all the allocating; workers read and write at the offsets it gives them. Thread-safe.
class Arena {
 public:
  Arena();

  [[nodiscard]] int descriptor() const;

  // The space is reused once the last copy of the tensor is gone.
  NewTensor allocate(DType dtype, Shape shape);

  // The tensor itself if it lies here in row-major order, else a copy that does.
  Tensor share(const Tensor& tensor);

  // {"dtype", "shape", "offset"} of a tensor that `share` or `allocate` returned.
  [[nodiscard]] Json locate(const Tensor& tensor) const;

  // Gives the free space back to the system.
  void trim();
  // Stops what it holds from counting towards this process, until that is next read.
  void unmap();

 private:
  struct Heap;
  std::shared_ptr<Heap> heap_;
};

// Named tensors in the arena, held there for the length of a request.
class SharedTensors {
 public:
  SharedTensors(Arena& arena, const auto& tensors) : arena_(arena) {
    for (const auto& [name, tensor] : tensors) tensors_.push_back({name, arena.share(tensor)});
  }
  [[nodiscard]] Json locations() const;  // by name, as Arena::locate

 private:
  Arena& arena_;
  std::vector<NamedTensor> tensors_;
};

}  // namespace driftline
