#include "align/cache.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

namespace driftline {
namespace {

constexpr std::int64_t kRows = 2;
constexpr std::int64_t kHeads = 3;
constexpr std::int64_t kWidth = 8;
constexpr std::int64_t kPrompt = 5;
constexpr std::int64_t kLongest = 12;

// One way of keeping a cache of [rows, heads, tokens, width].
struct Keeping {
  std::array<int, 4> order{0, 1, 2, 3};
  Shape channels = Shape(kWidth);
  std::int64_t length = 0;  // 0: it grows
  bool wraps = true;

  [[nodiscard]] Tensor keep(const Tensor& all, std::int64_t tokens) const {
    const std::int64_t rows = length > 0 ? length : tokens;
    std::vector<float> kept(kRows * kHeads * rows * kWidth);
    for (std::int64_t head = 0; head < kRows * kHeads; ++head) {
      for (std::int64_t token = std::max<std::int64_t>(tokens - rows, 0); token < tokens; ++token) {
        const std::int64_t row = wraps ? token % rows : token + rows - tokens;
        for (std::int64_t i = 0; i < kWidth; ++i)
          kept[(((head * rows) + row) * kWidth) + channels[i]] =
              static_cast<float>(all.at((((head * kLongest) + token) * kWidth) + i));
      }
    }
    return contiguous(permuted(make_tensor({kRows, kHeads, rows, kWidth}, std::move(kept)), order));
  }
};

Tokens tokens_of(std::int64_t count, std::int64_t added) {
  return {make_tensor({kRows, count}, std::vector<float>(kRows * count, 1)), added};
}

}  // namespace

TEST_CASE("a cache kept in any order of axes, channels and rows reads back as the reference's") {
  std::mt19937 random(1);
  for (int round = 0; round < 60; ++round) {
    CAPTURE(round);
    std::vector<float> values(kRows * kHeads * kLongest * kWidth);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
    const Tensor all = make_tensor({kRows, kHeads, kLongest, kWidth}, values);
    Keeping keeping{.length = std::array{0, 7, 16}[round % 3], .wraps = round % 2 == 0};
    std::shuffle(keeping.order.begin() + 1, keeping.order.end(), random);
    std::iota(keeping.channels.begin(), keeping.channels.end(), 0);
    // Channels are fitted in the plainest layout, since no other can be told from it beforehand.
    if (std::ranges::is_sorted(keeping.order) && keeping.wraps)
      std::ranges::shuffle(keeping.channels, random);

    const std::array states{
        ReferenceState{"present.0.key", {2, true}, contiguous(sliced(all, 2, 0, kPrompt))}};
    Tensor past = keeping.keep(all, kPrompt);
    auto holdings =
        map_cache(states, {"out"}, {{"out", past}}, {{"out", -1}}, tokens_of(kPrompt, kPrompt));
    REQUIRE(holdings.size() == 1);
    for (std::int64_t count = kPrompt + 1; count <= kLongest; ++count) {
      const Tensor present = keeping.keep(all, count);
      const Tensor own = contiguous(sliced(all, 2, count - 1, 1));
      // Off by a little, so that what is read back can only have come from the candidate.
      const Tensor near = converted(own, DType::f16);
      CHECK(identical(read_cache(holdings[0], present, near, tokens_of(count, 1)).value(), own));
      const RowChanges changes = changed_rows(holdings[0], past, present, tokens_of(count, 1));
      CHECK((!changes.earlier && changes.stray.empty()));
      CHECK(changed_rows(holdings[0], converted(converted(past, DType::f16), DType::f32), present,
                         tokens_of(count, 1))
                .earlier);
      past = present;
    }
  }
}

}  // namespace driftline
