// Tiles in shared memory: their layouts, and how they become tensor-core fragments.
//
// Lane l has quad = l / 4 and member = l % 4. Of a 16x8 tile of sums it holds columns 2 * member
// and the next, in rows quad (c[0], c[1]) and quad + 8 (c[2], c[3]).
#pragma once

#include "cuda/vectors.h"

namespace s4ext::cuda {

constexpr int kStep = 16;  // the rows, columns and depth of one fragment

S4EXT_DEVICE unsigned quad_index() { return lane_index() / 4; }
S4EXT_DEVICE unsigned quad_member() { return lane_index() % 4; }

// A row's vectors are permuted by an XOR with a key. Eight rows of one vector (ldmatrix), eight
// vectors of one row (cp.async) and four vectors of two rows (stores) each cover all 32 banks.
template <int Columns>
struct Swizzled {
  static_assert(Columns == 32 || Columns == 64 || Columns == 128);
  static constexpr int kRowBytes = Columns * sizeof(Element);

  static S4EXT_DEVICE unsigned offset(unsigned row, unsigned column) {
    const unsigned key = row / 2 % 4 + (Columns == 32 ? 0 : row % 2 * 4);
    return row * kRowBytes + (column * 2 ^ key * 16);
  }

  // Moves an offset in the first 16x16 square to the square at (row, column).
  static S4EXT_DEVICE unsigned move(unsigned offset, unsigned row, unsigned column) {
    return (offset ^ column * 2) + row * kRowBytes;
  }
};

// For tiles that are also indexed by element: an odd number of vectors a row spreads the banks.
template <int Columns>
struct Padded {
  static_assert(Columns % kStep == 0);
  static constexpr int kRowBytes = (Columns + kVector) * sizeof(Element);

  static S4EXT_DEVICE unsigned offset(unsigned row, unsigned column) {
    return row * kRowBytes + column * 2;
  }

  static S4EXT_DEVICE unsigned move(unsigned offset, unsigned row, unsigned column) {
    return offset + row * kRowBytes + column * 2;
  }
};

// The left operand, from the 16x16 square at (row, column) of a [rows, depth] tile.
template <class Layout>
S4EXT_DEVICE Fragment load_left(Shared tile, unsigned row, unsigned column) {
  const unsigned lane = lane_index();
  return load_matrices(tile + Layout::move(Layout::offset(lane % 16, lane / 16 * 8), row, column));
}

// The right operand of two 16x8 products, from an [outputs, depth] tile.
template <class Layout>
S4EXT_DEVICE Fragment load_right(Shared tile, unsigned row, unsigned column) {
  const unsigned lane = lane_index();
  const unsigned offset = Layout::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8);
  return load_matrices(tile + Layout::move(offset, row, column));
}

// The same from a [depth, outputs] tile.
template <class Layout>
S4EXT_DEVICE Fragment load_right_transposed(Shared tile, unsigned row, unsigned column) {
  const unsigned lane = lane_index();
  const unsigned offset = Layout::offset(lane % 16, lane / 16 * 8);
  return load_matrices_transposed(tile + Layout::move(offset, row, column));
}

// One lane's share of a 16x16 square of sums: two 16x8 tiles side by side.
struct Square {
  float tile[2][4];

  template <class Type>
  S4EXT_DEVICE void add_product(const Fragment& left, const Fragment& right) {
    Type::mma(tile[0], left, right.word[0], right.word[1]);
    Type::mma(tile[1], left, right.word[2], right.word[3]);
  }

  // factor[0] scales row quad, and factor[1] row quad + 8.
  S4EXT_DEVICE void scale_rows(const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) tile[i / 4][i % 4] *= factor[i / 2 % 2];
  }

  // Adds `factor` times a left operand, which has the layout of a square.
  template <class Type>
  S4EXT_DEVICE void add_scaled(const Fragment& terms, float factor) {
    float values[kVector];
    unpack<Type>({{terms.word[0], terms.word[1], terms.word[2], terms.word[3]}}, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) tile[i / 4][i % 4] = fmaf(values[i], factor, tile[i / 4][i % 4]);
  }

  // Rounded, a square is the left operand of the next product without leaving its registers.
  template <class Type>
  S4EXT_DEVICE Fragment rounded() const {
    return {{Type::pack(tile[0][0], tile[0][1]), Type::pack(tile[0][2], tile[0][3]),
             Type::pack(tile[1][0], tile[1][1]), Type::pack(tile[1][2], tile[1][3])}};
  }

  // Writes it, rounded, at `column` of a tile of 16 rows.
  template <class Type, class Layout>
  S4EXT_DEVICE void store(Shared to, unsigned column) const {
    const Fragment words = rounded<Type>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned offset =
          Layout::offset(quad_index() + i % 2 * 8, i / 2 * 8 + 2 * quad_member());
      store_shared_word(to + Layout::move(offset, 0, column), words.word[i]);
    }
  }
};

// Shares the vectors of `rows` rows of a swizzled tile among `workers` threads, and calls
// visit(offset, row, column, bytes) for each. The bytes are those inside `valid_columns`.
template <int Columns, class Visit>
S4EXT_DEVICE void for_each_vector(int rows, int valid_columns, unsigned worker, unsigned workers,
                                  Visit visit) {
  constexpr unsigned kPerRow = Columns / kVector;
  worker = pinned(worker);
  const int column = worker % kPerRow * kVector;
  const int bytes = bytes_within(valid_columns - column);
#pragma unroll 1
  for (int row = worker / kPerRow; row < rows; row += workers / kPerRow) {
    visit(Swizzled<Columns>::offset(row, column), row, column, bytes);
  }
}

// The whole block starts to copy `rows` rows into a swizzled tile. Whatever lies outside the first
// `valid_rows` and `valid_columns` is not read and becomes zero.
template <int Columns>
S4EXT_DEVICE void copy_rows_async(Shared tile, int rows, Matrix from, int valid_rows,
                                  int valid_columns) {
  for_each_vector<Columns>(rows, valid_columns, thread_index(), block_threads(),
                           [&](unsigned offset, int row, int column, int bytes) {
                             copy_async(tile + offset, from.data + row * from.ld + column,
                                        row < valid_rows ? bytes : 0);
                           });
}

}  // namespace s4ext::cuda
