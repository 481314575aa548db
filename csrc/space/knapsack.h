// One shape under limits is a knapsack that takes one option from each slot.
//
// Both solvers meet in the middle: they list the distinct totals of the first slots and of the last
// ones, and then pair the two lists. Heads add up to a few hundred totals and channels to a few
// thousand, but together they make millions, which are never listed.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <vector>

#include "space/size_table.h"

namespace s4ext::space {

// A total takes 48 bytes.
constexpr int64_t kMaxTotals = int64_t{1} << 22;
constexpr int64_t kMaxPairs = int64_t{1} << 32;

struct TooManyTotals : std::length_error {
  TooManyTotals() : std::length_error("the budget's table is too large") {}
};

// Sizes count from each slot's least. A cost that every subnet meets is 0 throughout, so that more
// totals coincide.
struct Knapsack {
  Knapsack(const Shape& shape, const Limits& given)
      : slots(shape.slots), rest(slots.size() + 1, Size{}) {
    Size least = shape.fixed;
    for (size_t i = slots.size(); i-- > 0;) {
      const Limits range = range_of(slots[i]);
      for (Size& option : slots[i]) option = minus(option, range.low);
      least = plus(least, range.low);
      rest[i] = plus(rest[i + 1], minus(range.high, range.low));
    }
    for (int k = 0; k < kMaxCosts; ++k) {
      limits.low[k] = std::max<int64_t>(given.low[k] - least[k], 0);
      limits.high[k] = std::min(given.high[k] - least[k], rest[0][k]);
      if (limits.low[k] > 0 || limits.high[k] < rest[0][k]) continue;
      limits.high[k] = 0;
      for (Size& most : rest) most[k] = 0;
      for (Slot& slot : slots) {
        for (Size& option : slot) option[k] = 0;
      }
    }
  }

  // These take the total of the first `filled` slots.
  bool cannot_fit(size_t filled, const Size& total) const {
    return !at_most(total, limits.high) || !at_most(limits.low, plus(total, rest[filled]));
  }
  bool must_fit(size_t filled, const Size& total) const {
    return at_most(limits.low, total) && at_most(plus(total, rest[filled]), limits.high);
  }

  std::vector<Slot> slots;
  std::vector<Size> rest;  // the most that the slots from each one on add
  Limits limits;
};

// Sorted lists of `Entry`, which has a `total` and an order that begins with it.
template <class Entry>
struct Halves {
  using List = std::vector<Entry>;

  std::vector<List> front;  // [i]: after the first i slots
  std::vector<List> back;   // [i]: after the last i slots

  // `advance(entry, its index, slot, option, is_front)` adds that option, or gives nothing.
  // `append(list, entry)` adds an entry in order, and may merge it with those of the same total.
  // `room` is how many more entries may be kept.
  template <class Advance, class Append>
  Halves(const Knapsack& knapsack, const Entry& empty, int64_t& room, Advance advance,
         Append append)
      : front{{empty}}, back{{empty}} {
    const size_t slots = knapsack.slots.size();
    const auto next = [&](bool is_front) {
      const size_t slot = is_front ? front.size() - 1 : slots - back.size();
      const List& from = is_front ? front.back() : back.back();
      const auto merged = [&](const auto& self, size_t first, size_t last) -> std::optional<List> {
        List list;
        if (last - first == 1) {
          list.reserve(from.size());
          for (int32_t i = 0; i < std::ssize(from); ++i) {
            if (const auto added = advance(from[i], i, slot, first, is_front))
              list.push_back(*added);
          }
          return list;
        }
        const auto a = self(self, first, (first + last) / 2);
        const auto b = a ? self(self, (first + last) / 2, last) : std::nullopt;
        if (!b) return std::nullopt;
        list.reserve(a->size() + b->size());
        for (auto i = a->begin(), j = b->begin(); i != a->end() || j != b->end();) {
          append(list, i == a->end() || (j != b->end() && *j < *i) ? *j++ : *i++);
          if (std::ssize(list) > room) return std::nullopt;
        }
        return list;
      };
      return merged(merged, 0, knapsack.slots[slot].size());
    };
    // The side that stays smaller grows, so the halves meet where the kind of slot changes.
    std::optional<List> ahead, behind;
    bool is_front = true;
    for (size_t filled = 0; filled < slots; ++filled) {
      if (is_front) ahead = next(true);
      if (!is_front || filled == 0) behind = next(false);
      if (!ahead && !behind) throw TooManyTotals();
      is_front = ahead && (!behind || ahead->size() <= behind->size());
      const List& list = is_front ? *ahead : *behind;
      if ((room -= std::ssize(list)) < 0) throw TooManyTotals();
      (is_front ? front : back).push_back(list);
    }
  }
};

}  // namespace s4ext::space
