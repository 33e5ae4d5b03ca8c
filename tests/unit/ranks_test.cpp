#include "trace/ranks.h"

#include <doctest/doctest.h>

#include <numeric>
#include <random>

namespace driftline {
namespace {

constexpr std::int64_t kRows = 3;
constexpr std::int64_t kHead = 4;

// A rank's query heads, then its key head and its value head, which neighbours may share.
std::vector<float> shard_of(const std::vector<float>& whole, std::int64_t queries,
                            std::int64_t keys, int rank, int ranks) {
  const std::int64_t own_keys = std::max<std::int64_t>(keys / ranks, 1);
  const std::int64_t key = queries + (rank * keys / ranks);
  std::vector<float> shard;
  for (std::int64_t row = 0; row < kRows; ++row) {
    for (const auto& [first, count] : {std::pair(rank * queries / ranks, queries / ranks),
                                       {key, own_keys},
                                       {key + keys, own_keys}}) {
      const auto start = whole.begin() + (((row * (queries + (2 * keys))) + first) * kHead);
      shard.insert(shard.end(), start, start + (count * kHead));
    }
  }
  return shard;
}

TEST_CASE("one joining restores a fused projection, however it was sharded") {
  std::mt19937 random(1);
  for (int round = 0; round < 30; ++round) {
    const int ranks = 2 << (random() % 3);
    const std::int64_t keys = 1 << (random() % 4);
    const std::int64_t queries = 8 * (1 + static_cast<std::int64_t>(random() % 3));
    std::vector<float> whole(kRows * (queries + (2 * keys)) * kHead);
    for (float& value : whole) value = std::normal_distribution<float>()(random);
    std::vector<std::vector<float>> shards(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      shards[rank] = shard_of(whole, queries, keys, rank, ranks);
    std::vector<std::int64_t> positions(shards[0].size());
    std::iota(positions.begin(), positions.end(), 0);
    const RankElement element = [&](int rank, std::int64_t at) { return shards[rank].at(at); };
    int restoring = 0;
    for (const Joining& way :
         joinings({kRows, std::ssize(positions) / kRows}, ranks, 0, positions, element)) {
      const std::vector<float> joined = way.apply(shards);
      REQUIRE(std::ssize(joined) == element_count(way.shape));
      const std::size_t probe = random() % joined.size();
      CHECK(way.at(static_cast<std::int64_t>(probe), element) == doctest::Approx(joined[probe]));
      restoring += joined == whole ? 1 : 0;
    }
    CHECK(restoring >= 1);
  }
}

}  // namespace
}  // namespace driftline
