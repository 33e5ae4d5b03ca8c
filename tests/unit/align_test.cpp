#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "align/layout.h"
#include "judge/floor.h"
#include "worker/arena.h"

namespace driftline {
namespace {

Tensor counting(const Shape& shape) {
  std::vector<float> values(element_count(shape));
  std::iota(values.begin(), values.end(), 1.0F);
  return make_tensor(shape, values);
}

TEST_CASE("some layout undoes any transposition, with or without joined axes") {
  std::mt19937 random(0);
  for (int round = 0; round < 50; ++round) {
    const Tensor reference = counting({2, 3, 5, 7});
    std::vector<int> order{0, 1, 2, 3};
    std::ranges::shuffle(order, random);
    Tensor candidate = contiguous(permuted(reference, order));
    if (round % 2 == 0)
      candidate.shape = {candidate.shape[0], candidate.shape[1],
                         candidate.shape[2] * candidate.shape[3]};
    CHECK(std::ranges::any_of(
        rearrangements(candidate.shape, reference.shape), [&](const Layout& layout) {
          return identical(layout.apply(candidate, reference.shape), reference) &&
                 identical(layout.scatter(reference, counting(candidate.shape)), candidate);
        }));
  }
}

TEST_CASE("a profile tells masks, NaNs and one bad column apart") {
  const float nan = std::nanf("");
  CHECK(profile_error(make_tensor({3}, {1, -INFINITY, nan}), make_tensor({3}, {1, -1e4F, nan}),
                      {.masked = true})
            .error() == 0);
  CHECK(std::isinf(
      profile_error(make_tensor({2}, {1, -INFINITY}), make_tensor({2}, {1, -1e4F})).error()));
  CHECK(std::isinf(
      profile_error(make_tensor({2}, {1, -1e4F}), make_tensor({2}, {1, 0}), {.masked = true})
          .error()));
  const std::vector<float> ones(std::size_t{64} * 100, 1);
  std::vector<float> spoiled = ones;
  for (std::size_t row = 0; row < 64; ++row) spoiled[(row * 100) + 9] = 1.5F;
  const Profile profile =
      profile_error(make_tensor({64, 100}, ones), make_tensor({64, 100}, spoiled));
  CHECK(profile.error() == doctest::Approx(0.05));
  CHECK(Floor{.least = 0.01, .margin = 1}.excess(profile) == doctest::Approx(50));
}

TEST_CASE("arena tensors never overlap, and their space is reused") {
  Arena arena;
  std::mt19937 random(1);
  const std::byte* first = arena.allocate(DType::u8, {1}).data;
  std::vector<Tensor> held(16);
  for (int round = 0; round < 500; ++round) {
    held[random() % held.size()] =
        arena.share(counting({static_cast<std::int64_t>(random() % 300)}));
    if (round % 50 == 0) arena.trim();
  }
  for (const Tensor& tensor : held) CHECK(identical(tensor, counting(tensor.shape)));
  held.clear();
  CHECK(arena.allocate(DType::f32, {100000}).data == first);
}

}  // namespace
}  // namespace driftline
