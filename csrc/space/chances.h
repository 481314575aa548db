// The exact probability that a subnet ends within the limits, if its open slots are drawn
// uniformly.
#pragma once

#include <vector>

#include "space/knapsack.h"
#include "space/probability.h"

namespace s4ext::space {

class Chances {
 public:
  // Takes from `room` the number of totals that it keeps.
  Chances(const Shape& shape, const Limits& limits, int64_t& room);

  const Knapsack& knapsack() const { return knapsack_; }

  // Given the total of the first `filled` slots. It is 0 only if nothing fits.
  Probability after(size_t filled, const Size& total) const;

 private:
  struct Total {
    Size total;
    Probability chance;
    bool operator<(const Total& other) const { return total < other.total; }
  };
  using Totals = std::vector<Total>;

  // What the last slots add up to, and how likely each sum is.
  struct Tail {
    explicit Tail(Totals sums);
    Probability within(const Limits& limits) const;

    Totals sums;
    // If the sums ascend in every cost, those within limits are a run. These are the chances of the
    // sums before each index, and from it on. Otherwise they are empty.
    std::vector<Probability> before, from;
  };

  void weigh(size_t filled);

  Knapsack knapsack_;
  std::vector<Totals> heads_;  // [filled]: the totals whose fate is open, and their chances to fit
  std::vector<Tail> tails_;    // [open slots]
};

// A positive probability stays positive.
double as_share(Probability chance);

}  // namespace s4ext::space
