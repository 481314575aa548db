// Swin's attention block for a few windows at a time, in one core's cache. Rolling and cutting the
// map are only lists of tokens: rows are gathered through the norm and scattered as they are
// stored. Padding is never a query, and all of it is one row of zeros among the keys.
#pragma once

namespace s4ext::cpu {
namespace {

// Adds a head's position bias, and the mask, to the scores of a window's queries.
template <class T>
struct BiasedIntoScores {
  static constexpr bool kTakesPadding = false;
  Matrix<float> to;
  Matrix<const T> bias;
  const int64_t* places;   // of the queries in their window
  const int32_t* regions;  // by place; tokens in different ones are apart. Null if none are
  float unit;              // sqrt(head_dim), by which the softmax divides

  template <int kVectors>
  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column,
                               TileRow<kVectors> scores) const {
    const int64_t place = places[row];
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t key = column + v * kLanes;
      Floats term = load(bias.row(place) + key, scores.lanes(v));
      if (regions)
        term = load_vector<Ints>(regions + key) == regions[place] ? term : term + kMasked;
      scores.values[v] = fma(term, splat(unit), scores.values[v]);
    }
    scores.store_padded(to.row(row) + column);
  }
};

template <class T>
class WindowAttention {
  using Op = Operand<T>;

 public:
  WindowAttention(const AttentionArgs& args, Context& context)
      : args_(args),
        layers_(args, context),
        area_(args.windows.size * args.windows.size),
        across_(ceil_div(args.windows.map_side, args.windows.size)) {}

  void run(Context& context) const {
    const int64_t all = args_.images * across_ * across_;
    const int64_t windows = layers_.units_per_item(all, area_, context);
    for_each_item(
        context, all, windows, [&](Arena& arena) { return lay_out(arena, windows); },
        [&](const Scratch& scratch, int64_t first, int64_t count) { item(scratch, first, count); });
  }

 private:
  // A window's real tokens are rows [first_row, first_row + queries) of the scratch.
  struct Window {
    int64_t first_row, queries;
    bool is_masked;
  };

  struct Scratch {
    Matrix<Op> staged, projected, mixed;
    char* codes;
    Head<Op> head;
    Window* windows;
    int64_t *tokens, *places;  // for each row: its row of x, and its place in its window
    Matrix<int64_t> rows;      // [window, place]
    Matrix<int32_t> regions;   // [window, place]
  };

  bool is_padded() const { return args_.windows.map_side % args_.windows.size != 0; }

  Scratch lay_out(Arena& arena, int64_t windows) const {
    const int64_t rows = windows * area_;
    return {arena.matrix<Op>(rows + 1, args_.width),
            arena.matrix<Op>(rows + 1, layers_.projected_columns()),
            arena.matrix<Op>(rows, layers_.mixed_columns()),
            layers_.take_codes(arena, rows + 1),
            Head<Op>(arena, area_, area_, args_.head_dim),
            arena.take<Window>(windows),
            arena.take<int64_t>(rows),
            arena.take<int64_t>(rows),
            arena.matrix<int64_t>(windows, area_),
            arena.matrix<int32_t>(windows, area_)};
  }

  // Fills in the scratch's lists, and returns the number of real tokens. Padding is row -1.
  int64_t list_tokens(const Scratch& s, int64_t first_window, int64_t windows) const {
    const int64_t side = args_.windows.map_side, size = args_.windows.size;
    const int64_t shift = args_.windows.shift, seam = across_ * size - shift;
    const auto unrolled = [&](int64_t line) {
      return line + shift - (line + shift < side ? 0 : side);
    };
    int64_t row = 0;
    for (int64_t window = 0; window < windows; ++window) {
      const int64_t index = first_window + window, image = index / (across_ * across_);
      const int64_t top = index / across_ % across_ * size, left = index % across_ * size;
      const int64_t first_row = row;
      for (int64_t y = top, place = 0; y < top + size; ++y) {
        for (int64_t x = left; x < left + size; ++x, ++place) {
          const bool is_real = y < side && x < side;
          s.regions.row(window)[place] = 2 * (y >= seam) + (x >= seam);
          s.rows.row(window)[place] = is_real ? row : -1;
          if (!is_real) continue;
          s.tokens[row] = (image * side + unrolled(y)) * side + unrolled(x);
          s.places[row++] = place;
        }
      }
      s.windows[window] = {first_row, row - first_row, std::max(top, left) + size > seam};
    }
    return row;
  }

  void item(const Scratch& s, int64_t first_window, int64_t windows) const {
    const int64_t rows = list_tokens(s, first_window, windows);
    const Matrix<const T> x = matrix_of<T>(args_.x);
    const int64_t zero_rows = is_padded();
    std::memset(s.staged.data, 0, zero_rows * args_.width * sizeof(Op));
    stage_rows(Gathered<const T>{x, s.tokens}, rows, args_.width, args_.norm,
               s.staged.from(zero_rows));
    layers_.for_each_head(layers_.read(s.staged, zero_rows + rows, s.codes), s.projected,
                          [&](int64_t head, Matrix<Op> q, Matrix<Op> k, Matrix<Op> v) {
                            for (int64_t window = 0; window < windows; ++window) {
                              const int64_t* keys = s.rows.row(window);
                              s.head.pack(Gathered<Op>{k.from(zero_rows), keys},
                                          Gathered<Op>{v.from(zero_rows), keys});
                              attend(s, window, head, q.from(zero_rows));
                            }
                          });
    layers_.write_outputs(s.mixed, rows, s.codes, 0, x, s.tokens);
  }

  // One head of one window, against the keys and values packed in the scratch.
  void attend(const Scratch& s, int64_t window, int64_t head, Matrix<Op> q) const {
    const auto [first_row, queries, is_masked] = s.windows[window];
    const auto bias = matrix_of<T>({args_.windows.bias, area_}).from(head * area_);
    const int32_t* regions = is_masked ? s.regions.row(window) : nullptr;
    const float unit = std::sqrt(static_cast<float>(args_.head_dim));
    for (int64_t row = first_row; row < first_row + queries; row += kQueryBlock) {
      const int64_t count = std::min(kQueryBlock, first_row + queries - row);
      s.head.score(q.from(row), count,
                   BiasedIntoScores<T>{s.head.scores, bias, s.places + row, regions, unit});
      s.head.softmax(count);
      s.head.mix(count, s.mixed.from(row, head * args_.head_dim));
    }
  }

  const AttentionArgs& args_;
  Projections<T> layers_;
  int64_t area_, across_;  // tokens in a window, and windows along a side
};

}  // namespace
}  // namespace s4ext::cpu
