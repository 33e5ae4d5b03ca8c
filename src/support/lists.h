// Operations on lists that C++20 lacks.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

namespace driftline {

template <typename Range, typename Item, typename Projection = std::identity>
bool contains(const Range& range, const Item& item, Projection projection = {}) {
  return std::ranges::find(range, item, projection) != std::ranges::end(range);
}

template <typename Item>
void append(std::vector<Item>& list, const std::vector<Item>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

template <typename Item>
std::span<const Item> first_of(const std::vector<Item>& items, std::size_t most) {
  return std::span(items).first(std::min(items.size(), most));
}

// Appends those that the list does not have yet.
template <typename Item>
void add_new(std::vector<Item>& list, const std::vector<Item>& more) {
  for (const Item& item : more) {
    if (!contains(list, item)) list.push_back(item);
  }
}

// In their order, each with the first that is `alike`.
template <typename Item, typename Alike>
std::vector<std::vector<Item>> grouped(std::vector<Item> items, Alike alike) {
  std::vector<std::vector<Item>> groups;
  for (Item& item : items) {
    const auto group = std::ranges::find_if(
        groups, [&](const std::vector<Item>& held) { return alike(held[0], item); });
    (group != groups.end() ? *group : groups.emplace_back()).push_back(std::move(item));
  }
  return groups;
}

}  // namespace driftline
