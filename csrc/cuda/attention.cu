// Attention with an online softmax: scores live and die in registers.
//
// A warp owns 16 queries of one head, and a block as many warps as spread the queries evenly. Keys
// and values arrive 64 a stage, and the last stage is taken 16 at a time. So both sides are padded
// to 16 only: 17, 50, 65 and 197 tokens cost 32, 64, 80 and 208.
// Queries and keys are those of a group of tokens (windows.h).
#include <cfloat>
#include <cmath>
#include <numbers>
#include <type_traits>

#include "cuda/relative.h"
#include "cuda/windows.h"

namespace s4ext::cuda {
namespace {

constexpr int kKeys = 64;  // in a stage

// The kinds of attention. Relative positions take slots (relative.h); 32 hold a grid of 14x14.
template <int Slots, class Tokens>
struct KindOf {
  static constexpr int kSlots = Slots;
  using Group = Tokens;
};

struct Plain : KindOf<0, WholeImage> {};
struct Sized : KindOf<0, WholeImage> {};
struct SmallGrid : KindOf<32, WholeImage> {};
struct LargeGrid : KindOf<kMaxSlots, WholeImage> {};
struct Windowed : KindOf<0, Window> {};

// A stage holds keys, values, and the keys' marks or a tile of a window's bias. With relative
// positions, the first and the last hold a pair of tables instead.
template <int Dim, class Kind>
struct AttentionTraits : Kind {
  using Kind::kSlots;
  static constexpr int kDim = Dim;
  static constexpr bool kRelative = kSlots > 0, kWindowed = std::is_same_v<Kind, Windowed>;
  static constexpr bool kSized = std::is_same_v<Kind, Sized>;
  static constexpr int kMaxWarps = kWindowed ? 4 : 8;
  static constexpr int kTileBytes = kKeys * Swizzled<Dim>::kRowBytes;
  static constexpr int kStageBytes =
      2 * kTileBytes + (kRelative ? kKeys * Padded<kSlots>::kRowBytes : 0) +
      (kWindowed ? kMaxWarps * kStep * Swizzled<kKeys>::kRowBytes : 0);
  // A warp's own memory holds its queries, followed by the scratch of its relative terms.
  static constexpr int kQueryBytes = kStep * Swizzled<Dim>::kRowBytes;
  static constexpr int kWarpBytes = kQueryBytes + RelativeTerms<Bf16, Dim, kSlots>::kScratchBytes;
  static constexpr int kWarpsPerMultiprocessor = Dim <= 64 && kSlots <= SmallGrid::kSlots ? 16 : 8;
  // Keys scored between two rescalings. Further terms leave few registers for a whole stage.
  static constexpr int kSpan =
      kRelative || ((kWindowed || kSized) && Dim == 64) ? kKeys / 2 : kKeys;
  static_assert(kKeys == 2 * kTableRows);
};

// Neighbouring blocks take the same head, whose keys and values they then share in L2.
template <class Group>
struct Assignment {
  Group group;
  int head, block_query, query;

  // A block works this out wherever it needs it, which leaves the main loop its registers.
  static S4EXT_DEVICE Assignment of_block(const AttentionParams& p) {
    const auto [group_head, query_block] = p.by_query_blocks.split(pinned(block_index()));
    const auto [group, head] = p.by_heads.split(group_head);
    const int block_query = query_block * (block_threads() / kWarp) * kStep;
    return {{p, group}, int(head), block_query, block_query + int(warp_index()) * kStep};
  }
};

// A warp starts to copy its queries.
template <class Traits, class Group>
S4EXT_DEVICE void copy_queries(Shared tile, const Assignment<Group>& task,
                               const AttentionParams& p) {
  const auto copy = [&](unsigned offset, int row, int column, int bytes) {
    const int token = task.group.token(task.query + row);
    const bool exists = task.query + row < p.queries && !Group::is_padding(token);
    const Element* from = p.q.token(task.group.image, Group::is_padding(token) ? 0 : token);
    copy_async(tile + offset, from + (task.head * p.head_ld + column), exists ? bytes : 0);
  };
  for_each_vector<Traits::kDim>(kStep, p.head_dim, lane_index(), kWarp, copy);
}

// The whole block starts to fill `rows` rows of a stage, from the key at `first`.
template <class Traits>
S4EXT_DEVICE void copy_keys(Shared stage, int first, int rows, const AttentionParams& p) {
  using Group = typename Traits::Group;
  const auto task = Assignment<Group>::of_block(p);
  const auto copy = [&](unsigned offset, int row, int column, int bytes) {
    const int token = task.group.token(first + row);
    const bool padding = Group::is_padding(token);
    const Element* key = p.k.token(task.group.image, padding ? 0 : token);
    const Element* value = p.v.token(task.group.image, padding ? 0 : token);
    if (padding && p.windows.padding_key) {
      key = p.windows.padding_key;
      value = p.windows.padding_value;
    }
    if (first + row >= p.keys || (padding && !p.windows.padding_key)) bytes = 0;
    column += task.head * p.head_ld;
    copy_async(stage + offset, key + column, bytes);
    copy_async(stage + Traits::kTileBytes + offset, value + column, bytes);
  };
  for_each_vector<Traits::kDim>(rows, p.head_dim, thread_index(), block_threads(), copy);
  if constexpr (Traits::kWindowed) {
    const Matrix bias = p.windows.bias;
    const int64_t row = int64_t{task.head} * p.queries + task.block_query;
    copy_rows_async<kKeys>(stage + 2 * Traits::kTileBytes, block_threads() / kWarp * kStep,
                           {bias.data + row * bias.ld + first, bias.ld},
                           p.queries - task.block_query, p.keys - first);
  }
}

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

  const AttentionParams& p;
  Shared tile;  // the queries, and in the end the outputs
  RelativeTerms<Type, Traits::kDim, Traits::kSlots> relative;
  Fragment q[kSquares] = {};
  Square out[kSquares] = {};
  // The largest score so far, unscaled. It is finite, since a bias may rule out all the first keys.
  float peak[2] = {-FLT_MAX, -FLT_MAX};
  float total[2] = {};  // this lane's share of the weights' sum

  S4EXT_DEVICE void load() {
#pragma unroll
    for (int k = 0; k < kSquares; ++k) q[k] = load_left<Layout>(tile, 0, k * kStep);
  }

  // Takes a stage, when `left` keys remain: whole spans, and then the rest 16 at a time.
  S4EXT_DEVICE void consume(Shared stage, int left) {
    constexpr int kSpan = Traits::kSpan;
    const int valid = rows_within(left, kKeys);
    int first = 0;
#pragma unroll 1
    for (; first < kKeys && valid - first > kSpan - kStep; first += kSpan) {
      attend<kSpan / kStep>(stage, p.keys - left, first, valid);
    }
#pragma unroll 1
    for (; first < valid; first += kStep) attend<1>(stage, p.keys - left, first, valid);
  }

  // Takes `Count` steps of 16 keys from row `first` of a stage whose first `valid` rows exist.
  template <int Count>
  S4EXT_DEVICE void attend(Shared stage, int stage_key, int first, int valid) {
    const Shared values = stage + Traits::kTileBytes, marks = values + Traits::kTileBytes;
    Square scores[Count] = {};
    if constexpr (Traits::kSized) start_at_size_terms(scores, stage_key + first);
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
    if constexpr (Traits::kWindowed) add_window_terms(scores, marks, stage_key, first);
    mask(scores[Count - 1], valid - first - (Count - 1) * kStep);
    exponentiate(scores, p.log2_scale);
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

  // Keys past the last take its size, and are masked later.
  template <int Count>
  S4EXT_DEVICE void start_at_size_terms(Square (&scores)[Count], int first_key) const {
    const unsigned image = Assignment<WholeImage>::of_block(p).group.image;
    const float scale = std::numbers::ln2_v<float> * p.inverse_scale;
    const int own = first_key + 2 * pinned(quad_member());
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i) {
      const float size = p.sizes.of<Type>(image, clamp(own + i / 2 * 8 + i % 2, 0, p.keys - 1));
      float (&tile)[4] = scores[i / 4].tile[i / 2 % 2];
      tile[i % 2] = tile[2 + i % 2] = fast_log2(size) * scale;
    }
  }

  // Scores are not yet scaled, so these terms are divided by the scale.
  template <int Count>
  S4EXT_DEVICE void add_window_terms(Square (&scores)[Count], Shared bias, int stage_key,
                                     int first) const {
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      scores[n].template add_scaled<Type>(
          load_left<Swizzled<kKeys>>(bias, pinned(warp_index()) * kStep, first + n * kStep),
          p.inverse_scale);
    }
    const auto task = Assignment<Window>::of_block(p);
    task.group.mask(scores, task.query, stage_key + first, kMasked * p.inverse_scale);
  }

  S4EXT_DEVICE void normalise() {
    const auto add = [](float a, float b) { return a + b; };
    scale_rows(
        {fast_reciprocal(across_quad(total[0], add)), fast_reciprocal(across_quad(total[1], add))});
  }

  // Goes through shared memory so that each lane stores whole vectors.
  S4EXT_DEVICE void store() const {
    using Group = typename Traits::Group;
    const auto task = Assignment<Group>::of_block(p);
    Element* to =
        p.out + (int64_t{task.group.image} * p.image_queries * p.heads + task.head) * p.padded;
    const int ld = p.heads * p.padded;
    constexpr int kPerRow = Traits::kDim / kVector;
    warp_barrier();
#pragma unroll
    for (int d = 0; d < kSquares; ++d) out[d].template store<Type, Layout>(tile, d * kStep);
    warp_barrier();
#pragma unroll
    for (int first = 0; first < kStep; first += kWarp / kPerRow) {
      const int row = first + lane_index() / kPerRow, column = lane_index() % kPerRow * kVector;
      const Vector vector = load_shared(tile + Layout::offset(row, column));
      const int token = task.group.token(task.query + row);
      if (task.query + row < p.queries && !Group::is_padding(token) && column < p.head_dim) {
        store_global(to + int64_t{token} * ld + column, vector);
      }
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

template <class Type, class Traits>
__global__ void __launch_bounds__(Traits::kMaxWarps* kWarp,
                                  Traits::kWarpsPerMultiprocessor / Traits::kMaxWarps)
    attention_kernel(const __grid_constant__ AttentionParams p) {
  const auto task = Assignment<typename Traits::Group>::of_block(p);
  const bool active = task.query < p.queries;
  const Shared own = shared_memory() + warp_index() * Traits::kWarpBytes;
  Queries<Type, Traits> state{p, own, {p, task.block_query, task.query, own + Traits::kQueryBytes}};
  copy_queries<Traits>(own, task, p);

  int next = Traits::kRelative ? -kKeys : 0;
  const auto copy = [&](Shared stage) {
    if (next >= 0 && next < p.keys) {
      const int rows = (rows_within(p.keys - next, kKeys) + kStep - 1) / kStep * kStep;
      copy_keys<Traits>(stage, next, rows, p);
      state.relative.mark_keys(stage + 2 * Traits::kTileBytes, next, rows);
    } else if constexpr (Traits::kRelative) {
      if (next >= p.keys + kKeys) return;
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
  for (int left = p.keys; left > 0; left -= kKeys) {
    pipeline.fill(copy);
    if (active) state.consume(stage, left);
    if (Traits::kRelative || left > kKeys) stage = pipeline.acquire();
  }
  if (!active) return;
  state.normalise();
  if constexpr (Traits::kRelative) state.relative.finish(state.out, stage);
  state.store();
}

int64_t grid_slots(const AttentionParams& p) { return int64_t{p.grid_rows} + p.grid_columns + 2; }

template <class Traits>
void launch(AttentionParams p, const Launcher& launcher) {
  const int spare_bytes = launcher.shared_limit() - kMinStages * Traits::kStageBytes;
  const bool shares_slots = Traits::kRelative && grid_slots(p) > kMaxSlots;
  const int most_warps =
      shares_slots ? 1 : std::clamp(spare_bytes / Traits::kWarpBytes, 1, Traits::kMaxWarps);
  const int query_steps = ceil_div(p.queries, kStep);
  const int query_blocks = ceil_div(query_steps, most_warps);
  const int warps = ceil_div(query_steps, query_blocks);
  p.by_query_blocks = Divisor(query_blocks);
  const int64_t groups = p.images * p.windows.across.value * p.windows.across.value;

  // A third stage is worth having only while two blocks still share a multiprocessor.
  const int warp_bytes = warps * Traits::kWarpBytes;
  p.stages = 2 * (warp_bytes + 3 * Traits::kStageBytes) <= launcher.shared_limit() ? 3 : kMinStages;
  const int fills = ceil_div(p.keys, kKeys) + (Traits::kRelative ? 2 : 0);
  launcher.with_type([&](auto type) {
    launcher.launch(attention_kernel<decltype(type), Traits>, groups * p.heads * query_blocks,
                    warps * kWarp, warp_bytes + std::min(p.stages, fills) * Traits::kStageBytes, p);
  });
}

template <class Kind>
void launch_for_head(const AttentionParams& p, const Launcher& launcher) {
  if constexpr (Kind::kSlots == 0) {
    if (p.head_dim <= 32) return launch<AttentionTraits<32, Kind>>(p, launcher);
  }
  if (p.head_dim <= 64) return launch<AttentionTraits<64, Kind>>(p, launcher);
  launch<AttentionTraits<kMaxHeadDim, Kind>>(p, launcher);
}

}  // namespace

void flash_attention(AttentionParams params, const Launcher& launcher) {
  params.padded = round_up(params.head_dim, kVector);
  narrow(int64_t{params.heads} * params.head_ld);  // the kernel's offsets within a token
  params.image_queries = params.queries;
  params.by_heads = Divisor(params.heads);
  params.inverse_scale = std::sqrt(double(params.head_dim));
  params.log2_scale = std::numbers::log2e / std::sqrt(double(params.head_dim));
  if (params.windows.bias.data) {
    params.queries = params.keys = params.windows.size.value * params.windows.size.value;
    return launch_for_head<Windowed>(params, launcher);
  }
  if (params.sizes.data) return launch_for_head<Sized>(params, launcher);
  if (!params.key_tables) return launch_for_head<Plain>(params, launcher);
  if (grid_slots(params) <= SmallGrid::kSlots) return launch_for_head<SmallGrid>(params, launcher);
  launch_for_head<LargeGrid>(params, launcher);
}

}  // namespace s4ext::cuda
