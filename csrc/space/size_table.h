// The sizes of all subnets of a space, in a form that adds up.
//
// A subnet is a row of genes, each the index of a choice: the width, the depth, then one gene for
// each place where a block chooses. A gene that the subnet's depth leaves out is 0.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace s4ext::space {

using Gene = uint8_t;
constexpr int kWidthGene = 0;
constexpr int kDepthGene = 1;
constexpr int kFirstBlockGene = 2;
constexpr int kMaxChoices = 255;

enum Measure { kParams, kPaperParams, kMacs, kMeasures };
using Size = std::array<int64_t, kMeasures>;

// No subnet of a table is larger, so no sum of sizes overflows.
constexpr int64_t kMaxSize = int64_t{1} << 61;

// What each value of one gene adds to a subnet.
struct Slot {
  int gene;
  std::vector<Size> options;
};

// The subnets of one width and one depth.
struct Shape {
  Gene width;
  Gene depth;
  Size fixed;
  std::vector<Slot> slots;
};

struct SizeTable {
  std::vector<int> choices;   // how many values each gene has
  std::vector<Shape> shapes;  // [width][depth]

  int64_t genes() const { return static_cast<int64_t>(choices.size()); }

  const Shape& shape_of(const Gene* subnet) const {
    return shapes[subnet[kWidthGene] * choices[kDepthGene] + subnet[kDepthGene]];
  }

  int64_t size_of(const Gene* subnet, Measure measure) const;

  // `subnets` holds one row of genes for each element of `sizes`.
  void count(const Gene* subnets, Measure measure, std::span<int64_t> sizes) const;
};

}  // namespace s4ext::space
