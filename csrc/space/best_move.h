// The neighbour of a space whose direction has the highest cosine to a gradient.
//
// A move's cosine is its gain over the root of the number of axes that it shifts. That is greatest
// at a corner of the hull of the points (axes shifted, gain), and each corner is a knapsack's
// answer: the most gain, less a toll for each axis shifted, with which a subnet still fits. So the
// neighbours, three to the power of the axes, are never listed.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "space/cheapest.h"

namespace s4ext::space {

constexpr int64_t kMaxRefusals = 4096;

struct TooManyRefusals : std::runtime_error {
  TooManyRefusals() : std::runtime_error("the best moves were all refused") {}
};

// A step of -1, 0 or 1 for each axis.
using Direction = std::vector<int>;

// Some axes, each with its step of -1 or 1.
using Shifts = std::vector<std::pair<int, int>>;

// The moves that have the `shared` shifts, and those of one option of each slot.
struct MoveGroup {
  Shifts shared;
  std::vector<std::vector<Shifts>> slots;
  // As `cheapest` does, among the options that fit the budget.
  std::function<std::vector<Pick>(const Losses&, int64_t count)> cheapest;
};

// `gains` has one for each axis, and a length of 1 or 0. `is_allowed` is asked about moves that
// fit, the better ones first. There is no result if no allowed move gains.
std::optional<Direction> best_move(const std::vector<MoveGroup>& groups,
                                   const std::vector<double>& gains,
                                   const std::function<bool(const Direction&)>& is_allowed);

}  // namespace s4ext::space
