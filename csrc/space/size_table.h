// The costs of all subnets of a space, in a form that adds up. No cost or dimension has a name
// here.
//
// A subnet is a row of genes, each the index of a choice. The first genes hold for the whole
// network, and select a shape. Each of the others fills one slot of that shape, or is 0 if the
// shape has no slot for it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace s4ext::space {

using Gene = uint8_t;
constexpr int kMaxChoices = 255;

// Costs that a table does not use are 0.
constexpr int kMaxCosts = 4;
using Size = std::array<int64_t, kMaxCosts>;

// No subnet of a table is larger, so no sum of sizes overflows.
constexpr int64_t kMaxSize = int64_t{1} << 61;

inline Size plus(Size a, const Size& b) {
  for (int k = 0; k < kMaxCosts; ++k) a[k] += b[k];
  return a;
}

inline Size minus(Size a, const Size& b) {
  for (int k = 0; k < kMaxCosts; ++k) a[k] -= b[k];
  return a;
}

// In every cost.
inline bool at_most(const Size& a, const Size& b) {
  bool holds = true;
  for (int k = 0; k < kMaxCosts; ++k) holds &= a[k] <= b[k];
  return holds;
}

// Inclusive.
struct Limits {
  Size low{};
  Size high{};

  bool allow(const Size& size) const { return at_most(low, size) && at_most(size, high); }
};

// What each value of one gene adds to a subnet.
using Slot = std::vector<Size>;

// The least and the most that a slot adds to each cost.
Limits range_of(const Slot& slot);

// The subnets that agree on all genes of the whole network. Slots that add alike should be next to
// each other, so that their sums coincide.
struct Shape {
  Size fixed;
  std::vector<Slot> slots;
};

struct SizeTable {
  std::vector<int> choices;  // how many values each gene has
  int network_genes;
  std::vector<std::shared_ptr<Shape>> shapes;  // in row-major order of the network's genes
  std::vector<std::vector<int>> slot_genes;    // [shape][slot]

  int64_t genes() const { return static_cast<int64_t>(choices.size()); }

  // `subnets` holds one row of genes for each element of `sizes`.
  void count(const Gene* subnets, int cost, std::span<int64_t> sizes) const;
};

}  // namespace s4ext::space
