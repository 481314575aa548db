// Which spaces a budget allows.
#pragma once

#include <span>
#include <vector>

#include "space/fitting.h"
#include "space/size_table.h"

namespace s4ext::space {

// The uniform subnet that stands for a space's size.
enum class Rule { kSmallest, kCenter, kLargest };

// The positions in `spaces` of those whose rule's subnet is within the upper limits and that hold a
// subnet within all limits.
std::vector<int64_t> legal_spaces(std::span<const SizeTable* const> spaces, Rule rule,
                                  const Limits& limits);

}  // namespace s4ext::space
