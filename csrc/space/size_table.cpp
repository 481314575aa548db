#include "space/size_table.h"

namespace s4ext::space {

int64_t SizeTable::size_of(const Gene* subnet, Measure measure) const {
  const Shape& shape = shape_of(subnet);
  int64_t size = shape.fixed[measure];
  for (const Slot& slot : shape.slots) size += slot.options[subnet[slot.gene]][measure];
  return size;
}

void SizeTable::count(const Gene* subnets, Measure measure, std::span<int64_t> sizes) const {
  for (int64_t& size : sizes) {
    size = size_of(subnets, measure);
    subnets += genes();
  }
}

}  // namespace s4ext::space
