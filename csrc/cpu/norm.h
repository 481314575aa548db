// Layer normalisation: on its own, and as the way rows enter the scratch of the other kernels.
#pragma once

namespace s4ext::cpu {
namespace {

// Calls visit(column, lanes) for each vector of a row, with `lanes` constant for the whole ones.
template <class Visit>
S4EXT_INLINE void for_each_vector(int64_t width, const Visit& visit) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) visit(column, kLanes);
  if (column < width) visit(column, static_cast<int>(width - column));
}

// `sums` is padded to whole vectors.
template <class Element>
void add_row(float* sums, const Element* row, int64_t width, float weight) {
  for_each_vector(
      width, S4EXT_VISITOR(int64_t column, int lanes) {
        const Floats sum = load(sums + column, kLanes);
        store(sums + column, fma(load(row + column, lanes), splat(weight), sum), kLanes);
      });
}

template <class T>
void store_mean(T* to, const float* sums, int64_t width, float total) {
  for_each_vector(
      width, S4EXT_VISITOR(int64_t column, int lanes) {
        store(to + column, load(sums + column, kLanes) / total, lanes);
      });
}

// The mean of each of a tile's rows, and the reciprocal of its deviation. Working on all of them at
// once hides the latency of the sums. A mean can dwarf the spread, so it is summed as an offset
// from the row's first value, and the variance takes a second pass. `scale` starts as zeros.
template <class Element>
S4EXT_INLINE void measure_tile(const Element* const (&rows)[kTileRows], int64_t width,
                               const Norm& norm, Floats (&mean)[kTileRows],
                               Floats (&scale)[kTileRows]) {
  const float share = 1.0f / static_cast<float>(width);
  Floats offset[kTileRows] = {};
  S4EXT_UNROLL
  for (int r = 0; r < kTileRows; ++r) mean[r] = splat(load(rows[r], 1)[0]);
  for_each_vector(
      width, S4EXT_VISITOR(int64_t column, int lanes) {
        S4EXT_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          offset[r] += first_lanes(load(rows[r] + column, lanes) - mean[r], lanes, 0);
        }
      });
  S4EXT_UNROLL
  for (int r = 0; r < kTileRows; ++r) mean[r] += sum_lanes(offset[r]) * share;
  for_each_vector(
      width, S4EXT_VISITOR(int64_t column, int lanes) {
        S4EXT_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          const Floats centred = first_lanes(load(rows[r] + column, lanes) - mean[r], lanes, 0);
          scale[r] = fma(centred, centred, scale[r]);
        }
      });
  S4EXT_UNROLL
  for (int r = 0; r < kTileRows; ++r) {
    scale[r] = splat(1 / std::sqrt(sum_lanes(scale[r])[0] * share + norm.eps));
  }
}

// Calls emit(r, column, values) for a tile's rows, normalised. T is the type of the norm's weights.
template <class T, class Element, class Emit>
S4EXT_INLINE void normalise_tile(const Element* const (&rows)[kTileRows], int64_t width,
                                 const Norm& norm, const Emit& emit) {
  Floats mean[kTileRows], scale[kTileRows] = {};
  measure_tile(rows, width, norm, mean, scale);
  const auto *weights = static_cast<const T*>(norm.weight),
             *biases = static_cast<const T*>(norm.bias);
  for_each_vector(
      width, S4EXT_VISITOR(int64_t column, int lanes) {
        const Floats weight = load(weights + column, lanes), bias = load(biases + column, lanes);
        S4EXT_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          emit(r, column, fma((load(rows[r] + column, lanes) - mean[r]) * scale[r], weight, bias));
        }
      });
}

// The same if there is a norm, and else with the rows as they are.
template <class T, class Emit>
S4EXT_INLINE void visit_tile(const T* const (&rows)[kTileRows], int64_t width, const Norm& norm,
                             const Emit& emit) {
  if (norm.weight) {
    normalise_tile<T>(rows, width, norm, emit);
  } else {
    for_each_vector(
        width, S4EXT_VISITOR(int64_t column, int lanes) {
          for (int r = 0; r < kTileRows; ++r) emit(r, column, load(rows[r] + column, lanes));
        });
  }
}

// The rows of the tile at `first`. The last row stands in for those past the end.
template <class T, class Source = Matrix<const T>>
S4EXT_INLINE void tile_rows(Source x, int64_t first, int64_t count, const T* (&rows)[kTileRows]) {
  for (int r = 0; r < kTileRows; ++r) rows[r] = x.row(std::min(first + r, count - 1));
}

// Copies `count` rows into a product's left operand, through the norm if there is one.
template <class T, template <class> class Source>
void stage_rows(Source<const T> x, int64_t count, int64_t width, const Norm& norm,
                Matrix<Operand<T>> to) {
  for (int64_t first = 0; first < count; first += kTileRows) {
    const T* rows[kTileRows];
    tile_rows(x, first, count, rows);
    if constexpr (std::is_same_v<decltype(x), Gathered<const T>>) {
      prefetch_rows(x, first + 2 * kTileRows, std::min(first + 3 * kTileRows, count), width);
    }
    const auto emit = S4EXT_VISITOR(int r, int64_t column, Floats values) {
      store(to.row(first + r) + column, values, kLanes);
    };
    visit_tile(rows, width, norm, emit);
  }
}

// Normalises `width` columns of a scratch in place, and leaves the columns beside them alone.
template <class T>
void normalise_rows(Matrix<Operand<T>> x, int64_t count, int64_t width, const Norm& norm) {
  for (int64_t first = 0; first < count; first += kTileRows) {
    const Operand<T>* rows[kTileRows];
    tile_rows({x.data, x.ld}, first, count, rows);
    normalise_tile<T>(
        rows, width, norm, S4EXT_VISITOR(int r, int64_t column, Floats values) {
          if (first + r < count)
            store(x.row(first + r) + column, values, lanes_within(width - column));
        });
  }
}

template <class T>
void norm(const NormArgs& args, Context& context) {
  const int64_t width = args.width, group_rows = args.group_rows;
  const auto* x = static_cast<const T*>(args.x.data);
  auto* out = static_cast<T*>(args.out);
  const auto single_rows = [&](float*, int64_t first, int64_t count) {
    for (int64_t row = first; row < first + count; row += kTileRows) {
      const T* rows[kTileRows];
      tile_rows({x, args.group_ld}, row, first + count, rows);
      // Past the end, the last row is written again.
      T* to[kTileRows];
      for (int r = 0; r < kTileRows; ++r)
        to[r] = out + std::min(row + r, first + count - 1) * width;
      const int64_t own_width = width;  // a copy, which no store can change
      normalise_tile<T>(
          rows, own_width, args.norm, S4EXT_VISITOR(int r, int64_t column, Floats values) {
            store(to[r] + column, values, lanes_within(own_width - column));
          });
    }
  };
  const auto means = [&](float* sums, int64_t first, int64_t count) {
    for (int64_t group = first; group < first + count; ++group) {
      std::memset(sums, 0, round_up(width, kLanes) * sizeof(float));
      float total = 0, sizes[kTileRows] = {};
      for (int64_t row = 0; row < group_rows; row += kTileRows) {
        for (int r = 0; r < kTileRows && row + r < group_rows; ++r) {
          total += sizes[r] = size_of<T>(args.sizes, group, row + r);
        }
        const T* rows[kTileRows];
        tile_rows({x + group * args.group_ld, args.x.ld}, row, group_rows, rows);
        visit_tile(
            rows, width, args.norm, S4EXT_VISITOR(int r, int64_t column, Floats values) {
              if (row + r >= group_rows) return;
              store(sums + column, fma(values, splat(sizes[r]), load(sums + column, kLanes)),
                    kLanes);
            });
      }
      store_mean(out + group * width, sums, width, total);
    }
  };
  const int64_t size = item_size(args.groups, kItemRows / group_rows, 1, context);
  const auto lay_out = [&](Arena& arena) { return arena.take<float>(width); };
  if (group_rows == 1 && args.norm.weight) {
    for_each_item(context, args.groups, size, lay_out, single_rows);
  } else {
    for_each_item(context, args.groups, size, lay_out, means);
  }
}

}  // namespace
}  // namespace s4ext::cpu
