#include "space/cheapest.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <queue>
#include <tuple>

#include "space/knapsack.h"

namespace s4ext::space {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Looking for more parts that beat another takes longer than keeping it.
constexpr size_t kRivals = 32;

// Loss for a unit of each cost. A positive price holds a cost down, and a negative one holds it up.
using Prices = std::array<double, kMaxCosts>;

double price_of(const Size& size, const Prices& prices) {
  double sum = 0;
  for (int k = 0; k < kMaxCosts; ++k) sum += prices[k] * static_cast<double>(size[k]);
  return sum;
}

struct Bound {
  Prices prices;
  double loss = 0;            // no subnet that fits has less
  std::vector<double> least;  // each slot's least loss, with the price of its size added
  Size excess{};              // of the options that have it, over the limits
};

Bound bound_at(const Knapsack& knapsack, const Losses& losses, const Prices& prices) {
  Bound bound{prices, 0, {}, {}};
  bound.least.reserve(losses.size());
  Size total{}, limit;
  for (size_t i = 0; i < losses.size(); ++i) {
    const Slot& slot = knapsack.slots[i];
    double least = kInfinity;
    size_t best = 0;
    for (size_t option = 0; option < slot.size(); ++option) {
      const double loss = losses[i][option] + price_of(slot[option], prices);
      if (loss < least) least = loss, best = option;
    }
    bound.least.push_back(least);
    bound.loss += least;
    total = plus(total, slot[best]);
  }
  const auto& [low, high] = knapsack.limits;
  for (int k = 0; k < kMaxCosts; ++k) {
    limit[k] = prices[k] > 0   ? high[k]
               : prices[k] < 0 ? low[k]
                               : std::clamp(total[k], low[k], high[k]);
  }
  bound.loss -= price_of(limit, prices);
  bound.excess = minus(total, limit);
  return bound;
}

// The bound is concave in the prices, with `excess` as its slope. The ellipsoid method (in Shor's
// form) climbs it even where two costs rise almost in step, as parameters and multiply-adds do.
Bound best_bound(const Knapsack& knapsack, const Losses& losses, double spread) {
  std::array<Prices, kMaxCosts> axes{};
  int costs = 0;
  for (int k = 0; k < kMaxCosts; ++k) {
    const auto most = static_cast<double>(knapsack.rest[0][k]);
    if (most > 0) axes[k][k] = 1e4 * spread / most, ++costs;
  }
  const double n = std::max(costs, 2);
  const double squeeze = std::sqrt((n - 1) / (n + 1)) - 1, growth = n / std::sqrt(n * n - 1);
  Bound best = bound_at(knapsack, losses, Prices{}), here = best;
  for (int iteration = 0; iteration < 100 * costs * costs; ++iteration) {
    Prices slope, prices = here.prices, step{};
    double length = 0;
    for (int j = 0; j < kMaxCosts; ++j) {
      slope[j] = price_of(here.excess, axes[j]);
      length = std::hypot(length, slope[j]);
    }
    if (!(length > 0)) break;
    for (int j = 0; j < kMaxCosts; ++j) {
      for (int k = 0; k < kMaxCosts; ++k) step[k] += axes[j][k] * slope[j] / length;
    }
    for (int k = 0; k < kMaxCosts; ++k) {
      prices[k] += step[k] / (n + 1);
      for (int j = 0; j < kMaxCosts; ++j) {
        axes[j][k] = growth * (axes[j][k] + squeeze * step[k] * slope[j] / length);
      }
    }
    here = bound_at(knapsack, losses, prices);
    if (here.loss > best.loss) best = here;
  }
  return best;
}

// Options for the first slots, or for the last.
struct Part {
  Size total;
  double loss;
  int32_t parent;  // in the list with one slot fewer
  int32_t option;
  bool operator<(const Part& other) const {
    return std::tie(total, loss) < std::tie(other.total, other.loss);
  }
};
using Parts = std::vector<Part>;

// Where each run of equal totals starts, and where the last one ends.
std::vector<size_t> runs_of(const Parts& parts) {
  std::vector<size_t> starts;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i == 0 || parts[i].total != parts[i - 1].total) starts.push_back(i);
  }
  starts.push_back(parts.size());
  return starts;
}

// Finds the best among subnets that include all whose loss is at most `gap` above the bound.
class Search {
 public:
  Search(const Knapsack& knapsack, const Losses& losses, const Bound& bound, double gap,
         size_t count)
      : knapsack_(knapsack), losses_(losses), bound_(bound), gap_(gap), count_(count) {}

  // The least regret that the gap shut out. It is infinite if there was none.
  double shut_out() const { return shut_out_; }

  std::vector<Pick> run() {
    const Halves<Part> halves = grow();
    pair(halves.front.back(), halves.back.back());
    std::vector<Pick> picks(best_.size());
    for (auto pick = picks.rbegin(); pick != picks.rend(); ++pick, best_.pop()) {
      auto [loss, head, tail] = best_.top();
      *pick = {loss, std::vector<int>(losses_.size())};
      for (size_t i = halves.front.size(); --i > 0; head = halves.front[i][head].parent) {
        pick->options[i - 1] = halves.front[i][head].option;
      }
      for (size_t i = halves.back.size(); --i > 0; tail = halves.back[i][tail].parent) {
        pick->options[losses_.size() - i] = halves.back[i][tail].option;
      }
    }
    return picks;
  }

 private:
  Halves<Part> grow() {
    const size_t slots = losses_.size();
    std::vector<double> before(slots + 1), from(slots + 1);
    for (size_t i = 0; i < slots; ++i) before[i + 1] = before[i] + bound_.least[i];
    for (size_t i = slots; i-- > 0;) from[i] = from[i + 1] + bound_.least[i];
    const auto advance = [&](const Part& part, int32_t index, size_t slot, size_t option,
                             bool is_front) -> std::optional<Part> {
      const Size total = plus(part.total, knapsack_.slots[slot][option]);
      if (knapsack_.cannot_fit(is_front ? slot + 1 : 0, total)) return std::nullopt;
      const double loss = part.loss + losses_[slot][option];
      const double regret =
          loss + price_of(total, bound_.prices) - (is_front ? before[slot + 1] : from[slot]);
      if (regret <= gap_) return Part{total, loss, index, static_cast<int32_t>(option)};
      shut_out_ = std::min(shut_out_, regret);
      return std::nullopt;
    };
    const auto append = [&](Parts& parts, const Part& next) {
      if (!is_beaten(parts, next)) parts.push_back(next);
    };
    int64_t room = kMaxTotals;
    return Halves<Part>(knapsack_, Part{}, room, advance, append);
  }

  // Whether enough parts just before `next` do as well as it, whatever fills the other slots.
  bool is_beaten(const Parts& parts, const Part& next) const {
    if (parts.size() < count_) return false;
    if (parts[parts.size() - count_].total == next.total) return true;
    if (count_ > kRivals) return false;
    Limits as_good{Size{}, next.total};
    for (int k = 0; k < kMaxCosts; ++k) {
      as_good.low[k] = std::min(next.total[k], knapsack_.limits.low[k]);
    }
    size_t rivals = 0;
    const auto last = parts.rbegin() + std::min(parts.size(), 2 * count_ + 2);
    for (auto part = parts.rbegin(); part != last && rivals < count_; ++part) {
      rivals += part->loss <= next.loss && as_good.allow(part->total);
    }
    return rivals == count_;
  }

  void pair(const Parts& heads, const Parts& tails) {
    const std::vector<size_t> head_runs = runs_of(heads);
    std::vector<size_t> tail_runs = runs_of(tails);
    tail_runs.pop_back();
    // A run's first part is its best. In this order a head can stop at the first that is too poor.
    std::ranges::stable_sort(tail_runs, {}, [&](size_t i) { return tails[i].loss; });
    Parts leaders;
    for (const size_t start : tail_runs) leaders.push_back(tails[start]);

    double worst = kInfinity;
    int64_t pairs = 0;
    for (size_t run = 0; run + 1 < head_runs.size(); ++run) {
      const Part& head = heads[head_runs[run]];
      const auto& [low, high] = knapsack_.limits;
      const Limits left{minus(low, head.total), minus(high, head.total)};
      size_t i = 0;
      for (; i < leaders.size() && head.loss + leaders[i].loss < worst; ++i) {
        if (!left.allow(leaders[i].total)) continue;
        for (size_t h = head_runs[run]; h < head_runs[run + 1]; ++h) {
          for (size_t t = tail_runs[i]; t < tails.size() && tails[t].total == leaders[i].total &&
                                        heads[h].loss + tails[t].loss < worst;
               ++t) {
            best_.emplace(heads[h].loss + tails[t].loss, h, t);
            if (best_.size() > count_) best_.pop();
            if (best_.size() == count_) worst = std::get<0>(best_.top());
          }
        }
      }
      if ((pairs += i) > kMaxPairs) throw TooManyTotals();
    }
  }

  const Knapsack& knapsack_;
  const Losses& losses_;
  const Bound& bound_;
  const double gap_;
  const size_t count_;
  double shut_out_ = kInfinity;
  std::priority_queue<std::tuple<double, size_t, size_t>> best_;
};

}  // namespace

std::vector<Pick> cheapest(const Shape& shape, const Losses& losses, const Limits& limits,
                           int64_t count) {
  const Knapsack knapsack(shape, limits);
  if (!at_most(knapsack.limits.low, knapsack.limits.high)) return {};
  double most = 0, spread = 0, magnitude = 0;
  for (const std::vector<double>& slot : losses) {
    double low = kInfinity, high = -kInfinity;
    for (const double loss : slot) {
      if (loss != kInfinity) low = std::min(low, loss), high = std::max(high, loss);
    }
    if (low == kInfinity) return {};
    most += high;
    spread += high - low;
    magnitude += std::max(-low, high);
  }
  const Bound bound = best_bound(knapsack, losses, spread);
  for (int k = 0; k < kMaxCosts; ++k) {
    magnitude += std::abs(bound.prices[k]) * static_cast<double>(knapsack.rest[0][k]);
  }
  // More than sums over all slots can be off by.
  const double rounding = 1e-15 * magnitude * static_cast<double>(losses.size() + 8);
  if (bound.loss > most + rounding) return {};

  for (double gap = 0;;) {
    Search search(knapsack, losses, bound, gap + rounding, count);
    std::vector<Pick> picks = search.run();
    const double needed = std::ssize(picks) == count ? picks.back().loss - bound.loss : kInfinity;
    if (needed <= gap || search.shut_out() == kInfinity || needed + rounding < search.shut_out()) {
      return picks;
    }
    gap = std::min(needed, std::max(2 * gap, search.shut_out()));
  }
}

}  // namespace s4ext::space
