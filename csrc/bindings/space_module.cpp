// The enumerator, for Python. Every argument is checked here; csrc/space trusts its input.
#include "bindings/space_module.h"

#include <algorithm>
#include <array>
#include <memory>

#include "space/fitting.h"
#include "space/legality.h"
#include "space/size_table.h"

namespace s4ext::bindings {
namespace {

using namespace space;

using LimitValues = std::array<int64_t, 3>;

// Listing subnets recurses once for each gene.
constexpr int64_t kMaxGenes = 4098;
constexpr int64_t kMaxRowBytes = int64_t{1} << 32;

// Objects arrive by their holders, which pybind11 checks: a bare `__new__` leaves one unbuilt.
template <class T>
const T& held(const std::shared_ptr<T>& holder) {
  require(holder != nullptr, "expected an object, not None");
  return *holder;
}

Size read_size(const int64_t* values) {
  Size size;
  std::copy_n(values, kMeasures, size.begin());
  for (const int64_t value : size) require(value >= 0, "a size is negative");
  return size;
}

void check_total(const Shape& shape) {
  for (int measure = 0; measure < kMeasures; ++measure) {
    int64_t room = kMaxSize;
    const auto take = [&](int64_t size) {
      if (size > room) throw std::overflow_error("a subnet's size passes 2^61");
      room -= size;
    };
    take(shape.fixed[measure]);
    for (const Slot& slot : shape.slots) {
      take(std::ranges::max(slot.options, {}, [=](const Size& s) { return s[measure]; })[measure]);
    }
  }
}

std::shared_ptr<SizeTable> make_table(const std::vector<int>& choices, const Array<bool>& used,
                                      const Array<int64_t>& fixed, const Array<int64_t>& options) {
  const int64_t genes = std::ssize(choices);
  require(genes > kFirstBlockGene && genes <= kMaxGenes, "a subnet has 3 to 4098 genes");
  for (const int n : choices) require(n >= 1 && n <= kMaxChoices, "a gene has 1 to 255 choices");
  const int widths = choices[kWidthGene], depths = choices[kDepthGene];
  const int most = *std::max_element(choices.begin() + kFirstBlockGene, choices.end());
  require(has_shape(used, {depths, genes}), "used must be [depths, genes]");
  require(has_shape(fixed, {widths, depths, kMeasures}), "fixed must be [widths, depths, 3]");
  require(has_shape(options, {widths, depths, genes, most, kMeasures}),
          "options must be [widths, depths, genes, most choices of a block, 3]");

  auto table = std::make_shared<SizeTable>(SizeTable{choices, {}});
  for (int width = 0; width < widths; ++width) {
    for (int depth = 0; depth < depths; ++depth) {
      Shape shape{Gene(width), Gene(depth), read_size(fixed.data(width, depth)), {}};
      for (int gene = kFirstBlockGene; gene < genes; ++gene) {
        if (!used.at(depth, gene)) continue;
        Slot& slot = shape.slots.emplace_back(Slot{gene, {}});
        for (int option = 0; option < choices[gene]; ++option) {
          slot.options.push_back(read_size(options.data(width, depth, gene, option)));
        }
      }
      require(!shape.slots.empty(), "every depth needs a block");
      check_total(shape);
      table->shapes.push_back(std::move(shape));
    }
  }
  return table;
}

Limits read_limits(const LimitValues& values) {
  for (const int64_t value : values) {
    require(value >= 0 && value <= kMaxSize, "a limit is between 0 and 2^61");
  }
  return {values[0], values[1], values[2]};
}

void check_rows(int64_t rows, int64_t genes) {
  require(rows >= 0 && rows <= kMaxRowBytes / genes, "the subnets must take 0 to 4 GiB");
}

Array<int64_t> count(const std::shared_ptr<SizeTable>& holder, const Array<Gene>& subnets,
                     int measure) {
  const SizeTable& table = held(holder);
  require(measure >= 0 && measure < kMeasures, "the measure is 0, 1 or 2");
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
      table.count(chunk.data(), Measure(measure), {sizes + first, static_cast<size_t>(length)});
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
  const FittingSubnets& fitting = held(holder);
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

std::vector<int64_t> legal(const std::vector<std::shared_ptr<SizeTable>>& tables, int rule,
                           const LimitValues& values) {
  require(rule >= 0 && rule <= static_cast<int>(Rule::kLargest), "the rule is 0, 1 or 2");
  const Limits limits = read_limits(values);
  std::vector<const SizeTable*> spaces;
  for (const auto& table : tables) spaces.push_back(&held(table));
  py::gil_scoped_release unlocked;
  return legal_spaces(spaces, Rule(rule), limits);
}

}  // namespace
}  // namespace s4ext::bindings

PYBIND11_MODULE(_space, m) {
  using namespace s4ext::bindings;
  using namespace py::literals;
  m.doc() = "Counts, exact shares and exact draws of subnets.";
  m.attr("MAX_SIZE") = kMaxSize;
  m.attr("MAX_EDGES") = kMaxEdges;
  m.attr("MAX_ROW_BYTES") = kMaxRowBytes;
  py::register_local_exception<TooManyEdges>(m, "TooManyEdges", PyExc_ValueError);

  py::class_<SizeTable, std::shared_ptr<SizeTable>>(m, "SizeTable", py::is_final())
      .def("count", &count, "subnets"_a, "measure"_a)
      .def("within", &within, "limits"_a);
  py::class_<FittingSubnets, std::shared_ptr<FittingSubnets>>(m, "FittingSubnets", py::is_final())
      .def("share", [](const std::shared_ptr<FittingSubnets>& self) { return held(self).share(); })
      .def("sample", &sample, "count"_a, "seed"_a)
      .def("first", &first, "limit"_a);
  m.def("size_table", &make_table, "choices"_a, "used"_a, "fixed"_a, "options"_a);
  m.def("legal_spaces", &legal, "tables"_a, "rule"_a, "limits"_a);
  bind_plan(m);
}
