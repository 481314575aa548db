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
constexpr int kTileColumns = kTileVectors * kLanes;

// Scratch rows. They are padded to whole tiles and vectors, so that products need no edge cases.
template <class Element>
struct Matrix {
  Element* data;
  int64_t ld;

  Element* row(int64_t index) const { return data + index * ld; }
  Matrix from(int64_t first_row, int64_t first_column = 0) const {
    return {row(first_row) + first_column, ld};
  }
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

template <int kVectors, class Op, class Emit>
S4EXT_INLINE void multiply_tile(Matrix<Op> a, int64_t row, int64_t rows, const Panels<Op>& b,
                                int64_t column, int64_t end, const Floats (&start)[kVectors],
                                std::span<const int64_t> cuts, const Emit& emit) {
  constexpr int kStep = kPair<Op>;
  Floats sums[kTileRows][kVectors];
  const Op* weights[kVectors];
  S4EXT_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    weights[v] = b.at(column + v * kLanes);
    S4EXT_UNROLL
    for (int r = 0; r < kTileRows; ++r) sums[r][v] = start[v];
  }
  const Op* inputs = a.row(row);
  const int last_lanes = lanes_within(end - column - (kVectors - 1) * kLanes);

  int64_t k = 0;
  for (size_t cut = 0; cut < cuts.size(); ++cut) {
    const int64_t size = cuts[cut];
    for (; k + kStep <= size; k += kStep) {
      Words w[kVectors];
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) w[v] = load_vector<Words>(weights[v] + k * kPanelWidth);
      S4EXT_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Words x = broadcast_word(inputs + r * a.ld + k);
        S4EXT_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add<Op>(sums[r][v], x, w[v]);
      }
    }
    S4EXT_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      if (row + r >= rows) break;
      Floats values[kVectors];
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = sums[r][v];
      if (kStep == 2 && k < size) [[unlikely]] {
        // An odd cut splits a pair. Both halves beyond it are masked: either may be NaN.
        const Words x = broadcast_word(inputs + r * a.ld + k) & 0xffff;
        S4EXT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Words w = load_vector<Words>(weights[v] + k * kPanelWidth) & 0xffff;
          values[v] = multiply_add<Op>(values[v], x, w);
        }
      }
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        emit(cut, row + r, column + v * kLanes, values[v], v + 1 < kVectors ? kLanes : last_lanes);
      }
    }
  }
}

// All rows against one strip of columns, whose weights then stay in cache.
template <int kVectors, class Op, class Bias, class Emit>
__attribute__((noinline)) void multiply_strip(Matrix<Op> a, int64_t rows, Panels<Op> b,
                                              int64_t column, int64_t end, const Bias* bias,
                                              std::span<const int64_t> cuts, const Emit emit) {
  if constexpr (kVectors > 1) {
    if (end - column <= (kVectors - 1) * kLanes) {
      return multiply_strip<kVectors - 1>(a, rows, b, column, end, bias, cuts, emit);
    }
  }
  Floats start[kVectors] = {};
  for (int v = 0; v < kVectors && bias; ++v) {
    start[v] = load(bias + column + v * kLanes, lanes_within(end - column - v * kLanes));
  }
  for (int64_t row = 0; row < rows; row += kTileRows) {
    multiply_tile<kVectors>(a, row, rows, b, column, end, start, cuts, emit);
  }
}

// Calls emit(cut, row, column, sums, lanes) for every vector of bias + a b^T at each of the
// ascending input counts `cuts`. Lanes from `lanes` on are outside the slice and hold anything.
template <class Op, class Bias, class Emit>
void multiply(Matrix<Op> a, int64_t rows, Panels<Op> b, Columns columns, const Bias* bias,
              std::span<const int64_t> cuts, const Emit& emit) {
  for (int64_t column = columns.begin, width = 0; column < columns.end; column += width) {
    // A last strip of one vector would wait on its own sums: take one from the strip before it.
    const bool leaves_one = ceil_div(columns.end - column, kLanes) == kTileVectors + 1;
    width = kTileColumns - (kTileVectors > 2 && leaves_one ? kLanes : 0);
    multiply_strip<kTileVectors>(a, rows, b, column, std::min(columns.end, column + width), bias,
                                 cuts, emit);
  }
}

template <class Op, class Bias, class Emit>
void multiply(Matrix<Op> a, int64_t rows, Panels<Op> b, Columns columns, const Bias* bias,
              int64_t inputs, const Emit& emit) {
  multiply(a, rows, b, columns, bias, std::span<const int64_t>(&inputs, 1), emit);
}

constexpr const float* kNoBias = nullptr;

// Stores whole vectors in a scratch matrix, whose column 0 takes the product's column `first`.
template <class Element>
struct IntoScratch {
  Matrix<Element> to;
  int64_t first = 0;

  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column, Floats v, int) const {
    store(to.row(row) + (column - first), v, kLanes);
  }
};

// Stores each cut in its output, from row `first_row` on, with the residual added if there is one.
template <class T>
struct IntoOutputs {
  const Cut* cuts;
  int64_t first_row, width;
  Matrix<const T> residual;

  S4EXT_INLINE void operator()(size_t cut, int64_t row, int64_t column, Floats v, int lanes) const {
    if (residual.data) v += load(residual.row(row) + column, lanes);
    store(static_cast<T*>(cuts[cut].out) + (first_row + row) * width + column, v, lanes);
  }
};

}  // namespace
}  // namespace s4ext::cpu
