#include "space/legality.h"

namespace s4ext::space {
namespace {

bool is_legal(const SizeTable& space, Rule rule, const Limits& limits) {
  std::vector<Gene> subnet;
  for (const int choices : space.choices) {
    const int last = choices - 1;
    subnet.push_back(rule == Rule::kSmallest ? 0 : rule == Rule::kCenter ? last / 2 : last);
  }
  const int64_t params = space.size_of(subnet.data(), kParams);
  if (params > limits.max_params || space.size_of(subnet.data(), kMacs) > limits.max_macs) {
    return false;
  }
  return params >= limits.min_params || !FittingSubnets(space, limits).empty();
}

}  // namespace

std::vector<int64_t> legal_spaces(std::span<const SizeTable* const> spaces, Rule rule,
                                  const Limits& limits) {
  std::vector<int64_t> legal;
  for (int64_t i = 0; i < std::ssize(spaces); ++i) {
    if (is_legal(*spaces[i], rule, limits)) legal.push_back(i);
  }
  return legal;
}

}  // namespace s4ext::space
