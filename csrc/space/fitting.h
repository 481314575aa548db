// The subnets of a space that meet a budget: exact draws, and their list.
//
// Filling each slot in proportion to the chance of fitting afterwards draws from the uniform
// distribution conditioned on fitting, and never meets a dead end. The proportions that draws have
// needed are kept as a graph, whose nodes stand for all ways to reach the same running totals.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "space/chances.h"

namespace s4ext::space {

class FittingSubnets {
 public:
  FittingSubnets(const SizeTable& table, const Limits& limits);

  int64_t genes() const { return genes_; }
  bool empty() const { return shapes_.empty(); }

  // Fills `count` rows of genes. The set must not be empty.
  void sample(uint64_t seed, int64_t count, Gene* subnets);

  // The rows of the first `limit` subnets, or of all if there are fewer.
  std::vector<Gene> list(int64_t limit) const;

 private:
  struct HashSize {
    size_t operator()(const Size& size) const noexcept;
  };

  struct Layer {
    int gene;
    int options;
    // A node is the index of its first edge, and has an edge for each option.
    std::vector<int32_t> child;     // a node of the next layer, or kUnknown
    std::vector<double> threshold;  // a uniform number at or above it passes over the option
    std::vector<Size> totals;       // one for each node
    std::unordered_map<Size, int32_t, HashSize> nodes;
  };

  struct Graph {
    std::vector<Gene> network;
    std::vector<int> slot_genes;
    Chances chances;
    std::vector<Layer> layers;  // only these change, under `drawing_`
  };

  int32_t node_at(Graph& graph, size_t filled, const Size& total);
  void restart();

  int64_t genes_;
  std::vector<Graph> shapes_;  // those in which something fits
  std::vector<double> shape_thresholds_;
  int64_t edges_ = 0;
  std::mutex drawing_;
};

}  // namespace s4ext::space
