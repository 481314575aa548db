// The product in int8. A stage is one group of inputs, whose exact dot products join the fp32 sums
// a square at a time, so few of them are alive at once. A warp takes 32 rows of the tile's whole
// width. Four lanes then hold a group of the next layer's inputs, which can leave as codes.
#include "cuda/families.h"
#include "cuda/product.h"

namespace s4ext::cuda {
namespace {

using Tiles = Tiling<4, 1, 128, kGroup>;
using Layout = Swizzled<kPanel>;
static_assert(Layout::kRowBytes == kGroup && Tiles::kThreads == Tiles::kColumns);

// A stage holds codes, weights and the rows' steps. Before the stages come three floats a column.
constexpr int kOperandBytes = Tiles::kRows * Layout::kRowBytes;
constexpr int kFloatsBytes = Tiles::kRows * sizeof(float);
constexpr int kStageBytes = 2 * kOperandBytes + kFloatsBytes;
enum ColumnTerm { kScale, kBias, kNextFactor, kColumnTerms };

// The stages in order: each group, and before it the tails that end inside it.
struct Walk {
  const Cuts& cuts;
  int cut = 0, input = 0;

  S4EXT_DEVICE bool is_over() const { return cut == cuts.count; }
  S4EXT_DEVICE int left() const { return cuts.depth[cut] - input; }
  S4EXT_DEVICE bool ends_cut() const { return left() <= kGroup; }
  S4EXT_DEVICE bool is_tail() const { return left() < kGroup && cut + 1 < cuts.count; }

  S4EXT_DEVICE void advance() {
    const int count = left();
    if (count >= kGroup) input += kGroup;
    if (count <= kGroup) ++cut;
  }
};

// Each thread fetches one column's terms. The pipeline's first barrier publishes them.
template <class Type>
S4EXT_DEVICE void fetch_column_terms(const Int8GemmParams& p, int first_column) {
  const int column = first_column + thread_index();
  uint32_t terms[kColumnTerms] = {};
  if (column < p.epilogue.columns) {
    terms[kScale] = load_global_word(corner(p.layer.scales, column, 0).data);
    if (p.layer.bias)
      terms[kBias] = bits_of(Type::widen(load_global_element(p.layer.bias + column)));
    if (p.next.factors) terms[kNextFactor] = load_global_word(p.next.factors + column);
  }
#pragma unroll
  for (int term = 0; term < kColumnTerms; ++term) {
    store_shared_word(shared_memory() + term * kFloatsBytes + thread_index() * 4, terms[term]);
  }
}

// Of the lane's eight columns in a group of 32.
S4EXT_DEVICE void load_terms(ColumnTerm term, int g, float (&values)[kVector]) {
  const Shared from = shared_memory() + term * kFloatsBytes + Tiles::vector_column(g) * 4;
  const Vector low = load_shared(from);
  unpack_floats(low, load_shared(from + sizeof(Vector)), values);
}

// Fragment k of a stage's codes for the warp's m-th 16 rows, or of its weights for square n.
S4EXT_DEVICE Fragment load_codes(Shared stage, int m, int k) {
  return load_left<Layout>(stage, Tiles::warp_row() + m * kStep, k * kStep);
}

S4EXT_DEVICE Fragment load_weights(Shared stage, int n, int k) {
  return load_right<Layout>(stage + kOperandBytes, Tiles::square_column(n), k * kStep);
}

// Of rows quad and quad + 8.
S4EXT_DEVICE void load_steps(Shared stage, int m, float (&steps)[2]) {
  const Shared from =
      stage + 2 * kOperandBytes + (Tiles::warp_row() + m * kStep + quad_index()) * 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) steps[i] = float_of(load_shared_word(from + i * 8 * 4));
}

// A square of one group's dot products. They stay below 2^22, so they can count from the bits of
// kIntegerOrigin and end as floats.
class Dots {
 public:
  S4EXT_DEVICE void add(const Fragment& codes, const Fragment& weights) {
    tile_[0] = mma_int8(tile_[0], codes, weights.word[0], weights.word[1]);
    tile_[1] = mma_int8(tile_[1], codes, weights.word[2], weights.word[3]);
  }

  S4EXT_DEVICE void add_to(Square& sums, const float (&steps)[2]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& sum = sums.tile[i / 4][i % 4];
      sum = fmaf(float_of(tile_[i / 4].word[i % 4]) - kIntegerOrigin, steps[i / 2 % 2], sum);
    }
  }

 private:
  static constexpr uint32_t kZero = std::bit_cast<uint32_t>(kIntegerOrigin);
  Vector tile_[2] = {{{kZero, kZero, kZero, kZero}}, {{kZero, kZero, kZero, kZero}}};
};

template <class Type>
class Int8Sums {
 public:
  using Group = typename Sums<Type, Tiles>::Group;
  static constexpr int kDown = Tiles::kSquaresDown, kFragments = kPanel / kStep;

  S4EXT_DEVICE void add(Shared stage, int columns) {
    Fragment codes[kDown][kFragments];
    float steps[kDown][2];
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
#pragma unroll
      for (int k = 0; k < kFragments; ++k) codes[m][k] = load_codes(stage, m, k);
      load_steps(stage, m, steps[m]);
    }
#pragma unroll
    for (int n = 0; n < Tiles::kSquaresAcross; ++n) {
      // The branch also keeps the compiler from starting more dots than the registers hold.
      if (n > 0 && n % 2 == 0 && n * kStep >= columns) break;
      Dots dots[kDown];
#pragma unroll
      for (int k = 0; k < kFragments; ++k) {
        const Fragment weights = load_weights(stage, n, k);
#pragma unroll
        for (int m = 0; m < kDown; ++m) dots[m].add(codes[m][k], weights);
      }
#pragma unroll
      for (int m = 0; m < kDown; ++m) dots[m].add_to(groups_[m][n / 2].square[n % 2], steps[m]);
    }
  }

  // A copy of a group with the stage added if it `is_tail`, scaled, and with its bias.
  S4EXT_DEVICE Group outputs(int m, int g, bool is_tail = false, Shared stage = 0) const {
    Group copy = groups_[m][g];
    if (is_tail) {
      Dots dots[2];
#pragma unroll 1
      for (int k = 0; k < kFragments; ++k) {
        const Fragment codes = load_codes(stage, m, k);
#pragma unroll
        for (int s = 0; s < 2; ++s) dots[s].add(codes, load_weights(stage, 2 * g + s, k));
      }
      float steps[2];
      load_steps(stage, m, steps);
#pragma unroll
      for (int s = 0; s < 2; ++s) dots[s].add_to(copy.square[s], steps);
    }
    float scales[kVector], biases[kVector];
    load_terms(kScale, g, scales);
    load_terms(kBias, g, biases);
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i) {
      const int column = i / 4 * 2 + i % 2;
      float& sum = copy.square[i / 8].tile[i / 4 % 2][i % 4];
      sum = fmaf(sum, scales[column], biases[column]);
    }
    return copy;
  }

 private:
  Group groups_[Tiles::kSquaresDown][Tiles::kGroups] = {};
};

// The GELU is rounded as if it were stored, so the codes are those of a separate pass.
template <class Type>
S4EXT_DEVICE void store_gelu_codes(const Int8Sums<Type>& sums, const Int8GemmParams& p,
                                   int64_t first_row, int group) {
#pragma unroll
  for (int m = 0; m < Tiles::kSquaresDown; ++m) {
    GroupShare<4> shares[2];
#pragma unroll
    for (int g = 0; g < Tiles::kGroups; ++g) {
      const auto outputs = sums.outputs(m, g);
      float factors[kVector], values[kVector];
      load_terms(kNextFactor, g, factors);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Sums<Type, Tiles>::gather(outputs, 2 * g + half, values);
#pragma unroll
        for (float& value : values) value = gelu(value);
        shares[half].template set<Type>(g, pack<Type>(values), factors);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = first_row + (Tiles::warp_row() + m * kStep + half * 8 + quad_index());
      shares[half].store(p.next, group, row, row < p.epilogue.rows);
    }
  }
}

template <class Type>
__global__ void __launch_bounds__(Tiles::kThreads)
    int8_gemm_kernel(const __grid_constant__ Int8GemmParams p) {
  const auto writer = TileWriter<Type, Tiles, false>::of_block(p.epilogue);
  const int columns = p.epilogue.columns - writer.first_column;

  Walk next{p.cuts};
  const auto copy = [&](Shared stage) {
    if (next.is_over()) return;
    const int slot = next.is_tail() ? p.x.groups + next.cut : unsigned(next.input) / kGroup;
    const int64_t index = slot * p.x.rows + writer.first_row;
    const int depth = coded_elements(next.left()), row = thread_index() * 4;
    Tiles::copy_inputs<kPanel>(stage, corner({p.x.data, kPanel}, index, 0), writer.rows(), depth);
    Tiles::copy_weights<kPanel>(stage + kOperandBytes,
                                corner(p.layer.weight, writer.first_column, next.input / 2),
                                columns, depth);
    if (row < Tiles::kRows) {
      copy_async(stage + 2 * kOperandBytes + row * 4, p.x.steps + index + row,
                 clamp(writer.rows() - row, 0, 4) * 4);
    }
    next.advance();
  };
  Pipeline<kStageBytes> pipeline(shared_memory() + kColumnTerms * kFloatsBytes, p.stages);
  pipeline.start(copy);
  fetch_column_terms<Type>(p, writer.first_column);

  Int8Sums<Type> sums;
  const bool active = writer.warp_has_outputs();
  Walk walk{p.cuts};
#pragma unroll 1
  do {
    const Shared stage = pipeline.acquire();
    pipeline.fill(copy);
    const bool is_tail = walk.is_tail();
    if (active && !is_tail) sums.add(stage, columns);
    if (active && walk.ends_cut() && !p.next.factors) {
      writer.write(p.cuts.out[walk.cut],
                   [&](int m, int g) { return sums.outputs(m, g, is_tail, stage); });
    }
    walk.advance();
  } while (!walk.is_over());
  if (active && p.next.factors) {
    store_gelu_codes(sums, p, writer.first_row, unsigned(writer.first_column) / kGroup);
  }
}

constexpr int shared_bytes(int stages) {
  return kColumnTerms * kFloatsBytes + stages * kStageBytes;
}

}  // namespace

void int8_gemm(Int8GemmParams params, const Launcher& launcher) {
  // With two blocks on a multiprocessor, one's epilogue overlaps the other's products.
  params.stages = 2 * shared_bytes(3) <= launcher.shared_limit() ? 3 : kMinStages;
  launcher.with_type([&](auto type) {
    launcher.launch(int8_gemm_kernel<decltype(type)>, count_tiles<Tiles>(params.epilogue),
                    Tiles::kThreads, shared_bytes(params.stages), params);
  });
}

}  // namespace s4ext::cuda
