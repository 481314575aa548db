// The subnets of a space that meet a budget: their exact share, exact draws, and their list.
//
// Each shape becomes a layered graph with one layer for each slot. A node stands for all ways to
// reach the same running totals, and knows the probability that uniform choices from there on end
// within the limits. Following edges in proportion to that probability draws from the uniform
// distribution conditioned on fitting, and never meets a dead end.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "space/probability.h"
#include "space/size_table.h"

namespace s4ext::space {

// All inclusive, and between 0 and kMaxSize.
struct Limits {
  int64_t min_params = 0;
  int64_t max_params = kMaxSize;
  int64_t max_macs = kMaxSize;
};

// Over all shapes. An edge takes 12 bytes.
constexpr int64_t kMaxEdges = int64_t{1} << 24;

struct TooManyEdges : std::length_error {
  TooManyEdges() : std::length_error("the budget's table is too large") {}
};

class FittingSubnets {
 public:
  FittingSubnets(const SizeTable& table, const Limits& limits);

  int64_t genes() const { return genes_; }
  bool empty() const { return graphs_.empty(); }

  // The probability that a uniform draw fits. It is 0 only if nothing does.
  double share() const;

  // Fills `count` rows of genes. The set must not be empty.
  void sample(uint64_t seed, int64_t count, Gene* subnets) const;

  // The rows of the first `limit` subnets, or of all if there are fewer.
  std::vector<Gene> list(int64_t limit) const;

 private:
  // Edges are indexed [node][option].
  struct Layer {
    int gene;
    int options;
    std::vector<int32_t> child;     // a node of the next layer, or kDeadEnd
    std::vector<double> threshold;  // a uniform number at or above it passes over the option
  };

  struct Graph {
    Gene width;
    Gene depth;
    std::vector<Layer> layers;
  };

  static std::vector<Layer> connect(const Shape& shape, const Limits& limits, int64_t& edges);
  static Probability weigh(std::vector<Layer>& layers);

  int64_t genes_;
  Probability share_;
  std::vector<Graph> graphs_;  // of the shapes in which something fits
  std::vector<double> graph_thresholds_;
};

}  // namespace s4ext::space
