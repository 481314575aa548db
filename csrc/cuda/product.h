// A warp's sums of a product, from the bias to the stored result.
//
// Every 16-bit product builds a sum the same way: it starts at the bias and takes the inputs 16 at
// a time, in order, with zeros after the last. So the choice of kernel or tile never changes a bit.
#pragma once

#include "cuda/tiling.h"
#include "kernels.h"

namespace s4ext::cuda {

// A swizzled tile, and the input that its first column holds.
template <int Depth>
struct Operand {
  using Layout = Swizzled<Depth>;
  Shared tile;
  int first;
};

template <class Tiles>
struct Bias {
  Vector group[Tiles::kGroups];

  // For the tile that starts at output `first` of `outputs`.
  S4EXT_DEVICE Bias(const Element* bias, int first, int outputs) {
#pragma unroll
    for (int g = 0; g < Tiles::kGroups; ++g) {
      const int column = first + Tiles::vector_column(g);
      group[g] = bias ? load_partial(bias + column, outputs - column) : Vector{};
    }
  }
};

template <class Type, class Tiles>
class Sums {
 public:
  static constexpr int kDown = Tiles::kSquaresDown, kAcross = Tiles::kSquaresAcross;

  // The squares of one group; a narrow group uses only the first.
  struct Group {
    Square square[2];
  };

  S4EXT_DEVICE explicit Sums(const Bias<Tiles>& bias) {
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
      const Vector& vector = bias.group[n / 2];
      const bool second = Tiles::in_lower_half(n);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint32_t word = second ? vector.word[2 + j] : vector.word[j];
#pragma unroll
        for (int m = 0; m < kDown; ++m) {
          float (&tile)[4] = groups_[m][n / 2].square[n % 2].tile[j];
          tile[0] = tile[2] = Type::widen(Element(word));
          tile[1] = tile[3] = Type::widen_high(word);
        }
      }
    }
  }

  // Adds `Count` inputs, starting at `input`.
  template <int Count, class X, class W>
  S4EXT_DEVICE void add(X x, W w, int input) {
#pragma unroll
    for (int k = 0; k < Count; k += kStep) {
      Fragment left[kDown];
#pragma unroll
      for (int m = 0; m < kDown; ++m) left[m] = load_inputs(x, m, input + k);
#pragma unroll
      for (int n = 0; n < kAcross; ++n) {
        const Fragment right = load_weights(w, n, input + k);
#pragma unroll
        for (int m = 0; m < kDown; ++m) {
          groups_[m][n / 2].square[n % 2].template add_product<Type>(left[m], right);
        }
      }
    }
  }

  S4EXT_DEVICE const Group& group(int m, int g) const { return groups_[m][g]; }

  // A copy of a group with `count` < 16 more inputs added. Both operands are masked, because
  // either may hold NaN beyond them.
  template <class X, class W>
  S4EXT_DEVICE Group group_with(int m, int g, X x, W w, int input, int count) const {
    Group copy = groups_[m][g];
    if (count == 0) return copy;
    const uint32_t low = pair_mask(count), high = pair_mask(count - 8);
    const Fragment left = masked(load_inputs(x, m, input), low, low, high, high);
#pragma unroll
    for (int n = 2 * g; n < 2 * g + (Tiles::is_wide(g) ? 2 : 1); ++n) {
      const Fragment right = masked(load_weights(w, n, input), low, high, low, high);
      copy.square[n % 2].template add_product<Type>(left, right);
    }
    return copy;
  }

  // The lane's vector for square n of its group. The whole warp must call this.
  static S4EXT_DEVICE void gather(const Group& group, int n, float (&values)[kVector]) {
    if (Tiles::is_wide(n / 2)) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        values[i] = group.square[i / 4].tile[i / 2 % 2][n % 2 * 2 + i % 2];
      }
      return;
    }
    // Two lanes that hold four outputs of two rows trade, to hold eight outputs of one.
    const bool lower = Tiles::in_lower_half(n);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float upper_sum = group.square[0].tile[i / 2][i % 2];
      const float lower_sum = group.square[0].tile[i / 2][2 + i % 2];
      const float traded = shuffle_xor(lower ? upper_sum : lower_sum, 1);
      values[i] = lower ? traded : upper_sum;
      values[4 + i] = lower ? lower_sum : traded;
    }
  }

 private:
  template <class X>
  static S4EXT_DEVICE Fragment load_inputs(X x, int m, int input) {
    return load_left<typename X::Layout>(x.tile, Tiles::warp_row() + m * kStep, input - x.first);
  }

  template <class W>
  static S4EXT_DEVICE Fragment load_weights(W w, int n, int input) {
    return load_right<typename W::Layout>(w.tile, Tiles::square_column(n), input - w.first);
  }

  // Keeps those of the lane's two inputs that are among the first `count` of eight.
  static S4EXT_DEVICE uint32_t pair_mask(int count) {
    const int kept = count - 2 * int(quad_member());
    return kept >= 2 ? 0xffffffffu : kept == 1 ? 0xffffu : 0u;
  }

  static S4EXT_DEVICE Fragment masked(Fragment f, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    return {{f.word[0] & a, f.word[1] & b, f.word[2] & c, f.word[3] & d}};
  }

  Group groups_[kDown][Tiles::kGroups];
};

template <class Tiles>
int64_t count_tiles(const Epilogue& shape) {
  return ceil_div(shape.rows, Tiles::kRows) * ceil_div(shape.columns, Tiles::kColumns);
}

// Finishes and stores the tile at (first_row, first_column). A `Plain` epilogue is known to have
// no GELU, no fp32 output and no residual that repeats.
template <class Type, class Tiles, bool Plain>
struct TileWriter {
  const Epilogue& epilogue;
  int64_t first_row;
  int first_column;
  int64_t residual_phase;

  S4EXT_DEVICE TileWriter(const Epilogue& epilogue, int64_t first_row, int first_column)
      : epilogue(epilogue),
        first_row(first_row),
        first_column(first_column),
        residual_phase(Plain || first_row < epilogue.residual_rows || !epilogue.residual.data
                           ? first_row
                           : first_row % epilogue.residual_rows) {}

  // For a grid of count_tiles() blocks. Neighbours take the same rows, and so share them in L2.
  static S4EXT_DEVICE TileWriter of_block(const Epilogue& epilogue) {
    const unsigned across = unsigned(epilogue.columns + Tiles::kColumns - 1) / Tiles::kColumns;
    return {epilogue, int64_t{block_index() / across} * Tiles::kRows,
            int(block_index() % across * Tiles::kColumns)};
  }

  S4EXT_DEVICE int rows() const { return rows_within(epilogue.rows - first_row, Tiles::kRows); }

  S4EXT_DEVICE bool warp_has_outputs() const {
    return Tiles::warp_row() < rows() && first_column + Tiles::group_column(0) < epilogue.columns;
  }

  // `group_at(m, g)` gives the sums.
  template <class GroupAt>
  S4EXT_DEVICE void write(void* out, GroupAt group_at) const {
    const int own_row = pinned(Tiles::warp_row() + quad_index()), start = pinned(first_column);
    const auto row_of = [&](int m, bool lower) { return own_row + m * kStep + (lower ? 8 : 0); };
    const auto column_of = [&](int n) { return start + Tiles::vector_column(n / 2); };
    const auto exists = [&](int m, int n) {
      return row_of(m, Tiles::in_lower_half(n)) < rows() && column_of(n) < epilogue.columns;
    };
#pragma unroll
    for (int m = 0; m < Tiles::kSquaresDown; ++m) {
      Vector residual[Tiles::kSquaresAcross] = {};
#pragma unroll
      for (int g = 0; g < Tiles::kGroups; ++g) {
        if (2 * g % kLoadsAtOnce == 0 && epilogue.residual.data) {
          const Element* upper = residual_row(row_of(m, false));
          const Element* lower = residual_row(row_of(m, true));
#pragma unroll
          for (int n = 2 * g; n < 2 * g + kLoadsAtOnce; ++n) {
            const Element* from = (Tiles::in_lower_half(n) ? lower : upper) + column_of(n);
            if (exists(m, n)) residual[n] = load_global(from);
          }
        }
        const auto group = group_at(m, g);
#pragma unroll
        for (int n = 2 * g; n < 2 * g + (Tiles::is_wide(g) ? 2 : 1); ++n) {
          float values[kVector];
          Sums<Type, Tiles>::gather(group, n, values);
          const int64_t row = first_row + row_of(m, Tiles::in_lower_half(n));
          if (exists(m, n)) finish(values, residual[n], out, row * epilogue.out_ld + column_of(n));
        }
      }
    }
  }

 private:
  // So many of a row's residuals start to load before the first is needed. Eight would spill.
  static constexpr int kLoadsAtOnce = Tiles::kSquaresAcross == 8 ? 4 : Tiles::kSquaresAcross;

  S4EXT_DEVICE const Element* residual_row(int row) const {
    int64_t index = residual_phase + row;
    if (!Plain && index >= epilogue.residual_rows) {
      // Less than a tile is left after one period, so 32 bits do.
      index = unsigned(index - epilogue.residual_rows) %
              unsigned(rows_within(epilogue.residual_rows, Tiles::kRows));
    }
    return epilogue.residual.data + index * epilogue.residual.ld;
  }

  S4EXT_DEVICE void finish(float (&values)[kVector], const Vector& residual, void* out,
                           int64_t offset) const {
    if (!Plain && epilogue.gelu) {
#pragma unroll
      for (float& value : values) value = gelu(value);
    }
    float addends[kVector];
    unpack<Type>(residual, addends);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] += addends[i];
    if (!Plain && epilogue.fp32) {
#pragma unroll
      for (int i = 0; i < kVector; i += 4) {
        store_global(static_cast<float*>(out) + offset + i,
                     {{bits_of(values[i]), bits_of(values[i + 1]), bits_of(values[i + 2]),
                       bits_of(values[i + 3])}});
      }
    } else {
      store_global(static_cast<Element*>(out) + offset, pack<Type>(values));
    }
  }
};

// Takes a warp through the stages of a product and writes each cut as it passes. A cut inside a
// step of 16 is written from a copy, so later cuts get the same bits as without it.
class CutWalker {
 public:
  S4EXT_DEVICE CutWalker(const Cuts& cuts, bool active)
      : cuts_(cuts), next_(active ? 0 : cuts.count) {}

  // Consumes the `Depth` inputs of `w`. `prefetch` runs halfway, where the warps have drifted
  // apart and one's address arithmetic hides behind another's products.
  template <int Depth, class Totals, class X, class Writer, class Prefetch>
  S4EXT_DEVICE void consume(Totals& sums, X x, Operand<Depth> w, const Writer& writer,
                            Prefetch prefetch) {
    const int end = w.first + Depth;
    const bool uncut = next_ < cuts_.count && cuts_.depth[next_] >= end;
    if (uncut) sums.template add<Depth / 2>(x, w, w.first);
    prefetch();
    if (uncut) sums.template add<Depth / 2>(x, w, w.first + Depth / 2);

    int input = uncut ? end : w.first;
#pragma unroll 1
    while (next_ < cuts_.count) {
      const int left = cuts_.depth[next_] - input;
      if (left > 0 && input == end) break;
      if (left >= kStep) {
        sums.template add<kStep>(x, w, input);
        input += kStep;
      } else {
        writer.write(cuts_.out[next_++],
                     [&](int m, int g) { return sums.group_with(m, g, x, w, input, left); });
      }
    }
  }

 private:
  const Cuts& cuts_;
  int next_;
};

}  // namespace s4ext::cuda
