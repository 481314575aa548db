// Compares the emulator's fragment layouts with CuTe's. Prints the cells compared and those wrong.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "layouts.h"

namespace {

int compared = 0, wrong = 0;

template <class Agrees>
void for_each_element(int per_lane, Agrees agrees) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < per_lane; ++i, ++compared) wrong += !agrees(lane, i);
  }
}

// CuTe numbers the cells of a [m, k], b [n, k] and c [m, n] column by column.
template <class Instruction, int Depth = 16, auto A = simt::mma_a, auto B = simt::mma_b>
void compare_mma() {
  using Traits = cute::MMA_Traits<Instruction>;
  for_each_element(Depth / 2, [](int lane, int i) {
    const simt::Cell cell = A(lane, i);
    return typename Traits::ALayout{}(lane, i) == cell.row + 16 * cell.column;
  });
  for_each_element(Depth / 4, [](int lane, int i) {
    const simt::Cell cell = B(lane, i);
    return typename Traits::BLayout{}(lane, i) == cell.column + 8 * cell.row;
  });
  for_each_element(4, [](int lane, int i) {
    const simt::Cell cell = simt::mma_c(lane, i);
    return typename Traits::CLayout{}(lane, i) == cell.row + 16 * cell.column;
  });
}

// CuTe maps a lane's bits, on either side of a copy, to one common numbering.
template <class Instruction>
void compare_ldmatrix(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for_each_element(8, [=](int lane, int i) {
    const simt::Cell cell = simt::ldmatrix_source(lane, i, transposed);
    return typename Traits::DstLayout{}(lane, 16 * i) ==
           typename Traits::SrcLayout{}(cell.row, 16 * cell.column);
  });
}

}  // namespace

int main() {
  compare_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_mma<cute::SM80_16x8x16_F32F16F16F32_TN>();
  compare_mma<cute::SM80_16x8x32_S32S8S8S32_TN, 32, simt::mma_int8_a, simt::mma_int8_b>();
  compare_ldmatrix<cute::SM75_U32x4_LDSM_N>(false);
  compare_ldmatrix<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d %d\n", compared, wrong);
}
