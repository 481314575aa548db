// The product a^T b of two padded matrices, which sums over their rows: a weight's gradient.
// A tile takes neighbouring columns of both, so fp32 needs no packing. bf16 pairs up the rows.
#pragma once

namespace s4ext::cpu {
namespace {

// A run of a's columns that stays in the second-level cache while all of b passes.
constexpr int64_t kOuterBlock = 32 * kTileRows;

// Each of the `words` rows of `a` and `b` has one word for a column.
template <int kVectors>
__attribute__((noinline)) void add_outer_strip(Operands a, Operands b, int64_t words, Columns of_a,
                                               Columns of_b, Scratch to) {
  const int last_lanes = lanes_within(of_b.end - of_b.begin - (kVectors - 1) * kLanes);
  for (int64_t top = of_a.begin; top < of_a.end; top += kTileRows) {
    Floats sums[kTileRows][kVectors] = {};
    S4EXT_UNROLL
    for (int r = 0; r < kTileRows; ++r) prefetch_tile_row(to.row(top + r) + of_b.begin);
    const Op *left = a.data + top * kPair<Op>, *right = b.data + of_b.begin * kPair<Op>;
#pragma GCC unroll 2
    for (int64_t word = 0; word < words; ++word, left += a.ld, right += b.ld) {
      Words vectors[kVectors];
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        vectors[v] = load_vector<Words>(right + v * kLanes * kPair<Op>);
      }
      S4EXT_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Words factor = broadcast_word(left + r * kPair<Op>);
        S4EXT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = multiply_add<Op>(sums[r][v], factor, vectors[v]);
        }
      }
    }
    S4EXT_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      if (top + r >= of_a.end) break;
      TileRow<kVectors> values = {{}, kLanes};
      S4EXT_UNROLL
      for (int v = 0; v < kVectors; ++v) values.values[v] = sums[r][v];
      values.values[kVectors - 1] = first_lanes(sums[r][kVectors - 1], last_lanes, 0);
      values.add(to.row(top + r) + of_b.begin);
      values.store_to(to.row(top + r) + of_b.begin);
    }
  }
}

template <int kVectors, class... Arguments>
S4EXT_INLINE void with_outer_width(int64_t vectors, const Arguments&... arguments) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return with_outer_width<kVectors - 1>(vectors, arguments...);
  }
  add_outer_strip<kVectors>(arguments...);
}

// A worker's room for matrices of up to so many rows and columns.
class Outer {
 public:
  Outer(Arena& arena, int64_t rows, int64_t columns)
      : left_(room(arena, rows, columns)), right_(room(arena, rows, columns)) {}

  // to[i][j] += the sum over `rows` of a[row][i] b[row][j], and a_sums[i] += that of a[row][i].
  void add(Operands a, int64_t a_columns, Operands b, int64_t b_columns, int64_t rows, Scratch to,
           float* a_sums = nullptr) const {
    const int64_t words = ceil_div(rows, kPair<Op>);
    a = paired(a, rows, a_columns, left_), b = paired(b, rows, b_columns, right_);
    for (int64_t i = 0; i < a_columns; i += kOuterBlock) {
      const Columns of_a = {i, std::min(a_columns, i + kOuterBlock)};
      for (int64_t j = 0; j < b_columns;) {
        const int64_t vectors = strip_vectors(b_columns - j);
        const Columns of_b = {j, std::min(b_columns, j + vectors * kLanes)};
        with_outer_width<kTileVectors>(vectors, a, b, words, of_a, of_b, to);
        j = of_b.end;
      }
    }
    if (a_sums) add_column_sums(a, words, a_columns, a_sums);
  }

 private:
  static Op* room(Arena& arena, int64_t rows, int64_t columns) {
    return kPair<Op> == 2 ? arena.matrix<Op>(ceil_div(rows, 2), 2 * columns).data : nullptr;
  }

#ifdef S4EXT_BF16_DOT
  static Operands paired(Operands from, int64_t rows, int64_t columns, Op* room) {
    const Operands to = Arena(room).matrix<Op>(0, 2 * columns);
    for (int64_t row = 0; row < rows; row += 2) {
      Op* out = to.row(row / 2);
      for (int64_t column = 0; column < columns; column += 2 * kLanes) {
        const auto first = load_vector<Words>(from.row(row) + column);
        const auto second =
            row + 1 < rows ? load_vector<Words>(from.row(row + 1) + column) : Words{};
        store_vector(out + 2 * column, zip_halves<0>(first, second));
        if (column + kLanes >= columns) break;
        store_vector(out + 2 * (column + kLanes), zip_halves<kLanes>(first, second));
      }
    }
    return to;
  }
#else
  static Operands paired(Operands from, int64_t, int64_t, Op*) { return from; }
#endif

  static void add_column_sums(Operands from, int64_t words, int64_t columns, float* to) {
    constexpr int kChains = 4;
    const Words ones = Words{} + (kPair<Op> == 2 ? 0x3f803f80 : 0x3f800000);
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats sums[kChains] = {};
      for (int64_t word = 0; word < words; word += kChains) {
        S4EXT_UNROLL
        for (int i = 0; i < kChains; ++i) {
          if (word + i >= words) break;
          const auto values = load_vector<Words>(from.row(word + i) + column * kPair<Op>);
          sums[i] = multiply_add<Op>(sums[i], values, ones);
        }
      }
      const Floats total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      store(to + column, load(to + column, kLanes) + total, kLanes);
    }
  }

  Op *left_, *right_;
};

}  // namespace
}  // namespace s4ext::cpu
