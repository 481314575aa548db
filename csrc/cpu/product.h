// The matrix product under every CPU kernel: a tile of sums held in registers while rows of the
// left operand meet panels of the right one (panels.h).
//
// Each sum runs over its inputs in order, whatever tile it falls in, which is why results do not
// depend on the batch. A tile can report its sums at several cuts along the way.
#pragma once

namespace s4ext::cpu {
namespace {

// The type that products read for tensors of type T.
#ifdef S4EXT_BF16_DOT
template <class T>
using Operand = T;
#else
template <class T>
using Operand = float;
#endif

template <class Op>
constexpr int kPair = 4 / sizeof(Op);

constexpr int kTileRows = 6;
constexpr int64_t kCacheLine = 64;

// Rows `ld` elements apart. Those from Arena::matrix are padded to whole tiles and vectors, so that
// products need no edge cases. Those of a caller's tensor are not.
template <class Element>
struct Matrix {
  Element* data;
  int64_t ld;

  Element* row(int64_t index) const { return data + index * ld; }
  Matrix from(int64_t first_row, int64_t first_column = 0) const {
    return {row(first_row) + first_column, ld};
  }
};

// The rows of a matrix that `indices` lists.
template <class Element>
struct Gathered {
  Matrix<Element> matrix;
  const int64_t* indices;

  Element* row(int64_t index) const { return matrix.row(indices[index]); }
};

template <class Op>
struct Panels {
  Op* data;
  int64_t ld;

  // The vector of outputs that starts at `column`, for the inputs of word `word`.
  Op* at(int64_t column, int64_t word = 0) const {
    const auto index = static_cast<uint64_t>(column);
    return data + index / kPanelWidth * ld + (word * kPanelWidth + index % kPanelWidth) * kPair<Op>;
  }
};

// Outputs [begin, end) of a product. `begin` is a multiple of kLanes.
struct Columns {
  int64_t begin, end;
};

template <class Op>
S4EXT_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
#ifdef S4EXT_BF16_DOT
  if constexpr (kPair<Op> == 2) return dot_pairs(sum, a, b);
#endif
  return fma((Floats)a, (Floats)b, sum);
}

S4EXT_INLINE Words broadcast_word(const void* from) {
  return (Words)splat(load_vector<float>(from));
}

// It may lie past the array's end: a prefetch never faults.
template <class Op>
S4EXT_INLINE const void* address_of(const Op* array, int64_t index) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array) + index * sizeof(Op));
}

// Into the second-level cache.
template <class Op>
S4EXT_INLINE void prefetch(const Op* array, int64_t index) {
  __builtin_prefetch(address_of(array, index), 0, 2);
}

template <class T>
S4EXT_INLINE void prefetch_tile_row(const T* row) {
  S4EXT_UNROLL
  for (int i = 0; i < kTileVectors * kLanes; i += kCacheLine / sizeof(T)) prefetch(row, i);
}

template <class Source>
S4EXT_INLINE void prefetch_rows(Source matrix, int64_t first, int64_t end, int64_t width) {
  constexpr int64_t kLine = kCacheLine / sizeof(*matrix.row(0));
  for (int64_t row = first; row < end; ++row) {
    for (int64_t column = 0; column < width; column += kLine) prefetch(matrix.row(row), column);
    prefetch(matrix.row(row), width - 1);
  }
}

// One row of a tile's sums. Lanes of the last vector from `last_lanes` on lie outside the slice,
// and hold anything.
template <int kVectors>
struct TileRow {
  Floats values[kVectors];
  int last_lanes;

  S4EXT_INLINE int lanes(int v) const { return v + 1 < kVectors ? kLanes : last_lanes; }

  template <class Function>
  S4EXT_INLINE void apply(const Function& function) {
    S4EXT_UNROLL
    for (Floats& value : values) value = function(value);
  }

  template <class T>
  S4EXT_INLINE void add(const T* from) {
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] += load(from + v * kLanes, lanes(v));
  }

  template <class T>
  S4EXT_INLINE void store_to(T* to) const {
    int v = 0;
#ifdef S4EXT_BF16_DOT
    if constexpr (std::is_same_v<T, Bf16>) {
      S4EXT_UNROLL
      for (; v + 1 < kVectors; v += 2) {
        store_pairs(to + v * kLanes, values[v], values[v + 1], kLanes + lanes(v + 1));
      }
    }
#endif
    S4EXT_UNROLL
    for (; v < kVectors; ++v) store(to + v * kLanes, values[v], lanes(v));
  }

  // Scratch rows are padded, so they take whole vectors.
  template <class T>
  S4EXT_INLINE void store_padded(T* to) {
    last_lanes = kLanes;
    store_to(to);
  }
};

// The input counts at which a product reports its sums: one, or any number in ascending order.
using OneCut = std::array<int64_t, 1>;
using Cuts = std::span<const int64_t>;

template <int kRows, int kVectors, class Op, class CutList, class Emit>
S4EXT_INLINE void multiply_tile(Matrix<Op> a, int64_t row, int64_t rows, const Panels<Op>& b,
                                int64_t column, const TileRow<kVectors>& start, CutList cuts,
                                int64_t upcoming, const Emit& emit) {
  constexpr int kStep = kPair<Op>;
  Floats sums[kRows][kVectors];
  const Op* weights[kVectors];
  S4EXT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    weights[v] = b.at(column + v * kLanes);
    S4EXT_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][v] = start.values[v];
  }
  if constexpr (requires { emit.expect(0, row, column); }) {
    for (size_t cut = 0; cut < cuts.size(); ++cut) {
      for (int64_t r = row; r < std::min(row + kRows, rows); ++r) emit.expect(cut, r, column);
    }
  }
  const Op* inputs = a.row(row);
  const auto add_word = S4EXT_VISITOR(Floats(&to)[kRows][kVectors], int64_t k, uint32_t mask) {
    prefetch(weights[0], upcoming + k * kPanelWidth);
    Words w[kVectors];
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      w[v] = load_vector<Words>(weights[v] + k * kPanelWidth) & mask;
    S4EXT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words x = broadcast_word(inputs + r * a.ld + k) & mask;
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) to[r][v] = multiply_add<Op>(to[r][v], x, w[v]);
    }
  };
  const auto report = S4EXT_VISITOR(const Floats(&from)[kRows][kVectors], size_t cut) {
    S4EXT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (!Emit::kTakesPadding && row + r >= rows) break;
      TileRow<kVectors> values = start;
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) values.values[v] = from[r][v];
      emit(cut, row + r, column, values);
    }
  };

  // An odd cut splits a pair of bf16. Both halves beyond it are masked, since either may be NaN.
  constexpr uint32_t kWholeWord = ~0u, kFirstOfPair = 0xffff;
  int64_t k = 0;
  for (size_t cut = 0; cut < cuts.size(); ++cut) {
    const int64_t whole_words_end = cuts[cut] / kStep * kStep;
#pragma GCC unroll 2
    for (; k < whole_words_end; k += kStep) add_word(sums, k, kWholeWord);
    const bool is_odd = kStep == 2 && k < cuts[cut];
    if constexpr (std::is_same_v<CutList, OneCut>) {
      if (is_odd) add_word(sums, k, kFirstOfPair);
      report(sums, cut);
    } else if (is_odd) [[unlikely]] {
      Floats partial[kRows][kVectors];
      S4EXT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        S4EXT_UNROLL
        for (int v = 0; v < kVectors; ++v) partial[r][v] = sums[r][v];
      }
      add_word(partial, k, kFirstOfPair);
      report(partial, cut);
    } else {
      report(sums, cut);
    }
  }
}

// All rows against one strip of columns, whose weights then stay in cache.
template <int kVectors, class Op, class Bias, class CutList, class Emit>
__attribute__((noinline)) void multiply_strip(const Matrix<Op>& a, int64_t rows,
                                              const Panels<Op>& b, Columns strip, const Bias* bias,
                                              CutList cuts, const Emit& emit) {
  TileRow<kVectors> start = {{}, lanes_within(strip.end - strip.begin - (kVectors - 1) * kLanes)};
  if (bias) start.add(bias + strip.begin);
  // Copies, which the compiler then knows that no store can change.
  const auto [own_a, own_b, own_emit] = std::tuple(a, b, emit);
  for (int64_t row = 0; row < rows; row += kTileRows) {
    // Each of the last tiles fetches one panel of the next strip, which would else wait on memory.
    constexpr int kPanels = ceil_div(kTileVectors * kLanes, kPanelWidth);
    const int64_t tiles_left = (rows - 1 - row) / kTileRows;
    const int64_t panel =
        tiles_left < kPanels ? ceil_div(kVectors * kLanes, kPanelWidth) + tiles_left : 0;
    const int64_t ahead = panel * own_b.ld;
    // One row is often all that is left: of a window's 49, or as the only query.
    if (row + 1 == rows) [[unlikely]] {
      return multiply_tile<1>(own_a, row, rows, own_b, strip.begin, start, cuts, ahead, own_emit);
    }
    const int64_t top = std::max<int64_t>(std::min(row, rows - kTileRows), 0);
    multiply_tile<kTileRows>(own_a, top, rows, own_b, strip.begin, start, cuts, ahead, own_emit);
  }
}

template <int kVectors, class... Arguments>
S4EXT_INLINE void with_strip_width(int64_t vectors, const Arguments&... arguments) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return with_strip_width<kVectors - 1>(vectors, arguments...);
  }
  multiply_strip<kVectors>(arguments...);
}

// The width of the next strip, with so many columns left. Strips are as even as can be, since a
// narrow one waits on its own sums.
S4EXT_INLINE int64_t strip_vectors(int64_t columns) {
  const int64_t left = ceil_div(columns, kLanes), strips = ceil_div(left, kTileVectors);
  return std::min<int64_t>(left, kTileVectors - (left <= strips * (kTileVectors - 1)));
}

// Calls emit(cut, row, column, tile_row) for all of bias + a b^T, at each cut. The last tile moves
// back rather than past the end, so a row may come twice. With fewer rows than a tile, `a` must be
// padded, and an emitter that sets kTakesPadding may get the padding too. One that reaches main
// memory has expect(cut, row, column), which is called a tile's work earlier so that it can
// prefetch.
template <class Op, class Bias, class CutList, class Emit>
S4EXT_INLINE void multiply(Matrix<Op> a, int64_t rows, Panels<Op> b, Columns columns,
                           const Bias* bias, CutList cuts, const Emit& emit) {
  for (int64_t column = columns.begin; column < columns.end;) {
    const int64_t vectors = strip_vectors(columns.end - column);
    const Columns strip = {column, std::min(columns.end, column + vectors * kLanes)};
    with_strip_width<kTileVectors>(vectors, a, rows, b, strip, bias, cuts, emit);
    column = strip.end;
  }
}

constexpr const float* kNoBias = nullptr;

// Stores in a scratch matrix, whose column 0 takes the product's column `first`.
template <class Element>
struct IntoScratch {
  static constexpr bool kTakesPadding = true;
  Matrix<Element> to;
  int64_t first = 0;

  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column, auto values) const {
    values.store_padded(to.row(row) + (column - first));
  }
};

struct InOrder {
  int64_t operator[](int64_t row) const { return row; }
};

// Stores each cut in its output, from row `first_row` on, with the residual added if there is one.
// Row r of the product belongs to row `places[r]` of both.
template <class T, class Places = InOrder>
struct IntoOutputs {
  static constexpr bool kTakesPadding = false;
  const Cut* cuts;
  int64_t first_row, width;
  Matrix<const T> residual;
  Places places = {};

  S4EXT_INLINE void expect(size_t cut, int64_t row, int64_t column) const {
    row = places[row];
    if (residual.data && cut == 0) prefetch_tile_row(residual.row(row) + column);
    prefetch_tile_row(static_cast<T*>(cuts[cut].out) + (first_row + row) * width + column);
  }

  S4EXT_INLINE void operator()(size_t cut, int64_t row, int64_t column, auto values) const {
    row = places[row];
    if (residual.data) values.add(residual.row(row) + column);
    values.store_to(static_cast<T*>(cuts[cut].out) + (first_row + row) * width + column);
  }
};

}  // namespace
}  // namespace s4ext::cpu
