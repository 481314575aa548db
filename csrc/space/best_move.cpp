#include "space/best_move.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace s4ext::space {
namespace {

// Gains this close differ only by rounding.
constexpr double kTie = 1e-9;

// By default, staying put.
struct Move {
  int shifted = 0;
  double gain = 0;
  std::optional<Direction> direction;

  double cosine() const { return gain / std::sqrt(std::max(shifted, 1)); }
};

struct Ranked {
  const MoveGroup* group;
  Pick pick;  // its loss includes that of the group's shared shifts
};

struct Hull {
  const std::vector<MoveGroup>& groups;
  const std::vector<double>& gains;
  const std::function<bool(const Direction&)>& is_allowed;

  // The allowed move with the most gain after tolls.
  Move corner(double toll) const {
    for (int64_t count = 1; count <= kMaxRefusals; count *= 16) {
      const std::vector<Ranked> best = ranked(toll, count);
      for (const Ranked& each : best) {
        if (each.pick.loss > -kTie) return {};
        if (const Move move = move_of(each); is_allowed(*move.direction)) return move;
      }
      if (std::ssize(best) < count) return {};
    }
    throw TooManyRefusals();
  }

  // The best `count` moves that fit, by ascending loss.
  std::vector<Ranked> ranked(double toll, int64_t count) const {
    const auto loss_of = [&](const Shifts& shifts) {
      double loss = 0;
      for (const auto& [axis, step] : shifts) loss += toll - gains[axis] * step;
      return loss;
    };
    std::vector<Ranked> all;
    for (const MoveGroup& group : groups) {
      Losses losses;
      for (const std::vector<Shifts>& slot : group.slots) {
        std::ranges::transform(slot, std::back_inserter(losses.emplace_back()), loss_of);
      }
      for (Pick& pick : group.cheapest(losses, count)) {
        pick.loss += loss_of(group.shared);
        all.push_back({&group, std::move(pick)});
      }
    }
    std::ranges::stable_sort(all, {}, [](const Ranked& each) { return each.pick.loss; });
    all.resize(std::min<int64_t>(std::ssize(all), count));
    return all;
  }

  Move move_of(const Ranked& ranked) const {
    Direction direction(gains.size());
    int shifted = 0;
    long double gain = 0;
    const auto take = [&](const Shifts& shifts) {
      for (const auto& [axis, step] : shifts) {
        direction[axis] = step;
        gain += gains[axis] * step;
        ++shifted;
      }
    };
    take(ranked.group->shared);
    for (size_t slot = 0; slot < ranked.group->slots.size(); ++slot) {
      take(ranked.group->slots[slot][ranked.pick.options[slot]]);
    }
    return {shifted, static_cast<double>(gain), std::move(direction)};
  }
};

}  // namespace

std::optional<Direction> best_move(const std::vector<MoveGroup>& groups,
                                   const std::vector<double>& gains,
                                   const std::function<bool(const Direction&)>& is_allowed) {
  const Hull hull{groups, gains, is_allowed};
  Move best = hull.corner(0);
  std::vector<std::pair<Move, Move>> edges{{Move{}, best}};
  while (!edges.empty()) {
    const auto [left, right] = std::move(edges.back());
    edges.pop_back();
    // A corner between them shifts more axes than `left`, and gains no more than `right`.
    const double most = right.gain / std::sqrt(left.shifted + 1);
    if (right.shifted - left.shifted < 2 || most <= best.cosine()) continue;
    const double toll = (right.gain - left.gain) / (right.shifted - left.shifted);
    const Move found = hull.corner(toll);
    if (found.gain - left.gain <= toll * (found.shifted - left.shifted) + kTie) continue;
    if (found.cosine() > best.cosine()) best = found;
    edges.emplace_back(left, found);
    edges.emplace_back(found, right);
  }
  return best.direction;
}

}  // namespace s4ext::space
