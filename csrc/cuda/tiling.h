// How the warps of a block share a [kRows, kColumns] tile of a product x W^T.
//
// mma leaves a lane two neighbouring outputs in every eight. So the rows of W are shuffled on
// their way into shared memory, within groups of 32, such that the lane's four pairs of a group
// are eight neighbouring outputs: results leave the registers in 16-byte stores. A warp whose
// columns are no multiple of 32 ends with a narrow group of 16, shuffled likewise.
#pragma once

#include "cuda/tiles.h"

namespace s4ext::cuda {

constexpr int kPanel = 64;  // the depth of most stages: 128 bytes a row

template <int WarpsDown, int WarpsAcross, int Rows, int Columns>
struct Tiling {
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kThreads = WarpsDown * WarpsAcross * kWarp;
  static constexpr int kSquaresDown = Rows / WarpsDown / kStep;
  static constexpr int kSquaresAcross = Columns / WarpsAcross / kStep;
  static constexpr int kGroups = (kSquaresAcross + 1) / 2;
  static constexpr int kWideColumns = kSquaresAcross / 2 * 32 * WarpsAcross;
  static_assert(Rows % (WarpsDown * kStep) == 0 && Columns % (WarpsAcross * kStep) == 0);

  static constexpr S4EXT_DEVICE bool is_wide(int group) { return group < kSquaresAcross / 2; }

  static S4EXT_DEVICE int warp_row() { return warp_index() % WarpsDown * (Rows / WarpsDown); }

  static S4EXT_DEVICE int group_column(int group) {
    return group * 32 * WarpsAcross + warp_index() / WarpsDown * (is_wide(group) ? 32 : 16);
  }

  static S4EXT_DEVICE int square_column(int square) {
    return group_column(square / 2) + square % 2 * kStep;
  }

  // A lane ends up with one vector for each square. These give its row, within 16, and column.
  static S4EXT_DEVICE bool in_lower_half(int square) {
    return (is_wide(square / 2) ? square : quad_member()) % 2;
  }

  static S4EXT_DEVICE int vector_column(int group) {
    return group_column(group) + (is_wide(group) ? quad_member() : quad_member() / 2) * kVector;
  }

  // Starts to copy [kRows, Depth] of x. The zeros of copy_rows_async pad it.
  template <int Depth>
  static S4EXT_DEVICE void copy_inputs(Shared tile, Matrix from, int rows, int depth) {
    copy<Rows, Depth>(tile, from, rows, depth, [](unsigned row, bool) { return row; });
  }

  // Starts to copy [kColumns, Depth] of W, shuffling its rows.
  template <int Depth>
  static S4EXT_DEVICE void copy_weights(Shared tile, Matrix from, int rows, int depth) {
    copy<Columns, Depth>(tile, from, rows, depth, [](unsigned row, bool wide) {
      return wide ? (row & ~30u) | (row & 6u) << 2 | (row & 24u) >> 2
                  : (row & ~14u) | (row & 6u) << 1 | (row & 8u) >> 2;
    });
  }

 private:
  // `source` permutes the bits of a row number, so it splits into a constant and a thread's part.
  template <int Count, int Depth, class Source>
  static S4EXT_DEVICE void copy(Shared tile, Matrix from, int rows, int depth, Source source) {
    constexpr int kPerRow = Depth / kVector, kRowsAtOnce = kThreads / kPerRow;
    static_assert(Count % kRowsAtOnce == 0 && kWideColumns % kRowsAtOnce == 0);
    const unsigned thread = pinned(thread_index()), row = thread / kPerRow;
    const int column = thread % kPerRow * kVector;
    const Shared to = tile + Swizzled<Depth>::offset(row, column);
    const auto copy_each = [&](auto bytes_of_row) {
#pragma unroll
      for (int first = 0; first < Count; first += kRowsAtOnce) {
        const bool wide = first < kWideColumns;
        const int base = source(first, wide), own = source(row, wide);
        copy_async(to + first * Swizzled<Depth>::kRowBytes,
                   from.data + (own * from.ld + column) + base * from.ld, bytes_of_row(base, own));
      }
    };
    // Most tiles are whole, and their copies take half the instructions with no bounds to check.
    if (rows >= Count && depth >= Depth) return copy_each([](int, int) { return 16; });
    const int bytes = bytes_within(depth - column);
    copy_each([&](int base, int own) { return own < rows - base ? bytes : 0; });
  }
};

S4EXT_DEVICE Matrix corner(Matrix matrix, int64_t row, int column) {
  return {matrix.data + row * matrix.ld + column, matrix.ld};
}

}  // namespace s4ext::cuda
