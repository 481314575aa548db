// Attention with an online softmax: scores live and die in registers.
//
// A warp owns 16 queries of one head, and a block as many warps as spread the queries evenly. Keys
// and values arrive 64 a stage, and the last stage is taken 16 at a time. So both sides are padded
// to 16 only: 17, 50, 65 and 197 tokens cost 32, 64, 80 and 208.
#include <cmath>
#include <numbers>

#include "cuda/relative.h"

namespace s4ext::cuda {
namespace {

constexpr int kKeys = 64;  // in a stage
constexpr int kMaxWarps = 8;
constexpr int kFewSlots = 32;  // enough for a grid of 14x14

// A stage holds keys, values and the keys' marks; or, first and last, a pair of tables.
template <int Dim, int Slots>
struct AttentionTraits {
  static constexpr int kDim = Dim, kSlots = Slots;
  static constexpr bool kRelative = Slots > 0;
  static constexpr int kTileBytes = kKeys * Swizzled<Dim>::kRowBytes;
  static constexpr int kStageBytes =
      2 * kTileBytes + (kRelative ? kKeys * Padded<Slots>::kRowBytes : 0);
  // A warp's own memory holds its queries, followed by the scratch of its relative terms.
  static constexpr int kQueryBytes = kStep * Swizzled<Dim>::kRowBytes;
  static constexpr int kWarpBytes = kQueryBytes + RelativeTerms<Bf16, Dim, Slots>::kScratchBytes;
  static constexpr int kBlocksPerMultiprocessor = Dim <= 64 && Slots <= kFewSlots ? 2 : 1;
  // Keys scored between two rescalings. Relative terms leave no registers for a whole stage.
  static constexpr int kSpan = kRelative ? kKeys / 2 : kKeys;
  static_assert(kKeys == 2 * kTableRows);
};

template <class Reduce>
S4EXT_DEVICE float across_quad(float value, Reduce reduce) {
  value = reduce(value, shuffle_xor(value, 1));
  return reduce(value, shuffle_xor(value, 2));
}

// The running state of one warp's 16 queries. Arrays of two are for rows quad and quad + 8.
template <class Type, class Traits>
struct Queries {
  using Layout = Swizzled<Traits::kDim>;
  static constexpr int kSquares = Traits::kDim / kStep;

  Shared tile;  // the queries, and in the end the outputs
  RelativeTerms<Type, Traits::kDim, Traits::kSlots> relative;
  Fragment q[kSquares] = {};
  Square out[kSquares] = {};
  float peak[2] = {-INFINITY, -INFINITY};  // the largest score so far, unscaled
  float total[2] = {};                     // this lane's share of the weights' sum

  S4EXT_DEVICE void load() {
#pragma unroll
    for (int k = 0; k < kSquares; ++k) q[k] = load_left<Layout>(tile, 0, k * kStep);
  }

  // Takes the `valid` keys of a stage: whole spans, and then the rest 16 at a time.
  S4EXT_DEVICE void consume(Shared stage, int valid, float log2_scale) {
    constexpr int kSpan = Traits::kSpan;
    int first = 0;
#pragma unroll 1
    for (; first < kKeys && valid - first > kSpan - kStep; first += kSpan) {
      attend<kSpan / kStep>(stage, first, valid, log2_scale);
    }
#pragma unroll 1
    for (; first < valid; first += kStep) attend<1>(stage, first, valid, log2_scale);
  }

  // Takes `Count` steps of 16 keys from row `first` of a stage whose first `valid` rows exist.
  template <int Count>
  S4EXT_DEVICE void attend(Shared stage, int first, int valid, float log2_scale) {
    const Shared values = stage + Traits::kTileBytes, marks = values + Traits::kTileBytes;
    Square scores[Count] = {};
#pragma unroll
    for (int k = 0; k < kSquares; ++k) {
      // Beside the relative terms, the queries do not fit in registers.
      const Fragment left = Traits::kRelative ? load_left<Layout>(tile, 0, k * kStep) : q[k];
#pragma unroll
      for (int n = 0; n < Count; ++n) {
        scores[n].template add_product<Type>(
            left, load_right<Layout>(stage, first + n * kStep, k * kStep));
      }
    }
    relative.add_to_scores(scores, marks, first);
    mask(scores[Count - 1], valid - first - (Count - 1) * kStep);
    exponentiate(scores, log2_scale);
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const Fragment weights = scores[n].template rounded<Type>();
#pragma unroll
      for (int d = 0; d < kSquares; ++d) {
        out[d].template add_product<Type>(
            weights, load_right_transposed<Layout>(values, first + n * kStep, d * kStep));
      }
      relative.add_weights(weights, marks, first + n * kStep);
    }
  }

  S4EXT_DEVICE void normalise() {
    const auto add = [](float a, float b) { return a + b; };
    scale_rows(
        {fast_reciprocal(across_quad(total[0], add)), fast_reciprocal(across_quad(total[1], add))});
  }

  // Goes through shared memory so that each lane stores whole vectors.
  S4EXT_DEVICE void store(Element* to, int64_t ld, int rows, int columns) const {
    constexpr int kPerRow = Traits::kDim / kVector;
    warp_barrier();
#pragma unroll
    for (int d = 0; d < kSquares; ++d) out[d].template store<Type, Layout>(tile, d * kStep);
    warp_barrier();
#pragma unroll
    for (int first = 0; first < kStep; first += kWarp / kPerRow) {
      const int row = first + lane_index() / kPerRow, column = lane_index() % kPerRow * kVector;
      const Vector vector = load_shared(tile + Layout::offset(row, column));
      if (row < rows && column < columns) store_global(to + row * ld + column, vector);
    }
  }

  static S4EXT_DEVICE void mask(Square& scores, int valid) {
    const int own_valid = pinned(valid - 2 * int(quad_member()));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i / 4 * 8 + i % 2 >= own_valid) scores.tile[i / 4][i % 4] = -INFINITY;
    }
  }

  // Turns scores into weights relative to the new peak, and rescales the sums to match. The peak is
  // subtracted before scaling: the rounding error of a huge scaled peak would overflow the power.
  template <int Count>
  S4EXT_DEVICE void exponentiate(Square (&scores)[Count], float log2_scale) {
    float decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto score = [&](int i) -> float& {
        return scores[i / 4].tile[i / 2 % 2][2 * half + i % 2];
      };
      float largest = score(0);
#pragma unroll
      for (int i = 1; i < 4 * Count; ++i) largest = fmaxf(largest, score(i));
      largest = across_quad(largest, [](float a, float b) { return fmaxf(a, b); });
      const float new_peak = fmaxf(peak[half], largest);
      decay[half] = fast_exp2((peak[half] - new_peak) * log2_scale);
      peak[half] = new_peak;
      total[half] *= decay[half];
#pragma unroll
      for (int i = 0; i < 4 * Count; ++i) {
        score(i) = fast_exp2((score(i) - new_peak) * log2_scale);
        total[half] += score(i);
      }
    }
    scale_rows(decay);
  }

  S4EXT_DEVICE void scale_rows(const float (&factor)[2]) {
#pragma unroll
    for (Square& square : out) square.scale_rows(factor);
    relative.scale_rows(factor);
  }
};

// Neighbouring blocks take the same head, whose keys and values they then share in L2.
struct Assignment {
  int64_t image;
  int head, block_query, query;

  S4EXT_DEVICE explicit Assignment(const AttentionParams& p) {
    const unsigned block = pinned(block_index()), image_head = block / p.query_blocks;
    image = image_head / p.heads;
    head = image_head % p.heads;
    block_query = block % p.query_blocks * (block_threads() / kWarp) * kStep;
    query = block_query + warp_index() * kStep;
  }
};

template <class Type, class Traits>
__global__ void __launch_bounds__(kMaxWarps* kWarp, Traits::kBlocksPerMultiprocessor)
    attention_kernel(const __grid_constant__ AttentionParams p) {
  constexpr int kDim = Traits::kDim;
  const Assignment task(p);
  const bool active = task.query < p.queries;
  const int ld = p.heads * 3 * p.padded;
  const Element* qkv = p.qkv + task.image * p.tokens * ld + task.head * 3 * p.padded;

  const Shared own = shared_memory() + warp_index() * Traits::kWarpBytes;
  Queries<Type, Traits> state{own, {p, task.block_query, task.query, own + Traits::kQueryBytes}};
  copy_rows_async<kDim>(own, kStep, {qkv + int64_t{task.query} * ld, ld}, p.queries - task.query,
                        p.head_dim, lane_index(), kWarp);

  int next = Traits::kRelative ? -kKeys : 0;
  const auto copy = [&](Shared stage) {
    if (next >= 0 && next < p.tokens) {
      const int valid = rows_within(p.tokens - next, kKeys);
      const int rows = (valid + kStep - 1) / kStep * kStep;
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        copy_rows_async<kDim>(stage + part * Traits::kTileBytes, rows,
                              {qkv + int64_t{next} * ld + (1 + part) * p.padded, ld}, valid,
                              p.head_dim, thread_index(), block_threads());
      }
      state.relative.mark_keys(stage + 2 * Traits::kTileBytes, next, rows);
    } else if constexpr (Traits::kRelative) {
      if (next >= p.tokens + kKeys) return;
      state.relative.copy_tables(stage, next < 0 ? p.key_tables : p.value_tables);
    }
    next += kKeys;
  };
  const Shared stages = shared_memory() + block_threads() / kWarp * Traits::kWarpBytes;
  Pipeline<Traits::kStageBytes> pipeline(stages, p.stages);
  pipeline.start(copy);

  // The queries arrive with the first stage.
  Shared stage = pipeline.acquire();
  if (active) state.load();
  if constexpr (Traits::kRelative) {
    pipeline.fill(copy);
    if (active) state.relative.start(state.q, stage);
    stage = pipeline.acquire();
  }
#pragma unroll 1
  for (int left = p.tokens; left > 0; left -= kKeys) {
    pipeline.fill(copy);
    if (active) state.consume(stage, rows_within(left, kKeys), p.log2_scale);
    if (Traits::kRelative || left > kKeys) stage = pipeline.acquire();
  }
  if (!active) return;
  state.normalise();
  if constexpr (Traits::kRelative) state.relative.finish(state.out, stage);
  const Assignment done(p);  // worked out again, to free its registers for the loop
  Element* out = p.out + ((done.image * p.queries + done.query) * p.heads + done.head) * p.padded;
  state.store(out, p.heads * p.padded, p.queries - done.query, p.head_dim);
}

int64_t grid_slots(const AttentionParams& p) { return int64_t{p.grid_rows} + p.grid_columns + 2; }

template <class Traits>
void launch(AttentionParams p, const Launcher& launcher) {
  const int spare_bytes = launcher.shared_limit() - kMinStages * Traits::kStageBytes;
  const bool shares_slots = Traits::kRelative && grid_slots(p) > kMaxSlots;
  const int most_warps =
      shares_slots ? 1 : std::clamp(spare_bytes / Traits::kWarpBytes, 1, kMaxWarps);
  const int query_steps = ceil_div(p.queries, kStep);
  p.query_blocks = ceil_div(query_steps, most_warps);
  const int warps = ceil_div(query_steps, p.query_blocks);

  // A third stage is worth having only while two blocks still share a multiprocessor.
  const int warp_bytes = warps * Traits::kWarpBytes;
  p.stages = 2 * (warp_bytes + 3 * Traits::kStageBytes) <= launcher.shared_limit() ? 3 : kMinStages;
  const int fills = ceil_div(p.tokens, kKeys) + (Traits::kRelative ? 2 : 0);
  launcher.with_type([&](auto type) {
    launcher.launch(attention_kernel<decltype(type), Traits>, p.images * p.heads * p.query_blocks,
                    warps * kWarp, warp_bytes + std::min(p.stages, fills) * Traits::kStageBytes, p);
  });
}

template <int Slots>
void launch_for_head(const AttentionParams& p, const Launcher& launcher) {
  if constexpr (Slots == 0) {
    if (p.head_dim <= 32) return launch<AttentionTraits<32, Slots>>(p, launcher);
  }
  if (p.head_dim <= 64) return launch<AttentionTraits<64, Slots>>(p, launcher);
  launch<AttentionTraits<kMaxHeadDim, Slots>>(p, launcher);
}

}  // namespace

void flash_attention(AttentionParams params, const Launcher& launcher) {
  params.padded = round_up(params.head_dim, kVector);
  narrow(int64_t{params.heads} * 3 * params.padded);  // the kernel's row length
  params.log2_scale = std::numbers::log2e / std::sqrt(double(params.head_dim));
  if (!params.key_tables) return launch_for_head<0>(params, launcher);
  if (grid_slots(params) <= kFewSlots) return launch_for_head<kFewSlots>(params, launcher);
  launch_for_head<kMaxSlots>(params, launcher);
}

}  // namespace s4ext::cuda
