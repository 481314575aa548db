// What every kind of attention does for one head: scores, softmax and the mix of values.
#pragma once

namespace s4ext::cpu {
namespace {

// Queries whose scores are held at once: enough to repay fetching the keys, or all of a window's.
constexpr int64_t kQueryBlock = 9 * kTileRows;

// Writes exp2(scale * (score - largest)) for a tile of queries, and the reciprocal of each sum.
// The largest scores go to `peaks`, unless that is null.
template <int kRows, class Op>
S4EXT_INLINE void softmax_tile(Matrix<float> scores, int64_t keys, float scale, Matrix<Op> weights,
                               float* reciprocals, float* peaks) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  Floats shift[kRows], sum[kRows] = {};
  S4EXT_UNROLL
  for (Floats& largest : shift) largest = splat(kLowest);
  for_each_vector(
      keys, S4EXT_VISITOR(int64_t key, int lanes) {
        S4EXT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          shift[r] = max(shift[r], first_lanes(load(scores.row(r) + key, kLanes), lanes, kLowest));
        }
      });
  S4EXT_UNROLL
  for (Floats& largest : shift) largest = max_lanes(largest);
  if (peaks) {
    S4EXT_UNROLL
    for (int r = 0; r < kRows; ++r) peaks[r] = shift[r][0];
  }
  const auto weigh = S4EXT_VISITOR(int r, int64_t key) {
    return exp2<Op>(load(scores.row(r) + key, kLanes) - shift[r], scale);
  };
  int64_t key = 0;
#ifdef S4EXT_BF16_DOT
  // Two vectors are rounded for the price of one.
  for (; key + 2 * kLanes <= keys; key += 2 * kLanes) {
    S4EXT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TileRow<2> pair = {{weigh(r, key), weigh(r, key + kLanes)}, kLanes};
      sum[r] += pair.values[0] + pair.values[1];
      pair.store_padded(weights.row(r) + key);
    }
  }
#endif
  for_each_vector(
      keys - key, S4EXT_VISITOR(int64_t further, int lanes) {
        S4EXT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats weight = first_lanes(weigh(r, key + further), lanes, 0);
          sum[r] += weight;
          store(weights.row(r) + key + further, weight, kLanes);
        }
      });
  S4EXT_UNROLL
  for (int r = 0; r < kRows; ++r) reciprocals[r] = 1 / sum_lanes(sum[r])[0];
}

template <class Element>
struct NormalisedInto {
  static constexpr bool kTakesPadding = false;
  Matrix<Element> to;
  const float* reciprocals;

  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column, auto values) const {
    values.apply(S4EXT_VISITOR(Floats v) { return v * reciprocals[row]; });
    values.store_to(to.row(row) + column);
  }
};

// What an image's sizes add to its scores, which are not yet divided by sqrt(head_dim).
template <class T>
void write_size_terms(Sizes sizes, int64_t image, int64_t keys, int64_t head_dim, float* terms) {
  const float scale = std::sqrt(static_cast<float>(head_dim));
  for (int64_t key = 0; key < keys; ++key)
    terms[key] = std::log(size_of<T>(sizes, image, key)) * scale;
}

// A worker's scratch for one head. After `pack`, each block of up to kQueryBlock queries goes
// through `score`, `softmax` and `mix`.
template <class Op>
struct Head {
  int64_t key_count, value_count, head_dim;  // the caller fills in values and weights past the keys
  int64_t key_dim;
  Panels<Op> keys, values;
  Matrix<float> scores;
  Matrix<Op> weights;
  float* reciprocals;

  Head(Arena& arena, int64_t key_count, int64_t value_count, int64_t head_dim)
      : Head(arena, key_count, value_count, head_dim, head_dim) {}

  Head(Arena& arena, int64_t key_count, int64_t value_count, int64_t head_dim, int64_t key_dim)
      : key_count(key_count),
        value_count(value_count),
        head_dim(head_dim),
        key_dim(key_dim),
        keys(arena.panels<Op>(key_count, key_dim)),
        values(arena.panels<Op>(head_dim, value_count)),
        scores(arena.matrix<float>(kQueryBlock, key_count)),
        weights(arena.matrix<Op>(kQueryBlock, value_count + kLanes)),
        reciprocals(arena.take<float>(kQueryBlock)) {}

  template <class Source>
  void pack(Source k, Source v) const {
    pack_rows(k, key_count, key_dim, keys);
    pack_columns(v, key_count, head_dim, values);
  }

  // `emit` must leave its results in `scores`, not yet divided by sqrt(head_dim).
  template <class Emit>
  void score(Matrix<Op> q, int64_t count, const Emit& emit) const {
    multiply(q, count, keys, {0, key_count}, kNoBias, OneCut{key_dim}, emit);
  }

  // Each score starts at its key's term, if there are any.
  void score_from(const float* terms, Matrix<Op> q, int64_t count) const {
    multiply(q, count, keys, {0, key_count}, terms, OneCut{key_dim}, IntoScratch<float>{scores});
  }

  void softmax(int64_t count, float* peaks = nullptr) const {
    const float scale = std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(head_dim));
    for (int64_t row = 0; row < count; row += kTileRows) {
      const Matrix<float> from = scores.from(row);
      const Matrix<Op> to = weights.from(row);
      float *own = reciprocals + row, *own_peaks = peaks ? peaks + row : nullptr;
      if (row + 1 == count) return softmax_tile<1>(from, key_count, scale, to, own, own_peaks);
      softmax_tile<kTileRows>(from, key_count, scale, to, own, own_peaks);
    }
  }

  template <class Element>
  void mix(int64_t count, Matrix<Element> to) const {
    multiply(weights, count, values, {0, head_dim}, kNoBias, OneCut{value_count},
             NormalisedInto<Element>{to, reciprocals});
  }
};

}  // namespace
}  // namespace s4ext::cpu
