// Which matrix element each lane holds, after the PTX manual. `i` counts a lane's elements in
// register order. tests/cuda/cute_layouts.cpp compares these with CuTe's.
#pragma once

namespace simt {

struct Cell {
  int row, column;
};

// mma.m16n8k16: a is [16, 16], b is [16 deep, 8] and c is [16, 8].
constexpr Cell mma_a(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
}
constexpr Cell mma_b(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
constexpr Cell mma_c(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// mma.m16n8k32, in int8: a is [16, 32] and b is [32 deep, 8]. c is as above.
constexpr Cell mma_int8_a(int lane, int i) {
  return {lane / 4 + i / 4 % 2 * 8, lane % 4 * 4 + i % 4 + i / 8 * 16};
}
constexpr Cell mma_int8_b(int lane, int i) { return {lane % 4 * 4 + i % 4 + i / 4 * 16, lane / 4}; }

// ldmatrix.x4: `row` is the lane that gave the row's address.
constexpr Cell ldmatrix_source(int lane, int i, bool transposed) {
  const int whole = lane / 4, paired = lane % 4 * 2 + i % 2;
  return {i / 2 * 8 + (transposed ? paired : whole), transposed ? whole : paired};
}

}  // namespace simt
