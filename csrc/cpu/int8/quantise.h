// Turns rows of floats into codes, a group at a time, as kernels.h defines them.
#pragma once

namespace s4ext::cpu {
namespace {

constexpr int64_t kLargestGroup = std::max(kRowGroup, kCutGroup);
constexpr int64_t kStripColumns = kTileVectors * kLanes;

struct Coding {
  float step, zero;
};

// A tile's rows take turns with runs of so many inputs, so that one pointer walks them all.
constexpr int64_t kRunInputs = 64, kRunWords = code_words(kRunInputs);

// One group's part of the scratch, for whole tiles of rows.
struct Codes {
  int64_t row_words;
  uint32_t* words;  // [tile, run, row, word]
  Coding* codings;

  Codes(Arena& arena, const Group& group, int64_t rows)
      : row_words(ceil_div(group.count, kRunInputs) * kRunWords),
        words(arena.take<uint32_t>(round_up(rows, kTileRows) * row_words)),
        codings(arena.take<Coding>(round_up(rows, kTileRows))) {}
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

// What becomes the code 0, and so fills a row's last run.
constexpr float kPadding = -std::numeric_limits<float>::infinity();

S4EXT_INLINE void encode_run(const float* values, float inverse, float zero, uint32_t* to) {
  S4EXT_UNROLL
  for (int64_t input = 0; input < kRunInputs; input += kBlockInputs) {
    Block block;
    S4EXT_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      block[v] = fma(load_vector<Floats>(values + input + v * kLanes), splat(inverse), splat(zero));
    }
    store_codes(to + code_words(input), block);
  }
}

// One group of the tile at row `first`. `visit(emit)` calls emit(r, input, lanes, values) for it.
template <class Visit>
S4EXT_INLINE void quantise_tile(int64_t count, const Codes& codes, int64_t first,
                                const Visit& visit) {
  // Rows that lay a power of two apart would share their sets of the cache.
  alignas(kCacheLine) float smoothed[kTileRows][kLargestGroup + kPanelWidth];
  for (int64_t input = round_up(count, kLanes); input % kRunInputs; input += kLanes) {
    for (float* row : smoothed) store_vector(row + input, splat(kPadding));
  }
  Range ranges[kTileRows];
  visit(S4EXT_VISITOR(int r, int64_t input, int lanes, Floats values) {
    ranges[r].add((Ints)values, (Words)values);
    store_vector(smoothed[r] + input, first_lanes(values, lanes, kPadding));
  });
  float inverses[kTileRows], zeros[kTileRows];
  S4EXT_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    ranges[r].join_lanes();
    const float low = ((Floats)ranges[r].low)[0], span = ((Floats)ranges[r].high)[0] - low;
    // The last term makes an infinite span NaN.
    const float step = std::max(span, kLeastSpan) / 255 + (span - span);
    inverses[r] = 1 / step;
    zeros[r] = -low * inverses[r] + kRounder - kRounder;
    codes.codings[first + r] = {step, zeros[r]};
  }
  uint32_t* to = codes.words + first * codes.row_words;
  for (int64_t input = 0; input < count; input += kRunInputs) {
    S4EXT_UNROLL
    for (int r = 0; r < kTileRows; ++r, to += kRunWords) {
      encode_run(smoothed[r] + input, inverses[r], zeros[r], to);
    }
  }
}

template <bool kNormalises, class T>
void quantise_rows(const Int8Layer& layer, Matrix<const T> x, const Norm norm, int64_t rows,
                   Columns inputs, void* scratch) {
  for (int64_t first = 0; first < rows; first += kTileRows) {
    const T* from[kTileRows];
    tile_rows(x, first, rows, from);
    Floats mean[kTileRows], scale[kTileRows] = {};
    if constexpr (kNormalises) measure_tile(from, inputs.end, norm, mean, scale);
    Arena arena(scratch);
    take_totals(arena, layer, rows);
    for (const Group group : layer.groups) {
      const Codes codes(arena, group, rows);
      if (group.begin < inputs.begin) continue;
      if (group.begin >= inputs.end) break;
      const float* factors = layer.layer.int8.factors + group.begin;
      quantise_tile(
          group.count, codes, first, S4EXT_VISITOR(const auto& emit) {
            for_each_vector(
                group.count, S4EXT_VISITOR(int64_t input, int lanes) {
                  const int64_t column = group.begin - inputs.begin + input;
                  Floats factor = load(factors + input, lanes), bias;
                  if constexpr (kNormalises) {
                    bias = load(static_cast<const T*>(norm.bias) + column, lanes) * factor;
                    factor *= load(static_cast<const T*>(norm.weight) + column, lanes);
                  }
                  S4EXT_UNROLL
                  for (int r = 0; r < kTileRows; ++r) {
                    const Floats value = load(from[r] + column, lanes);
                    if constexpr (kNormalises) {
                      prefetch(from[r], column + 2 * kTileRows * x.ld);
                      emit(r, input, lanes, fma((value - mean[r]) * scale[r], factor, bias));
                    } else {
                      __builtin_prefetch(address_of(from[r], column + kTileRows * x.ld));
                      emit(r, input, lanes, value * factor);
                    }
                  }
                });
          });
    }
  }
}

// Calls visit(matrix) with the matrix in its own type.
template <class Visit>
S4EXT_INLINE void with_type(AnyRows rows, const Visit& visit) {
  if (rows.is_bf16) return visit(matrix_of<Bf16>(Rows{rows.data, rows.ld}));
  visit(matrix_of<float>(Rows{rows.data, rows.ld}));
}

inline void quantise(const Int8Layer& layer, AnyRows x, const Norm& norm, int64_t rows,
                     int64_t begin, int64_t end, void* scratch) {
  with_type(
      x, S4EXT_VISITOR(auto matrix) {
        if (norm.weight)
          return quantise_rows<true>(layer, matrix, norm, rows, {begin, end}, scratch);
        quantise_rows<false>(layer, matrix, norm, rows, {begin, end}, scratch);
      });
}

}  // namespace
}  // namespace s4ext::cpu
