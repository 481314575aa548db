#include "instructions.h"

#include <cstring>
#include <numeric>

#include "layouts.h"
#include "memory.h"
#include "races.h"
#include "settings.h"

namespace simt {
namespace {

struct Shuffle {
  float value, result;
  int mask;
};

struct MatrixLoad {
  const char* row;
  uint32_t address;
  uint16_t result[8];
};

struct Product {
  uint16_t a[8], b[4];
  float c[4];
};

struct Int8Product {
  int8_t a[16], b[8];
  int c[4];
};

template <class Operand>
Operand& of(void* const* operands, int lane) {
  return *static_cast<Operand*>(operands[lane]);
}

void execute_shuffle(void* const* operands, Site) {
  for (int lane = 0; lane < kLanes; ++lane) {
    Shuffle& own = of<Shuffle>(operands, lane);
    own.result = of<Shuffle>(operands, (lane ^ own.mask) % kLanes).value;
  }
}

template <bool Transposed>
void execute_ldmatrix(void* const* operands, Site site) {
  uint16_t rows[kLanes][8];
  uint32_t addresses[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    std::memcpy(rows[lane], of<MatrixLoad>(operands, lane).row, sizeof(rows[lane]));
    addresses[lane] = of<MatrixLoad>(operands, lane).address;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const Cell cell = ldmatrix_source(lane, i, Transposed);
      of<MatrixLoad>(operands, lane).result[i] = rows[cell.row][cell.column];
    }
  }
  if (settings.recording) count_banks(addresses, sizeof(rows[0]), site);
}

// A tensor core rounds differently inside a step, but like this it treats every cell alike, and
// the 16 products reach the sum together.
template <float (*Widen)(uint16_t)>
void execute_mma(void* const* operands, Site) {
  using Row = float __attribute__((vector_size(8 * sizeof(float))));
  float a[16][16];
  Row b[16], products[16] = {};
#pragma GCC unroll 32
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& own = of<Product>(operands, lane);
    for (int i = 0; i < 8; ++i) a[mma_a(lane, i).row][mma_a(lane, i).column] = Widen(own.a[i]);
    for (int i = 0; i < 4; ++i) b[mma_b(lane, i).row][mma_b(lane, i).column] = Widen(own.b[i]);
  }
  if (context.running == Bug::wrong_sums) std::memset(b, 0, sizeof(b) / 2);
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) products[row] += a[row][k] * b[k];
  }
#pragma GCC unroll 32
  for (int lane = 0; lane < kLanes; ++lane) {
    Product& own = of<Product>(operands, lane);
    for (int i = 0; i < 4; ++i) own.c[i] += products[mma_c(lane, i).row][mma_c(lane, i).column];
  }
  if (settings.recording) record().counts["multiply_adds"] += 16 * 8 * 16;
}

void execute_mma_int8(void* const* operands, Site) {
  int8_t a[16][32], b[8][32];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Int8Product& own = of<Int8Product>(operands, lane);
    for (int i = 0; i < 16; ++i) a[mma_int8_a(lane, i).row][mma_int8_a(lane, i).column] = own.a[i];
    for (int i = 0; i < 8; ++i) b[mma_int8_b(lane, i).column][mma_int8_b(lane, i).row] = own.b[i];
  }
  if (context.running == Bug::wrong_sums) std::memset(b, 0, sizeof(b) / 2);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const Cell cell = mma_c(lane, i);
      int& sum = of<Int8Product>(operands, lane).c[i];
      sum = std::inner_product(a[cell.row], a[cell.row] + 32, b[cell.column], sum);
    }
  }
  if (settings.recording) record().counts["multiply_adds"] += 16 * 8 * 32;
}

template <class Operands, class Sum>
void multiply(Collective execute, Sum (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2],
              Site site) {
  Operands own;
  std::memcpy(own.a, a, sizeof(a));
  std::memcpy(own.b, b, sizeof(b));
  std::memcpy(own.c, c, sizeof(c));
  warp_collective(execute, &own, site);
  std::memcpy(c, own.c, sizeof(c));
}

}  // namespace

void warp_barrier(Site site) {
  if (settings.recording && thread.index == 0) record().barriers.insert(describe(site));
  if (is_faulty(site)) return;
  warp_collective([](void* const*, Site) { races::pass_warp_barrier(); }, nullptr, site);
}

float shuffle_xor(float value, int mask, Site site) {
  Shuffle own{value, 0, mask};
  warp_collective(execute_shuffle, &own, site);
  return own.result;
}

void ldmatrix(uint32_t (&to)[4], uint32_t row, bool transposed, Site site) {
  MatrixLoad own{shared_address(row, sizeof(to), site), row, {}};
  if (settings.recording)
    races::check(races::Access::warp_read, row - kSharedBase, sizeof(to), site);
  warp_collective(transposed ? execute_ldmatrix<true> : execute_ldmatrix<false>, &own, site);
  std::memcpy(to, own.result, sizeof(to));
}

void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bf16, Site site) {
  multiply<Product>(bf16 ? execute_mma<from_bf16> : execute_mma<from_fp16>, c, a, {b0, b1}, site);
}

void mma_int8(uint32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site) {
  multiply<Int8Product>(execute_mma_int8, c, a, {b0, b1}, site);
}

}  // namespace simt
