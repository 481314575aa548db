#include "space/size_table.h"

#include <algorithm>

namespace s4ext::space {

Limits range_of(const Slot& slot) {
  Limits range{slot[0], slot[0]};
  for (const Size& option : slot) {
    for (int k = 0; k < kMaxCosts; ++k) {
      range.low[k] = std::min(range.low[k], option[k]);
      range.high[k] = std::max(range.high[k], option[k]);
    }
  }
  return range;
}

void SizeTable::count(const Gene* subnets, int cost, std::span<int64_t> sizes) const {
  for (int64_t& size : sizes) {
    size_t index = 0;
    for (int gene = 0; gene < network_genes; ++gene) index = index * choices[gene] + subnets[gene];
    const Shape& shape = *shapes[index];
    const int* gene = slot_genes[index].data();
    int64_t total = shape.fixed[cost];
    for (const Slot& slot : shape.slots) total += slot[subnets[*gene++]][cost];
    size = total;
    subnets += genes();
  }
}

}  // namespace s4ext::space
