#include "driftline/drift.h"

#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "driftline/error.h"
#include "support/cleanup.h"
#include "support/files.h"
#include "tensor/drift_kernel.h"

namespace driftline {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr int kTypeCount = static_cast<int>(DType::boolean) + 1;

// The values repeated 16 times, so that they fill vectors.
Tensor repeated(DType dtype, std::initializer_list<double> values) {
  std::vector<double> all;
  for (int i = 0; i < 16; ++i) all.insert(all.end(), values);
  return make_tensor(dtype, {std::ssize(all)}, all);
}

// Starts one byte into its memory.
Tensor misaligned(const Tensor& tensor) {
  auto [memory, data] = allocate_tensor(DType::u8, {tensor.bytes() + 1});
  copy_elements(tensor, data + 1);
  return {tensor.dtype, tensor.shape, {}, data + 1, memory.owner};
}

Tensor random_bits(DType dtype, std::int64_t count, std::mt19937& random) {
  auto [tensor, data] = allocate_tensor(dtype, {count});
  for (std::int64_t i = 0; i < tensor.bytes(); ++i) data[i] = static_cast<std::byte>(random());
  return tensor;
}

Tensor random_values(DType dtype, const Shape& shape, std::mt19937& random) {
  std::vector<double> values(element_count(shape));
  for (double& value : values) value = (static_cast<double>(random()) / 0x1p26) - 32;
  return make_tensor(dtype, shape, values);
}

void check_close(const Drift& actual, const Drift& exact, double tolerance = 1e-12) {
  const auto close = [&](long double a, long double b) { return std::abs(a - b) <= tolerance * b; };
  CHECK(actual.count == exact.count);
  CHECK(actual.nonfinite == exact.nonfinite);
  CHECK(actual.disagreeing == exact.disagreeing);
  CHECK(actual.unequal == exact.unequal);
  CHECK((actual.max_abs == exact.max_abs || close(actual.max_abs, exact.max_abs)));
  CHECK(actual.reference_min == exact.reference_min);
  CHECK(actual.reference_max == exact.reference_max);
  CHECK(close(actual.reference_norm, exact.reference_norm));
  CHECK(close(actual.candidate_norm, exact.candidate_norm));
  CHECK(close(actual.error_norm, exact.error_norm));
  CHECK(std::abs(actual.cosine() - exact.cosine()) < tolerance);
}

void check_every_kernel(const Tensor& reference, const Tensor& candidate, double fill) {
  const std::vector<DriftKernel>& kernels = usable_drift_kernels();
  const Drift exact = measure_drift_with(kernels.back(), reference, candidate, fill, 1);
  const bool halves = dtype_bytes(reference.dtype) == 2 && dtype_bytes(candidate.dtype) == 2;
  for (const DriftKernel& kernel : kernels) {
    INFO(std::string(kernel.name), ": ", describe(reference), ", ", describe(candidate));
    check_close(measure_drift_with(kernel, reference, candidate, fill, 1), exact,
                halves ? 1e-5 : 1e-12);
  }
}

TEST_CASE("drift of a worked example") {
  const Drift drift = measure_drift(repeated(DType::f32, {3, -4}), repeated(DType::f16, {3, 0}));
  CHECK(drift.count == 32);
  CHECK(drift.unequal == 16);
  CHECK(drift.max_abs == 4);
  CHECK(drift.reference_min == -4);
  CHECK(drift.reference_max == 3);
  CHECK(drift.relative_l2() == doctest::Approx(0.8));
  CHECK(drift.cosine() == doctest::Approx(0.6));
  CHECK(drift.sine() == doctest::Approx(0.8));
  CHECK(drift.norm_ratio() == doctest::Approx(0.6));
}

TEST_CASE("every kernel agrees with the scalar twin on every pair of types") {
  std::mt19937 random(1);
  for (int pair = 0; pair < kTypeCount * kTypeCount; ++pair) {
    const auto first = static_cast<DType>(pair / kTypeCount);
    const auto second = static_cast<DType>(pair % kTypeCount);
    const std::int64_t size = pair % 7 == 0 ? 4096 + (pair % 19) : 8 + (pair % 100);
    const Tensor reference = misaligned(random_values(first, {size}, random));
    const Tensor candidate = random_values(second, {size}, random);
    check_every_kernel(reference, candidate, kNan);
    check_every_kernel(reference, candidate, 5);
    // Arbitrary bits hold NaNs, infinities, subnormals and huge integers.
    check_every_kernel(random_bits(first, size, random),
                       misaligned(random_bits(second, size, random)), kNan);
  }
}

TEST_CASE("close 16-bit tensors keep their small angle, at any scale") {
  std::mt19937 random(4);
  for (const double scale : {1.0, 1e-6, 1e-15, 1e-30, 1e30}) {
    std::vector<double> values(5003);
    for (double& value : values) value = scale * ((static_cast<double>(random()) / 0x1p31) - 1);
    for (const DType first : {DType::f16, DType::bf16}) {
      const Tensor reference = misaligned(make_tensor(first, {5003}, values));
      for (double& value : values) value *= 1.003;
      for (const DType second : {DType::f16, DType::bf16}) {
        const Tensor candidate = make_tensor(second, {5003}, values);
        check_every_kernel(reference, candidate, kNan);
        const double exact = measure_drift(converted(reference, DType::f64), candidate).sine();
        CHECK(std::abs(measure_drift(reference, candidate).sine() - exact) <= 1e-3 * exact);
      }
    }
  }
}

TEST_CASE("non-finite pairs are counted and left out of the sums") {
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16, DType::f8e5m2}) {
    const Tensor reference = repeated(dtype, {kNan, kInf, kInf, kNan, 1, 2});
    const Tensor candidate = repeated(dtype, {kNan, kInf, -kInf, kInf, kNan, 3});
    const Drift drift = measure_drift(reference, candidate);
    CHECK(drift.nonfinite == 5 * 16);
    CHECK(drift.disagreeing == 3 * 16);
    CHECK(drift.relative_l2() == doctest::Approx(0.5));
    check_every_kernel(reference, candidate, kNan);
  }
}

TEST_CASE("masked pairs are left out, whatever their fill") {
  const Drift drift = measure_unmasked_drift(repeated(DType::f32, {-kInf, -3e38, 2}),
                                             repeated(DType::f16, {-1e4, -65504, 2}), -9000);
  CHECK(drift.exact());
  CHECK(drift.nonfinite == 0);
  CHECK(drift.reference_min == 2);
}

TEST_CASE("huge and tiny values neither overflow nor vanish") {
  const auto cases = std::to_array<std::pair<DType, double>>({{DType::f32, 0x1p126},
                                                              {DType::f32, 0x1p-148},
                                                              {DType::f64, 0x1p1022},
                                                              {DType::f64, 0x1p-1073}});
  for (const auto& [dtype, size] : cases) {
    const Drift drift = measure_drift(repeated(dtype, {2 * size}), repeated(dtype, {-size}));
    CHECK(drift.relative_l2() == doctest::Approx(1.5));
    CHECK(drift.cosine() == doctest::Approx(-1));
    CHECK(drift.norm_ratio() == doctest::Approx(0.5));
    CHECK(drift.max_abs == 3 * size);
  }
}

TEST_CASE("64-bit integers compare exactly") {
  const auto filled = [](DType dtype, std::uint64_t bits) {
    auto [tensor, data] = allocate_tensor(dtype, {16});
    for (int i = 0; i < 16; ++i) std::memcpy(data + (8 * i), &bits, 8);
    return tensor;
  };
  for (const std::uint64_t bits : {1ULL << 53U, (1ULL << 63U) - 2, ~1ULL}) {
    for (const DType dtype : {DType::i64, DType::u64}) {
      const Drift drift = measure_drift(filled(dtype, bits), filled(dtype, bits + 1));
      CHECK(drift.unequal == 16);
      CHECK(drift.max_abs == 1);
    }
  }
  CHECK_FALSE(measure_drift(filled(DType::i64, ~0ULL), filled(DType::u64, ~0ULL)).exact());
}

TEST_CASE("empty tensors, zeros and other shapes") {
  const Tensor empty = allocate_tensor(DType::f32, {3, 0}).tensor;
  CHECK(measure_drift(empty, empty) == Drift{});
  const Tensor zeros = repeated(DType::f32, {0});
  CHECK(measure_drift(zeros, zeros).relative_l2() == 0);
  CHECK(measure_drift(zeros, zeros).cosine() == 1);
  CHECK(measure_drift(zeros, repeated(DType::f32, {1})).relative_l2() == kInf);
  CHECK_THROWS_AS(measure_drift(zeros, empty), Error);
}

TEST_CASE("large tensors: neither strides nor threads change the result") {
  std::mt19937 random(2);
  const Tensor reference = random_values(DType::f32, {3, 700, 601}, random);
  const Tensor stored = random_values(DType::f32, {601, 3, 700}, random);
  const Tensor strided = permuted(stored, std::array{1, 2, 0});
  const Tensor dense = contiguous(strided);
  check_close(measure_drift(reference, strided), measure_drift(reference, dense));
  for (const int threads : {2, 7}) {
    CHECK(measure_drift(reference, strided, threads) == measure_drift(reference, strided));
    CHECK(measure_drift(reference, dense, threads) == measure_drift(reference, dense));
  }
}

TEST_CASE("done_reading keeps both files and the heap intact") {
  const TemporaryPath folder = TemporaryPath::scratch_folder();
  const std::string text(20 << 20, 'x');
  write_text(folder.path() / "file", text);
  const MappedFile file(folder.path() / "file");
  done_reading(file.bytes());
  done_reading(std::as_bytes(std::span(text)));
  CHECK(text.back() == 'x');
  CHECK((file.text() == text));
}

}  // namespace
}  // namespace driftline
