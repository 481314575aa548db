// Turns rows of floats into codes, a group at a time, as kernels.h defines them.
#pragma once

namespace s4ext::cpu {
namespace {

constexpr int64_t kLargestGroup = std::max(kRowGroup, kCutGroup);
constexpr int64_t kStripColumns = kTileVectors * kLanes;

struct Coding {
  float step, zero;
};

// One group's part of the scratch, for whole tiles of rows.
struct Codes {
  Matrix<uint32_t> words;
  uint32_t* ones;  // a row whose dot product is the sum of the group's weights
  Coding* codings;

  Codes(Arena& arena, const Group& group, int64_t rows) {
    const int64_t ld = code_words(round_up(group.count, kBlockInputs));
    ones = arena.take<uint32_t>(ld);
    words = {arena.take<uint32_t>(round_up(rows, kTileRows) * ld), ld};
    codings = arena.take<Coding>(round_up(rows, kTileRows));
  }
};

// The scratch starts with a strip's sums over the groups so far.
inline float* take_totals(Arena& arena, const Int8Layer& layer, int64_t rows) {
  return arena.take<float>(layer.groups.size() > 1 ? round_up(rows, kTileRows) * kStripColumns : 0);
}

inline size_t scratch_bytes(const Int8Layer& layer, int64_t rows) {
  Arena arena;
  take_totals(arena, layer, rows);
  for (const Group& group : layer.groups) Codes(arena, group, rows);
  return arena.used();
}

// The range of some floats and 0, found on their bits: unlike a float maximum, that keeps a NaN.
struct Range {
  Ints high = {};
  Words low = Words{} + 0x80000000;

  S4EXT_INLINE void add(Ints other_high, Words other_low) {
    high = high > other_high ? high : other_high;
    low = low > other_low ? low : other_low;
  }

  template <int kDistance = kLanes / 2>
  S4EXT_INLINE void join_lanes() {
    add((Ints)swap_lanes<kDistance>((Floats)high, kAllLanes),
        (Words)swap_lanes<kDistance>((Floats)low, kAllLanes));
    if constexpr (kDistance > 1) join_lanes<kDistance / 2>();
  }
};

// What becomes the code 0, and so fills a row's last word.
constexpr float kPadding = -std::numeric_limits<float>::infinity();

S4EXT_INLINE void encode(const float* values, int64_t count, float inverse, float zero,
                         uint32_t* to) {
  for (int64_t input = 0; input < count; input += kBlockInputs, to += code_words(kBlockInputs)) {
    Block block;
    S4EXT_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      block[v] = fma(load_vector<Floats>(values + input + v * kLanes), splat(inverse), splat(zero));
    }
    store_codes(to, block);
  }
}

template <class Element>
void quantise_group(Matrix<const Element> x, int64_t rows, const float* factors, int64_t count,
                    const Codes codes) {
  alignas(kCacheLine) float smoothed[kTileRows][kLargestGroup];
  for (float* row : smoothed) std::fill(row + count, row + round_up(count, kBlockInputs), kPadding);
  std::fill_n(smoothed[0], count, 1);
  encode(smoothed[0], count, 1, 0, codes.ones);
  for (int64_t first = 0; first < rows; first += kTileRows) {
    const Element* from[kTileRows];
    tile_rows(x, first, rows, from);
    Range ranges[kTileRows];
    for_each_vector(
        count, S4EXT_VISITOR(int64_t input, int lanes) {
          const Floats factor = load(factors + input, lanes);
          S4EXT_UNROLL
          for (int r = 0; r < kTileRows; ++r) {
            const Floats value = load(from[r] + input, lanes) * factor;
            ranges[r].add((Ints)value, (Words)value);
            store_vector(smoothed[r] + input, first_lanes(value, lanes, kPadding));
          }
        });
    float inverses[kTileRows];
    S4EXT_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      ranges[r].join_lanes();
      const float low = ((Floats)ranges[r].low)[0], span = ((Floats)ranges[r].high)[0] - low;
      // The last term makes an infinite span NaN.
      const float step = std::max(span, kLeastSpan) / 255 + (span - span);
      inverses[r] = 1 / step;
      codes.codings[first + r] = {step, -low * inverses[r] + kRounder - kRounder};
    }
    for (int r = 0; r < kTileRows; ++r) {
      encode(smoothed[r], count, inverses[r], codes.codings[first + r].zero,
             codes.words.row(first + r));
    }
  }
}

// Calls visit(matrix) with the matrix in its own type.
template <class Visit>
S4EXT_INLINE void with_type(AnyRows rows, const Visit& visit) {
  if (rows.is_bf16) return visit(matrix_of<Bf16>(Rows{rows.data, rows.ld}));
  visit(matrix_of<float>(Rows{rows.data, rows.ld}));
}

inline void quantise(const Int8Layer& layer, AnyRows x, int64_t rows, void* scratch) {
  Arena arena(scratch);
  take_totals(arena, layer, rows);
  for (const Group& group : layer.groups) {
    const Codes codes(arena, group, rows);
    const float* factors = layer.layer.int8.factors + group.begin;
    with_type(
        x, S4EXT_VISITOR(auto matrix) {
          quantise_group(matrix.from(0, group.begin), rows, factors, group.count, codes);
        });
  }
}

}  // namespace
}  // namespace s4ext::cpu
