// The int8 matrix multiplication, which the float kernels call for the rows of an item.
//
// It is compiled apart from them, once for each integer instruction set, so types are flags here.
#pragma once

#include <vector>

#include "kernels.h"

namespace s4ext::cpu {

// A matrix of bf16 or fp32.
struct AnyRows {
  const void* data = nullptr;
  int64_t ld = 0;
  bool is_bf16 = false;
};

// Inputs that each row quantises together: a whole group, or the part of one that a cut takes.
struct Group {
  static constexpr int64_t kNoCut = -1;

  int64_t begin, count;
  int64_t cut;       // that ends with it
  bool is_built_on;  // by a later group
};

// A layer's groups, in the order in which they are summed.
inline std::vector<Group> groups_of(const std::vector<int64_t>& cuts, int64_t size) {
  std::vector<Group> groups;
  int64_t begin = 0;
  for (int64_t cut = 0; cut < std::ssize(cuts); ++cut) {
    for (; begin + size < cuts[cut]; begin += size) {
      groups.push_back({begin, size, Group::kNoCut, true});
    }
    const int64_t count = cuts[cut] - begin;
    groups.push_back({begin, count, cut, count == size && cuts[cut] < cuts.back()});
    if (count == size) begin += size;
  }
  return groups;
}

struct Int8Layer {
  Layer layer;
  bool has_bf16_bias;
  std::vector<Group> groups;
};

// Where the results go, after a GELU and a residual if there are any. The product's row r and
// column c go to row `first_row + places[r]` and column `c - first_column` of each cut's output.
struct Int8Outputs {
  const Cut* cuts;
  int64_t ld;
  bool is_bf16;
  int64_t first_row = 0, first_column = 0;
  const int64_t* places = nullptr;  // null: r
  bool with_gelu = false;
  AnyRows residual = {};
  const int64_t* residual_places = nullptr;  // the same
  bool is_cached = false;                    // and so needs no prefetch
};

struct Int8Kernels {
  // Quantises an fp32 matrix of [outputs, inputs] into panels (panels.h).
  void (*pack)(Rows weight, int64_t outputs, int64_t inputs, const float* smoothing, void* panels,
               Context&);
  size_t (*scratch_bytes)(const Int8Layer&, int64_t rows);
  // Leaves the codes of norm?(x) in the scratch, for any number of calls of `multiply`. x holds the
  // inputs [begin, end), which are whole groups. A norm takes all inputs, and has the type of x.
  void (*quantise)(const Int8Layer&, AnyRows x, const Norm&, int64_t rows, int64_t begin,
                   int64_t end, void* scratch);
  // For the outputs [begin, end). `begin` is a multiple of the float kernels' lanes.
  void (*multiply)(const Int8Layer&, void* scratch, int64_t rows, int64_t begin, int64_t end,
                   const Int8Outputs&);
};

extern const Int8Kernels kPortableInt8, kAvx2Int8, kAvxVnniInt8, kAvx512VnniInt8, kAvx512Bf16Int8;

// Those that go with the active instruction set. Their vectors are no wider than its own.
const Int8Kernels& active_int8_kernels();

}  // namespace s4ext::cpu
