// The subnets of one shape that have the least loss within the limits: a multiple-choice knapsack.
//
// A price for each cost turns the limits into a lower bound on the loss (Lagrangian relaxation),
// and gives each option a regret: how far taking it must raise the loss above that bound. Only
// subnets whose regrets add up to less than a gap are searched, and the gap grows until it proves
// the result. So the prices decide how quick the answer is, and never what it is.
#pragma once

#include <vector>

#include "space/size_table.h"

namespace s4ext::space {

// [slot][option]. Infinity forbids an option.
using Losses = std::vector<std::vector<double>>;

struct Pick {
  double loss;
  std::vector<int> options;  // one for each slot
};

// The best `count`, or all that fit if there are fewer, by ascending loss.
std::vector<Pick> cheapest(const Shape& shape, const Losses& losses, const Limits& limits,
                           int64_t count);

}  // namespace s4ext::space
