#include "space/fitting.h"

#include <algorithm>
#include <span>

#include "space/random.h"

namespace s4ext::space {
namespace {

constexpr int32_t kUnknown = -1;

// With more, the graphs are forgotten. An edge and its share of a node take up to 70 bytes.
constexpr int64_t kMaxEdges = int64_t{1} << 22;

// Appends the cumulative shares of `weights`. The last option that has any weight ends at exactly
// 1, so rounding cannot select one that has none.
void accumulate(std::span<const Probability> weights, std::vector<double>& thresholds) {
  Probability sum, running;
  for (const Probability& weight : weights) sum = sum + weight;
  for (const Probability& weight : weights) {
    running = running + weight;
    thresholds.push_back(running.share_of(sum));
  }
}

}  // namespace

size_t FittingSubnets::HashSize::operator()(const Size& size) const noexcept {
  uint64_t hash = 0;
  for (const int64_t cost : size) hash = Random::mix(hash + cost);
  return hash;
}

FittingSubnets::FittingSubnets(const SizeTable& table, const Limits& limits)
    : genes_(table.genes()) {
  int64_t room = kMaxTotals;
  std::vector<Probability> weights;
  for (size_t index = 0; index < table.shapes.size(); ++index) {
    const Shape& shape = *table.shapes[index];
    Graph graph{std::vector<Gene>(table.network_genes),
                table.slot_genes[index],
                Chances(shape, limits, room),
                {}};
    const Probability weight = graph.chances.after(0, Size{});
    if (weight.is_zero()) continue;
    for (size_t gene = table.network_genes, rest = index; gene-- > 0; rest /= table.choices[gene]) {
      graph.network[gene] = static_cast<Gene>(rest % table.choices[gene]);
    }
    for (const int gene : graph.slot_genes) {
      graph.layers.push_back({gene, table.choices[gene], {}, {}, {}, {}});
    }
    weights.push_back(weight);
    shapes_.push_back(std::move(graph));
  }
  accumulate(weights, shape_thresholds_);
  restart();
}

void FittingSubnets::restart() {
  for (Graph& graph : shapes_) {
    for (Layer& layer : graph.layers) layer = {layer.gene, layer.options, {}, {}, {}, {}};
    node_at(graph, 0, Size{});
  }
  edges_ = 0;
}

int32_t FittingSubnets::node_at(Graph& graph, size_t filled, const Size& total) {
  if (filled == graph.layers.size()) return 0;
  const Knapsack& knapsack = graph.chances.knapsack();
  // A cost that is met whatever follows tells no nodes apart, so a free space is a single chain.
  Size key = total;
  for (int k = 0; k < kMaxCosts; ++k) {
    const int64_t most = total[k] + knapsack.rest[filled][k];
    if (total[k] >= knapsack.limits.low[k] && most <= knapsack.limits.high[k]) key[k] = -1;
  }
  Layer& layer = graph.layers[filled];
  const auto [node, is_new] = layer.nodes.try_emplace(key, std::ssize(layer.child));
  if (is_new) {
    std::vector<Probability> weights;
    weights.reserve(layer.options);
    for (const Size& option : knapsack.slots[filled]) {
      weights.push_back(graph.chances.after(filled + 1, plus(total, option)));
    }
    accumulate(weights, layer.threshold);
    layer.child.resize(layer.threshold.size(), kUnknown);
    layer.totals.push_back(total);
    edges_ += layer.options;
  }
  return node->second;
}

void FittingSubnets::sample(uint64_t seed, int64_t count, Gene* subnets) {
  const std::lock_guard lock(drawing_);
  Random random(seed);
  std::fill_n(subnets, count * genes_, Gene{0});
  for (Gene* subnet = subnets; subnet != subnets + count * genes_; subnet += genes_) {
    if (edges_ > kMaxEdges) restart();
    const auto drawn = std::ranges::upper_bound(shape_thresholds_, random.uniform());
    Graph& graph = shapes_[drawn - shape_thresholds_.begin()];
    std::ranges::copy(graph.network, subnet);
    int32_t node = 0;
    for (Layer& layer : graph.layers) {
      const double uniform = random.uniform();
      // Counting has no branch to mispredict.
      int option = 0;
      for (int i = 0; i + 1 < layer.options; ++i) option += uniform >= layer.threshold[node + i];
      int32_t& child = layer.child[node + option];
      if (child == kUnknown) [[unlikely]] {
        const size_t filled = &layer - graph.layers.data();
        const Size& added = graph.chances.knapsack().slots[filled][option];
        child = node_at(graph, filled + 1, plus(layer.totals[node / layer.options], added));
      }
      node = child;
      subnet[layer.gene] = static_cast<Gene>(option);
    }
  }
}

std::vector<Gene> FittingSubnets::list(int64_t limit) const {
  std::vector<Gene> rows;
  for (const Graph& graph : shapes_) {
    std::vector<Gene> subnet = graph.network;
    subnet.resize(genes_);
    const auto visit = [&](const auto& self, size_t filled, const Size& total) -> void {
      if (std::ssize(rows) >= limit * genes_ || graph.chances.after(filled, total).is_zero())
        return;
      if (filled == graph.slot_genes.size()) {
        rows.insert(rows.end(), subnet.begin(), subnet.end());
        return;
      }
      const Slot& slot = graph.chances.knapsack().slots[filled];
      for (size_t option = 0; option < slot.size(); ++option) {
        subnet[graph.slot_genes[filled]] = static_cast<Gene>(option);
        self(self, filled + 1, plus(total, slot[option]));
      }
    };
    visit(visit, 0, Size{});
  }
  return rows;
}

}  // namespace s4ext::space
