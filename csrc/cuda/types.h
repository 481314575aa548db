// The values that kernels and launchers pass around.
#pragma once

#include <cstdint>

namespace s4ext::cuda {

using Element = uint16_t;  // the bits of a bf16 or an fp16
using Shared = uint32_t;   // a byte address in shared memory

constexpr int kWarp = 32;
constexpr int kVector = 8;  // elements in a 16-byte access

// Eight neighbouring elements.
struct Vector {
  uint32_t word[4];
};

// One lane's share of a 16x16 tensor-core operand.
struct Fragment {
  uint32_t word[4];
};

// Rows that each start on a 16-byte boundary.
struct Matrix {
  const Element* data = nullptr;
  int64_t ld = 0;
};

// A layer normalisation, absent when `weight` is null. Both vectors start on a 16-byte boundary.
struct RowNorm {
  const Element* weight = nullptr;
  const Element* bias = nullptr;
  float eps = 0;
  float inverse_width = 0;
};

// What a product does with its sums: gelu?(sum) + residual?. Kernels read and write whole vectors,
// so the rows of the residual and of the outputs are padded to one.
struct Epilogue {
  int64_t rows = 0;
  int columns = 0;
  bool gelu = false;
  bool fp32 = false;
  Matrix residual;
  int64_t residual_rows = 1;
  int64_t out_ld = 0;
};

// The outputs of one launch: out[i] is the sum over the first depth[i] inputs.
struct Cuts {
  static constexpr int kCapacity = 8;
  int count = 0;
  int depth[kCapacity] = {};
  void* out[kCapacity] = {};

  int deepest() const { return depth[count - 1]; }
};

}  // namespace s4ext::cuda
