#include "space/chances.h"

#include <algorithm>
#include <limits>

namespace s4ext::space {

Chances::Chances(const Shape& shape, const Limits& limits, int64_t& room)
    : knapsack_(shape, limits) {
  const auto is_open = [&](size_t filled, const Size& total) {
    return !knapsack_.cannot_fit(filled, total) && !knapsack_.must_fit(filled, total);
  };
  if (!is_open(0, Size{})) return;
  const auto advance = [&](const Total& from, int32_t, size_t slot, size_t option,
                           bool is_front) -> std::optional<Total> {
    const Slot& options = knapsack_.slots[slot];
    const Size total = plus(from.total, options[option]);
    if (!is_front) return Total{total, from.chance / static_cast<double>(options.size())};
    if (!is_open(slot + 1, total)) return std::nullopt;
    return Total{total, {}};
  };
  const auto append = [](Totals& totals, const Total& next) {
    if (totals.empty() || totals.back() < next) return totals.push_back(next);
    totals.back().chance = totals.back().chance + next.chance;
  };
  Halves<Total> halves(knapsack_, {Size{}, Probability(1)}, room, advance, append);
  heads_ = std::move(halves.front);
  for (Totals& sums : halves.back) tails_.emplace_back(std::move(sums));

  const Tail& tail = tails_.back();
  const bool is_quick = !tail.before.empty() && knapsack_.limits.low == Size{};
  if (!is_quick && std::ssize(heads_.back()) * std::ssize(tail.sums) > kMaxPairs) {
    throw TooManyTotals();
  }
  for (Total& head : heads_.back()) {
    const auto& [low, high] = knapsack_.limits;
    head.chance = tail.within({minus(low, head.total), minus(high, head.total)});
  }
  for (size_t filled = heads_.size() - 1; filled-- > 0;) weigh(filled);
}

void Chances::weigh(size_t filled) {
  const Slot& slot = knapsack_.slots[filled];
  for (Total& head : heads_[filled]) head.chance = {};
  for (const Size& option : slot) {
    auto next = heads_[filled + 1].begin();
    for (Total& head : heads_[filled]) {
      const Size total = plus(head.total, option);
      if (knapsack_.cannot_fit(filled + 1, total)) continue;
      Probability chance(1);
      if (!knapsack_.must_fit(filled + 1, total)) {
        while (next->total < total) ++next;
        chance = next->chance;
      }
      head.chance = head.chance + chance;
    }
  }
  for (Total& head : heads_[filled]) head.chance = head.chance / static_cast<double>(slot.size());
}

Probability Chances::after(size_t filled, const Size& total) const {
  if (knapsack_.cannot_fit(filled, total)) return {};
  if (knapsack_.must_fit(filled, total)) return Probability(1);
  if (filled < heads_.size()) {
    return std::ranges::lower_bound(heads_[filled], total, {}, &Total::total)->chance;
  }
  const auto& [low, high] = knapsack_.limits;
  return tails_[knapsack_.slots.size() - filled].within({minus(low, total), minus(high, total)});
}

Chances::Tail::Tail(Totals totals) : sums(std::move(totals)) {
  const size_t count = sums.size();
  for (size_t i = 1; i < count; ++i) {
    if (!at_most(sums[i - 1].total, sums[i].total)) return;
  }
  before.resize(count + 1);
  from.resize(count + 1);
  for (size_t i = 0; i < count; ++i) before[i + 1] = before[i] + sums[i].chance;
  for (size_t i = count; i-- > 0;) from[i] = from[i + 1] + sums[i].chance;
}

Probability Chances::Tail::within(const Limits& limits) const {
  const bool is_run = !before.empty();
  const auto first = std::ranges::partition_point(sums, [&](const Total& sum) {
    return is_run ? !at_most(limits.low, sum.total) : sum.total < limits.low;
  });
  const auto last = std::partition_point(first, sums.end(), [&](const Total& sum) {
    return is_run ? at_most(sum.total, limits.high) : sum.total <= limits.high;
  });
  if (is_run && first == sums.begin()) return before[last - first];
  if (is_run && last == sums.end()) return from[first - sums.begin()];
  // A difference of running sums would lose a rare range in rounding.
  Probability chance;
  for (auto sum = first; sum != last; ++sum) {
    if (is_run || limits.allow(sum->total)) chance = chance + sum->chance;
  }
  return chance;
}

double as_share(Probability chance) {
  return chance.is_zero() ? 0 : std::clamp(chance.value(), std::numeric_limits<double>::min(), 1.0);
}

}  // namespace s4ext::space
