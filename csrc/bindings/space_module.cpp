// The enumerator, for Python. Every argument is checked here; csrc/space trusts its input.
#include "bindings/space_module.h"

#include <pybind11/functional.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "space/best_move.h"
#include "space/cheapest.h"
#include "space/fitting.h"
#include "space/size_table.h"

namespace s4ext::bindings {
namespace {

using namespace space;

// The least and the most of each cost.
using LimitValues = std::vector<std::pair<int64_t, int64_t>>;

// Listing subnets recurses once for each gene.
constexpr int64_t kMaxGenes = 8192;
constexpr int64_t kMaxPicks = 100'000;
constexpr double kMaxLoss = 1e100;
constexpr int64_t kMaxRowBytes = int64_t{1} << 32;

// Objects arrive by their holders, which pybind11 checks: a bare `__new__` leaves one unbuilt.
template <class T>
T& held(const std::shared_ptr<T>& holder) {
  require(holder != nullptr, "expected an object, not None");
  return *holder;
}

Size read_size(const int64_t* values, int64_t costs) {
  Size size{};
  std::copy_n(values, costs, size.begin());
  for (const int64_t value : size) require(value >= 0, "a size is negative");
  return size;
}

std::shared_ptr<Shape> make_shape(const Array<int64_t>& fixed,
                                  const std::vector<Array<int64_t>>& slots) {
  require(fixed.ndim() == 1 && fixed.size() <= kMaxCosts, "fixed must hold at most 4 costs");
  require(std::ssize(slots) <= kMaxGenes, "a shape has at most ", kMaxGenes, " slots");
  const int64_t costs = fixed.size();
  auto shape = std::make_shared<Shape>(Shape{read_size(fixed.data(), costs), {}});
  Size room;
  room.fill(kMaxSize);
  const auto take = [&](const Size& size) {
    if (!at_most(size, room)) throw std::overflow_error("a subnet's size passes 2^61");
    room = minus(room, size);
  };
  take(shape->fixed);
  for (const Array<int64_t>& options : slots) {
    require(options.ndim() == 2 && options.shape(1) == costs, "a slot must be [options, costs]");
    require(options.shape(0) >= 1 && options.shape(0) <= kMaxChoices,
            "a slot has 1 to 255 options");
    Slot& slot = shape->slots.emplace_back();
    for (int64_t option = 0; option < options.shape(0); ++option) {
      slot.push_back(read_size(options.data() + option * costs, costs));
    }
    take(range_of(slot).high);
  }
  return shape;
}

std::shared_ptr<SizeTable> make_table(const std::vector<int>& choices, int network_genes,
                                      const std::vector<std::shared_ptr<Shape>>& shapes,
                                      const std::vector<std::vector<int>>& slot_genes) {
  const int64_t genes = std::ssize(choices);
  require(genes >= 1 && genes <= kMaxGenes, "a subnet has 1 to ", kMaxGenes, " genes");
  for (const int n : choices) require(n >= 1 && n <= kMaxChoices, "a gene has 1 to 255 choices");
  require(network_genes >= 0 && network_genes <= genes, "the network's genes must be among all");
  double combinations = 1;
  for (int gene = 0; gene < network_genes; ++gene) combinations *= choices[gene];
  require(combinations == shapes.size() && slot_genes.size() == shapes.size(),
          "each combination of the network's genes needs a shape, and the genes of its slots");
  for (size_t index = 0; index < shapes.size(); ++index) {
    const std::vector<Slot>& slots = held(shapes[index]).slots;
    require(slot_genes[index].size() == slots.size(), "each slot needs a gene");
    for (size_t i = 0; i < slots.size(); ++i) {
      const int gene = slot_genes[index][i];
      require(gene >= network_genes && gene < genes && choices[gene] == std::ssize(slots[i]),
              "a slot needs a gene with as many choices as it has options");
    }
  }
  return std::make_shared<SizeTable>(SizeTable{choices, network_genes, shapes, slot_genes});
}

Limits read_limits(const LimitValues& values) {
  require(values.size() <= kMaxCosts, "there are at most 4 limits");
  Limits limits;
  limits.high.fill(kMaxSize);
  for (size_t k = 0; k < values.size(); ++k) {
    const auto [low, high] = values[k];
    require(0 <= low && low <= high && high <= kMaxSize, "limits must ascend, from 0 to 2^61");
    limits.low[k] = low;
    limits.high[k] = high;
  }
  return limits;
}

double share(const std::shared_ptr<Shape>& holder, const LimitValues& values) {
  const Shape& shape = held(holder);
  const Limits limits = read_limits(values);
  py::gil_scoped_release unlocked;
  int64_t room = kMaxTotals;
  return as_share(Chances(shape, limits, room).after(0, Size{}));
}

std::vector<std::pair<double, std::vector<int>>> picks(const std::shared_ptr<Shape>& holder,
                                                       const Losses& losses,
                                                       const LimitValues& values, int64_t count) {
  const Shape& shape = held(holder);
  const Limits limits = read_limits(values);
  require(count >= 1 && count <= kMaxPicks, "the count is from 1 to ", kMaxPicks);
  require(losses.size() == shape.slots.size(), "each slot needs losses");
  for (size_t i = 0; i < losses.size(); ++i) {
    require(losses[i].size() == shape.slots[i].size(), "each option needs a loss");
    for (const double loss : losses[i]) {
      require(std::abs(loss) <= kMaxLoss || loss == INFINITY, "a loss is finite or infinity");
    }
  }
  py::gil_scoped_release unlocked;
  std::vector<std::pair<double, std::vector<int>>> result;
  for (Pick& pick : cheapest(shape, losses, limits, count)) {
    result.emplace_back(pick.loss, std::move(pick.options));
  }
  return result;
}

// A `Shape` is solved here. Any other table is asked, by its own method `cheapest`.
MoveGroup read_group(const py::object& table, Shifts shared, std::vector<std::vector<Shifts>> slots,
                     const LimitValues& values) {
  std::vector<size_t> options;
  for (const auto& slot : slots) options.push_back(slot.size());
  if (py::isinstance<Shape>(table)) {
    const auto shape = table.cast<std::shared_ptr<Shape>>();
    require(std::ranges::equal(held(shape).slots, options, {}, &Slot::size),
            "each option needs its shifts");
    const auto solve = [shape, limits = read_limits(values)](const Losses& losses, int64_t count) {
      py::gil_scoped_release unlocked;
      return cheapest(*shape, losses, limits, count);
    };
    return {std::move(shared), std::move(slots), solve};
  }
  const auto ask = [table, values, options](const Losses& losses, int64_t count) {
    std::vector<Pick> found;
    for (const py::handle each : table.attr("cheapest")(losses, values, count)) {
      const auto [loss, taken] = each.cast<std::pair<double, std::vector<int>>>();
      require(std::isfinite(loss) && std::ranges::equal(taken, options, std::less<size_t>{}),
              "a pick has a finite loss, and an option of each slot");
      found.push_back({loss, taken});
    }
    return found;
  };
  return {std::move(shared), std::move(slots), ask};
}

std::vector<std::optional<Direction>> best_moves(
    const std::vector<std::tuple<py::object, Shifts, std::vector<std::vector<Shifts>>>>& given,
    const Array<double>& gradients, const LimitValues& values,
    const std::function<bool(const Direction&)>& is_allowed) {
  require(gradients.ndim() == 2, "gradients must be [gradients, axes]");
  require(is_allowed != nullptr, "expected a function, not None");
  const int64_t axes = gradients.shape(1);
  const auto check = [&](const Shifts& shifts) {
    for (const auto& [axis, step] : shifts) {
      require(axis >= 0 && axis < axes && (step == 1 || step == -1), "a shift is (axis, 1 or -1)");
    }
  };
  std::vector<MoveGroup> groups;
  for (const auto& [table, shared, slots] : given) {
    check(shared);
    for (const auto& slot : slots) std::ranges::for_each(slot, check);
    groups.push_back(read_group(table, shared, slots, values));
  }
  std::vector<std::optional<Direction>> moves;
  for (int64_t row = 0; row < gradients.shape(0); ++row) {
    const std::vector gains(gradients.data() + row * axes, gradients.data() + (row + 1) * axes);
    for (const double gain : gains) require(std::abs(gain) <= 1, "a gain is from -1 to 1");
    moves.push_back(best_move(groups, gains, is_allowed));
  }
  return moves;
}

void check_rows(int64_t rows, int64_t genes) {
  require(rows >= 0 && rows <= kMaxRowBytes / genes, "the subnets must take 0 to 4 GiB");
}

Array<int64_t> count(const std::shared_ptr<SizeTable>& holder, const Array<Gene>& subnets,
                     int cost) {
  const SizeTable& table = held(holder);
  require(cost >= 0 && cost < kMaxCosts, "the cost is from 0 to 3");
  const int64_t genes = table.genes();
  require(subnets.ndim() == 2 && subnets.shape(1) == genes, "subnets must be [subnets, genes]");
  const int64_t rows = subnets.shape(0);
  Array<int64_t> result(rows);
  int64_t* sizes = result.mutable_data();
  const Gene* source = subnets.data();
  {
    py::gil_scoped_release unlocked;
    // Checked in a private copy, since another thread may write to the array meanwhile.
    constexpr int64_t kChunk = 256;
    std::vector<Gene> bounds, chunk;
    for (int64_t row = 0; row < std::min(rows, kChunk); ++row) {
      bounds.insert(bounds.end(), table.choices.begin(), table.choices.end());
    }
    for (int64_t first = 0; first < rows; first += kChunk) {
      const int64_t length = std::min(kChunk, rows - first);
      chunk.assign(source + first * genes, source + (first + length) * genes);
      Gene invalid = 0;
      for (size_t i = 0; i < chunk.size(); ++i) invalid |= chunk[i] >= bounds[i];
      require(!invalid, "a gene is past its last choice");
      table.count(chunk.data(), cost, {sizes + first, static_cast<size_t>(length)});
    }
  }
  return result;
}

std::shared_ptr<FittingSubnets> within(const std::shared_ptr<SizeTable>& holder,
                                       const LimitValues& values) {
  const SizeTable& table = held(holder);
  const Limits limits = read_limits(values);
  py::gil_scoped_release unlocked;
  return std::make_shared<FittingSubnets>(table, limits);
}

Array<Gene> sample(const std::shared_ptr<FittingSubnets>& holder, int64_t rows, uint64_t seed) {
  FittingSubnets& fitting = held(holder);
  require(!fitting.empty(), "no subnet fits");
  check_rows(rows, fitting.genes());
  Array<Gene> subnets({rows, fitting.genes()});
  Gene* target = subnets.mutable_data();
  {
    py::gil_scoped_release unlocked;
    fitting.sample(seed, rows, target);
  }
  return subnets;
}

Array<Gene> first(const std::shared_ptr<FittingSubnets>& holder, int64_t limit) {
  const FittingSubnets& fitting = held(holder);
  check_rows(limit, fitting.genes());
  std::vector<Gene> rows;
  {
    py::gil_scoped_release unlocked;
    rows = fitting.list(limit);
  }
  return Array<Gene>({std::ssize(rows) / fitting.genes(), fitting.genes()}, rows.data());
}

}  // namespace
}  // namespace s4ext::bindings

PYBIND11_MODULE(_space, m) {
  using namespace s4ext::bindings;
  using namespace py::literals;
  m.doc() = "Counts, exact shares, exact draws, the cheapest subnets and the best move of a space.";
  m.attr("MAX_SIZE") = kMaxSize;
  m.attr("MAX_COSTS") = kMaxCosts;
  m.attr("MAX_CHOICES") = kMaxChoices;
  m.attr("MAX_GENES") = kMaxGenes;
  m.attr("MAX_PICKS") = kMaxPicks;
  m.attr("MAX_LOSS") = kMaxLoss;
  m.attr("MAX_ROW_BYTES") = kMaxRowBytes;
  m.attr("MAX_REFUSALS") = kMaxRefusals;
  py::register_local_exception<TooManyRefusals>(m, "TooManyRefusals", PyExc_ValueError);
  py::register_local_exception<TooManyTotals>(m, "TooManyTotals", PyExc_ValueError);

  py::class_<Shape, std::shared_ptr<Shape>>(m, "Shape", py::is_final())
      .def("share", &share, "limits"_a)
      .def("cheapest", &picks, "losses"_a, "limits"_a, "count"_a);
  py::class_<SizeTable, std::shared_ptr<SizeTable>>(m, "SizeTable", py::is_final())
      .def("count", &count, "subnets"_a, "cost"_a)
      .def("within", &within, "limits"_a);
  py::class_<FittingSubnets, std::shared_ptr<FittingSubnets>>(m, "FittingSubnets", py::is_final())
      .def("empty", [](const std::shared_ptr<FittingSubnets>& self) { return held(self).empty(); })
      .def("sample", &sample, "count"_a, "seed"_a)
      .def("first", &first, "limit"_a);
  m.def("shape", &make_shape, "fixed"_a, "slots"_a);
  m.def("size_table", &make_table, "choices"_a, "network_genes"_a, "shapes"_a, "slot_genes"_a);
  m.def("best_moves", &best_moves, "groups"_a, "gradients"_a, "limits"_a, "is_allowed"_a);
  bind_plan(m);
}
