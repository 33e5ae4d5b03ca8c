#include "driftline/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <utility>

#include "driftline/error.h"
#include "support/lists.h"

namespace driftline {
namespace {

constexpr std::align_val_t kAlignment{64};

// Copies a [rows, columns] block of a strided tensor in tiles, so a transpose stays in cache.
template <std::int64_t Bytes>
void copy_matrix(const std::byte* from, std::int64_t rows, std::int64_t row_stride,
                 std::int64_t columns, std::int64_t column_stride, std::byte* to) {
  if (column_stride == 1) {
    for (std::int64_t row = 0; row < rows; ++row) {
      std::memcpy(to + (row * columns * Bytes), from + (row * row_stride * Bytes), columns * Bytes);
    }
    return;
  }
  constexpr std::int64_t kTile = 32;
  for (std::int64_t top = 0; top < rows; top += kTile) {
    for (std::int64_t left = 0; left < columns; left += kTile) {
      const std::int64_t right = std::min(left + kTile, columns);
      for (std::int64_t row = top; row < std::min(top + kTile, rows); ++row) {
        for (std::int64_t column = left; column < right; ++column) {
          std::memcpy(to + (((row * columns) + column) * Bytes),
                      from + (((row * row_stride) + (column * column_stride)) * Bytes), Bytes);
        }
      }
    }
  }
}

template <std::int64_t Bytes>
void copy_strided(const Tensor& tensor, std::byte* to) {
  Shape shape = tensor.shape;
  Shape strides = tensor.strides;
  if (shape.size() == 1) {
    shape.insert(shape.begin(), 1);
    strides.insert(strides.begin(), 0);
  }
  const std::size_t outer = shape.size() - 2;
  const std::int64_t block = shape[outer] * shape.back();
  const std::int64_t blocks = tensor.size() / block;
  for (std::int64_t index = 0; index < blocks; ++index) {
    std::int64_t offset = 0;
    std::int64_t rest = index;
    for (std::size_t axis = outer; axis-- > 0;) {
      offset += (rest % shape[axis]) * strides[axis];
      rest /= shape[axis];
    }
    copy_matrix<Bytes>(tensor.data + (offset * Bytes), shape[outer], strides[outer], shape.back(),
                       strides.back(), to + (index * block * Bytes));
  }
}

// Every value of a one- or two-byte type, by bit pattern. A dump's rows are widened one by one, so
// each table is kept.
const std::vector<float>& value_table(DType dtype) {
  static std::mutex mutex;
  static std::map<DType, std::vector<float>> tables;
  const std::scoped_lock lock(mutex);
  std::vector<float>& table = tables[dtype];
  if (!table.empty()) return table;
  table.resize(std::size_t{1} << (8 * dtype_bytes(dtype)));
  for (std::size_t i = 0; i < table.size(); ++i) {
    const auto bits = static_cast<std::uint16_t>(i);
    table[i] = static_cast<float>(load_element(dtype, reinterpret_cast<const std::byte*>(&bits)));
  }
  return table;
}

template <typename Bits>
void widen_by_table(const Tensor& from, const std::vector<float>& table, std::byte* to) {
  const std::int64_t count = from.size();
  for (std::int64_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, from.data + (i * sizeof bits), sizeof bits);
    std::memcpy(to + (i * sizeof(float)), &table[bits], sizeof(float));
  }
}

}  // namespace

std::int64_t Tensor::size() const {
  std::int64_t count = 1;
  if (contains(shape, 0)) return 0;
  for (const std::int64_t extent : shape) count *= extent;
  return count;
}

bool Tensor::is_contiguous() const {
  if (strides.empty() || size() == 0) return true;
  std::int64_t expected = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

double Tensor::at(std::int64_t position) const {
  std::int64_t offset = position;
  if (!strides.empty()) {
    offset = 0;
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      offset += (position % shape[axis]) * strides[axis];
      position /= shape[axis];
    }
  }
  return load_element(dtype, data + (offset * dtype_bytes(dtype)));
}

std::int64_t element_count(const Shape& shape) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 59;
  std::int64_t product = 1;  // of the sizes that are not zero, so that strides cannot overflow
  for (const std::int64_t extent : shape) {
    if (extent < 0 || (extent > 0 && product > kLimit / extent)) {
      throw Error("shape " + describe(shape) + " is impossible")
          .help("the file that declares it is damaged; write it again");
    }
    product *= std::max<std::int64_t>(extent, 1);
  }
  return contains(shape, 0) ? 0 : product;
}

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return strides;
}

Shape strides_of(const Tensor& tensor) {
  return tensor.strides.empty() ? row_major_strides(tensor.shape) : tensor.strides;
}

std::span<const std::byte> memory_of(const Tensor& tensor) {
  if (tensor.is_contiguous()) return {tensor.data, static_cast<std::size_t>(tensor.bytes())};
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    elements += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return {tensor.data, static_cast<std::size_t>(elements * dtype_bytes(tensor.dtype))};
}

std::string describe(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

std::string describe(const Tensor& tensor) {
  return std::string(dtype_name(tensor.dtype)) + " " + describe(tensor.shape);
}

NewTensor allocate_tensor(DType dtype, Shape shape) {
  const std::int64_t bytes = element_count(shape) * dtype_bytes(dtype);
  auto* data = static_cast<std::byte*>(::operator new(bytes, kAlignment));
  std::shared_ptr<std::byte> owner(data, [](std::byte* p) { ::operator delete(p, kAlignment); });
  return {{dtype, std::move(shape), {}, data, std::move(owner)}, data};
}

Tensor make_tensor(DType dtype, Shape shape, std::span<const double> values) {
  auto [tensor, data] = allocate_tensor(dtype, std::move(shape));
  for (const double value : values) {
    store_element(dtype, value, data);
    data += dtype_bytes(dtype);
  }
  return tensor;
}

Tensor make_tensor(Shape shape, std::vector<float> values) {
  const auto owner = std::make_shared<std::vector<float>>(std::move(values));
  const auto* data = reinterpret_cast<const std::byte*>(owner->data());
  return {DType::f32, std::move(shape), {}, data, owner};
}

void copy_elements(const Tensor& tensor, std::byte* to) {
  if (tensor.size() == 0) return;
  if (tensor.is_contiguous()) {
    std::memcpy(to, tensor.data, tensor.bytes());
    return;
  }
  switch (dtype_bytes(tensor.dtype)) {
    case 1:
      return copy_strided<1>(tensor, to);
    case 2:
      return copy_strided<2>(tensor, to);
    case 4:
      return copy_strided<4>(tensor, to);
    default:
      return copy_strided<8>(tensor, to);
  }
}

Tensor contiguous(const Tensor& tensor) {
  if (tensor.is_contiguous()) return {tensor.dtype, tensor.shape, {}, tensor.data, tensor.owner};
  auto [copy, data] = allocate_tensor(tensor.dtype, tensor.shape);
  copy_elements(tensor, data);
  return copy;
}

Tensor converted(const Tensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return tensor;
  const Tensor from = contiguous(tensor);
  auto [result, data] = allocate_tensor(dtype, tensor.shape);
  const std::int64_t count = from.size();
  const std::int64_t from_bytes = dtype_bytes(from.dtype);
  if (dtype == DType::f32 && from_bytes == 1) {
    widen_by_table<std::uint8_t>(from, value_table(from.dtype), data);
  } else if (dtype == DType::f32 && from_bytes == 2) {
    widen_by_table<std::uint16_t>(from, value_table(from.dtype), data);
  } else {
    const std::int64_t to_bytes = dtype_bytes(dtype);
    for (std::int64_t i = 0; i < count; ++i) {
      const double value = load_element(from.dtype, from.data + (i * from_bytes));
      store_element(dtype, value, data + (i * to_bytes));
    }
  }
  return result;
}

Tensor reshaped(const Tensor& tensor, Shape shape) {
  if (shape == tensor.shape) return tensor;
  if (element_count(shape) != tensor.size()) {
    throw Error("cannot view " + describe(tensor) + " as " + describe(shape));
  }
  Tensor result = contiguous(tensor);
  result.shape = std::move(shape);
  return result;
}

Tensor permuted(const Tensor& tensor, std::span<const int> order) {
  const Shape strides = strides_of(tensor);
  Tensor result{tensor.dtype, {}, {}, tensor.data, tensor.owner};
  for (const int axis : order) {
    result.shape.push_back(tensor.shape[axis]);
    result.strides.push_back(strides[axis]);
  }
  return result;
}

Tensor sliced(const Tensor& tensor, std::size_t axis, std::int64_t start, std::int64_t length) {
  Tensor result = tensor;
  result.strides = strides_of(tensor);
  result.shape[axis] = length;
  result.data += start * result.strides[axis] * dtype_bytes(tensor.dtype);
  return result;
}

Floats::Floats(const Tensor& tensor)
    : held_(contiguous(converted(tensor, DType::f32))), size_(tensor.size()) {
  if (reinterpret_cast<std::uintptr_t>(held_.data) % alignof(float) != 0) {
    auto [copy, data] = allocate_tensor(DType::f32, held_.shape);
    copy_elements(held_, data);
    held_ = copy;
  }
  data_ = reinterpret_cast<const float*>(held_.data);
}

bool identical(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  return a.size() == 0 || std::memcmp(contiguous(a).data, contiguous(b).data, a.bytes()) == 0;
}

}  // namespace driftline
