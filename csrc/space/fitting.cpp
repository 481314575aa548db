#include "space/fitting.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <span>
#include <unordered_map>

#include "space/random.h"

namespace s4ext::space {
namespace {

constexpr int32_t kDeadEnd = -1;

// Stands for any total that meets its limits whatever follows. Merging those keeps the graph small,
// and leaves a single chain where no limit binds.
constexpr int64_t kSafe = -1;

struct Totals {
  int64_t params;
  int64_t macs;
  bool operator==(const Totals&) const = default;
};

struct HashTotals {
  size_t operator()(const Totals& totals) const noexcept {
    return Random::mix(Random::mix(totals.params) + totals.macs);
  }
};

struct Range {
  int64_t low = 0;
  int64_t high = 0;
};

// What the slots that are still open can add.
struct Remainder {
  Range params;
  Range macs;
};

Range range_of(const Slot& slot, Measure measure) {
  const auto [low, high] =
      std::ranges::minmax(slot.options, {}, [=](const Size& size) { return size[measure]; });
  return {low[measure], high[measure]};
}

Range operator+(Range a, Range b) { return {a.low + b.low, a.high + b.high}; }

std::optional<int64_t> advance(int64_t total, int64_t added, Range rest, Range allowed) {
  if (total == kSafe) return kSafe;
  total += added;
  if (total + rest.low > allowed.high || total + rest.high < allowed.low) return std::nullopt;
  if (total + rest.low >= allowed.low && total + rest.high <= allowed.high) return kSafe;
  return total;
}

// Nothing if the limits are out of reach after this addition.
std::optional<Totals> advance(Totals totals, const Size& added, const Remainder& rest,
                              const Limits& limits) {
  const auto params =
      advance(totals.params, added[kParams], rest.params, {limits.min_params, limits.max_params});
  const auto macs = advance(totals.macs, added[kMacs], rest.macs, {0, limits.max_macs});
  if (!params || !macs) return std::nullopt;
  return Totals{*params, *macs};
}

// Slots that move the size most come first: like slots then follow each other, so that their sums
// coincide, and totals become safe or hopeless early.
std::vector<const Slot*> by_spread(const Shape& shape) {
  std::vector<const Slot*> slots;
  for (const Slot& slot : shape.slots) slots.push_back(&slot);
  std::ranges::stable_sort(slots, {}, [](const Slot* slot) {
    const Range range = range_of(*slot, kParams);
    return range.low - range.high;
  });
  return slots;
}

// Writes the cumulative shares of `weights` and returns their sum. The last option that has any
// weight ends at exactly 1, so rounding cannot select one that has none.
Probability accumulate(std::span<const Probability> weights, double* thresholds) {
  Probability sum;
  for (const Probability& weight : weights) sum = sum + weight;
  if (sum.is_zero()) return sum;
  Probability running;
  for (const Probability& weight : weights) {
    running = running + weight;
    *thresholds++ = running.share_of(sum);
  }
  return sum;
}

}  // namespace

FittingSubnets::FittingSubnets(const SizeTable& table, const Limits& limits)
    : genes_(table.genes()) {
  int64_t edges = 0;
  std::vector<Probability> weights;
  for (const Shape& shape : table.shapes) {
    std::vector<Layer> layers = connect(shape, limits, edges);
    if (layers.empty()) continue;
    const Probability weight = weigh(layers);
    if (weight.is_zero()) continue;
    weights.push_back(weight);
    graphs_.push_back({shape.width, shape.depth, std::move(layers)});
  }
  graph_thresholds_.resize(weights.size());
  share_ = accumulate(weights, graph_thresholds_.data()) / static_cast<double>(table.shapes.size());
}

// The forward pass. Returns no layers if the shape's range of sizes misses the limits.
std::vector<FittingSubnets::Layer> FittingSubnets::connect(const Shape& shape, const Limits& limits,
                                                           int64_t& edges) {
  const std::vector<const Slot*> slots = by_spread(shape);
  std::vector<Remainder> rest(slots.size() + 1);
  for (size_t i = slots.size(); i-- > 0;) {
    rest[i] = {rest[i + 1].params + range_of(*slots[i], kParams),
               rest[i + 1].macs + range_of(*slots[i], kMacs)};
  }
  const auto root = advance(Totals{0, 0}, shape.fixed, rest[0], limits);
  if (!root) return {};

  std::vector<Layer> layers;
  std::vector<Totals> nodes{*root};
  for (size_t i = 0; i < slots.size(); ++i) {
    const Slot& slot = *slots[i];
    const size_t layer_edges = nodes.size() * slot.options.size();
    edges += static_cast<int64_t>(layer_edges);
    if (edges > kMaxEdges) throw TooManyEdges();

    Layer layer{slot.gene, static_cast<int>(slot.options.size()), {}, {}};
    layer.child.reserve(layer_edges);
    std::vector<Totals> children;
    std::unordered_map<Totals, int32_t, HashTotals> numbers(2 * nodes.size());
    const bool is_last = i + 1 == slots.size();
    for (const Totals& node : nodes) {
      for (const Size& option : slot.options) {
        const auto child = advance(node, option, rest[i + 1], limits);
        if (!child) {
          layer.child.push_back(kDeadEnd);
          continue;
        }
        const auto [entry, is_new] = numbers.try_emplace(*child, std::ssize(children));
        if (is_new) children.push_back(*child);
        layer.child.push_back(entry->second);
      }
      // Each child will have edges of its own: stop before filling memory with them.
      if (!is_last &&
          edges + std::ssize(children) * std::ssize(slots[i + 1]->options) > kMaxEdges) {
        throw TooManyEdges();
      }
    }
    layers.push_back(std::move(layer));
    nodes = std::move(children);
  }
  return layers;
}

// The backward pass: sets the thresholds, cuts the edges that lead nowhere, and returns the
// probability of fitting from the root.
Probability FittingSubnets::weigh(std::vector<Layer>& layers) {
  // With nothing left to add, every total that survives is safe, so the last layer has one child.
  std::vector<Probability> below{Probability(1)};
  for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
    std::vector<Probability> here(layer->child.size() / layer->options);
    std::vector<Probability> weights(layer->options);
    layer->threshold.resize(layer->child.size());
    for (size_t node = 0; node < here.size(); ++node) {
      const size_t first = node * layer->options;
      for (int option = 0; option < layer->options; ++option) {
        int32_t& child = layer->child[first + option];
        weights[option] = child == kDeadEnd ? Probability() : below[child];
        if (weights[option].is_zero()) child = kDeadEnd;
      }
      here[node] = accumulate(weights, &layer->threshold[first]) / layer->options;
    }
    below = std::move(here);
  }
  return below[0];
}

double FittingSubnets::share() const {
  return empty() ? 0 : std::max(share_.value(), std::numeric_limits<double>::min());
}

void FittingSubnets::sample(uint64_t seed, int64_t count, Gene* subnets) const {
  Random random(seed);
  std::fill_n(subnets, count * genes_, Gene{0});
  for (Gene* subnet = subnets; subnet != subnets + count * genes_; subnet += genes_) {
    const auto drawn = std::ranges::upper_bound(graph_thresholds_, random.uniform());
    const Graph& graph = graphs_[drawn - graph_thresholds_.begin()];
    subnet[kWidthGene] = graph.width;
    subnet[kDepthGene] = graph.depth;
    int64_t node = 0;
    for (const Layer& layer : graph.layers) {
      const int64_t first = node * layer.options;
      const double uniform = random.uniform();
      // Counting has no branch to mispredict.
      int option = 0;
      for (int i = 0; i + 1 < layer.options; ++i) option += uniform >= layer.threshold[first + i];
      node = layer.child[first + option];
      subnet[layer.gene] = static_cast<Gene>(option);
    }
  }
}

std::vector<Gene> FittingSubnets::list(int64_t limit) const {
  std::vector<Gene> rows;
  for (const Graph& graph : graphs_) {
    std::vector<Gene> subnet(genes_);
    subnet[kWidthGene] = graph.width;
    subnet[kDepthGene] = graph.depth;
    const auto visit = [&](const auto& self, size_t level, int64_t node) -> void {
      if (std::ssize(rows) >= limit * genes_) return;
      if (level == graph.layers.size()) {
        rows.insert(rows.end(), subnet.begin(), subnet.end());
        return;
      }
      const Layer& layer = graph.layers[level];
      for (int option = 0; option < layer.options; ++option) {
        const int32_t child = layer.child[node * layer.options + option];
        if (child == kDeadEnd) continue;
        subnet[layer.gene] = static_cast<Gene>(option);
        self(self, level + 1, child);
      }
    };
    visit(visit, 0, 0);
  }
  return rows;
}

}  // namespace s4ext::space
