// The whole attention block for a few images at a time, in one core's cache: norm, then for each
// head its projections, scores, softmax and values, then the output projection. Siblings with
// fewer heads are that projection's sums at earlier cuts.
#pragma once

namespace s4ext::cpu {
namespace {

// Queries whose scores are held at once: few enough for the first-level cache.
constexpr int64_t kQueryBlock = 3 * kTileRows;

// Writes exp2(scale * (score - largest)) for a tile of queries, and the reciprocal of each sum.
template <class Op>
S4EXT_INLINE void softmax_tile(Matrix<float> scores, int64_t keys, float scale, Matrix<Op> weights,
                               float* reciprocals) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  Floats shift[kTileRows], sum[kTileRows] = {};
  S4EXT_UNROLL
  for (Floats& largest : shift) largest = splat(kLowest);
  for_each_vector(
      keys, S4EXT_VISITOR(int64_t key, int lanes) {
        S4EXT_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          shift[r] = max(shift[r], first_lanes(load(scores.row(r) + key, kLanes), lanes, kLowest));
        }
      });
  S4EXT_UNROLL
  for (Floats& largest : shift) largest = max_lanes(largest);
  for_each_vector(
      keys, S4EXT_VISITOR(int64_t key, int lanes) {
        S4EXT_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          const Floats exponent = (load(scores.row(r) + key, kLanes) - shift[r]) * scale;
          const Floats weight = first_lanes(exp2<Op>(exponent), lanes, 0);
          sum[r] += weight;
          store(weights.row(r) + key, weight, kLanes);
        }
      });
  S4EXT_UNROLL
  for (int r = 0; r < kTileRows; ++r) reciprocals[r] = 1 / sum_lanes(sum[r])[0];
}

template <class Op>
struct NormalisedIntoScratch {
  static constexpr bool kTakesPadding = false;
  Matrix<Op> to;
  const float* reciprocals;

  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column, auto values) const {
    values.apply(S4EXT_VISITOR(Floats v) { return v * reciprocals[row]; });
    values.store_to(to.row(row) + column);
  }
};

template <class T>
class Attention {
  using Op = Operand<T>;

 public:
  Attention(const AttentionArgs& args, Context& context)
      : args_(args),
        cuts_(cut_inputs(args.cuts, args.head_dim, context)),
        qkv_(packed<T>(args.qkv, 3 * cuts_.back(), args.width, context)),
        proj_(packed<T>(args.proj, args.width, cuts_.back(), context)) {}

  void run(const RelativeTerms<T>* relative, Context& context) {
    relative_ = relative;
    const int64_t row_bytes = (args_.width + cuts_.back() + 3 * args_.head_dim) * sizeof(Op);
    const int64_t rows = std::min(2 * kItemRows, kItemBytes / row_bytes);
    const int64_t images = item_size(args_.images, rows / args_.tokens, 1, context);
    for_each_item(
        context, args_.images, images, [&](Arena& arena) { return lay_out(arena, images); },
        [&](const Scratch& scratch, int64_t first, int64_t count) { item(scratch, first, count); });
  }

 private:
  struct Scratch {
    Matrix<Op> staged, staged_queries, projected, projected_queries, mixed;
    Panels<Op> keys, values;
    Matrix<float> scores, by_line, by_entry;
    Matrix<Op> weights;
    Matrix<T> residual;
  };

  bool all_queries() const { return args_.queries == args_.tokens; }

  int64_t weight_count() const {
    return relative_ ? relative_->first_entry() + 2 * kOffsetEntries : args_.tokens;
  }

  Scratch lay_out(Arena& arena, int64_t images) const {
    const int64_t rows = images * args_.tokens, query_rows = images * args_.queries;
    const int64_t separate_rows = all_queries() ? 0 : query_rows;
    // A head's columns start anywhere in a vector, and its products write whole vectors.
    const int64_t head_columns = 3 * args_.head_dim + 2 * kLanes;
    return {arena.matrix<Op>(rows, args_.width),
            arena.matrix<Op>(separate_rows + kTileRows, args_.width),
            arena.matrix<Op>(rows, head_columns),
            arena.matrix<Op>(separate_rows, head_columns),
            arena.matrix<Op>(query_rows, cuts_.back()),
            arena.panels<Op>(args_.tokens, args_.head_dim),
            arena.panels<Op>(args_.head_dim, weight_count()),
            arena.matrix<float>(kQueryBlock, args_.tokens),
            arena.matrix<float>(kQueryBlock, relative_ ? relative_->line_columns() : 0),
            arena.matrix<float>(kQueryBlock, kTablesSize),
            arena.matrix<Op>(kQueryBlock, weight_count() + kLanes),
            arena.matrix<T>(separate_rows, args_.width)};
  }

  void item(const Scratch& s, int64_t first_image, int64_t images) const {
    const int64_t tokens = args_.tokens, queries = args_.queries, width = args_.width;
    const int64_t head_dim = args_.head_dim;
    const Matrix<const T> x = matrix_of<T>(args_.x).from(first_image * tokens);
    stage_rows(x, images * tokens, width, args_.norm, s.staged);
    Matrix<const T> residual = x;
    if (!all_queries()) {
      gather_queries(s.staged, images, s.staged_queries);
      gather_queries(x, images, s.residual);
      residual = {s.residual.data, s.residual.ld};
    }
    if (relative_) relative_->append_value_tables(s.values);

    for (int64_t head = 0; head < args_.cuts.back().size; ++head) {
      const int64_t q_column = 3 * head * head_dim, k_column = q_column + head_dim;
      const Matrix<Op> q =
          all_queries()
              ? project(s.staged, images * tokens, q_column, 3, s.projected)
              : project(s.staged_queries, images * queries, q_column, 1, s.projected_queries);
      const Matrix<Op> k = all_queries()
                               ? q.from(0, head_dim)
                               : project(s.staged, images * tokens, k_column, 2, s.projected);
      for (int64_t image = 0; image < images; ++image) {
        pack_rows(k.from(image * tokens), tokens, head_dim, s.keys);
        pack_columns(k.from(image * tokens, head_dim), tokens, head_dim, s.values);
        attend(s, q.from(image * queries), s.mixed.from(image * queries, head * head_dim));
      }
    }
    multiply_into_outputs(s.mixed, images * queries, proj_.panels, proj_.bias, cuts_,
                          IntoOutputs<T>{args_.cuts.data(), first_image * queries, width,
                                         args_.add_input ? residual : Matrix<const T>{}});
  }

  template <class Source, class Element>
  void gather_queries(Matrix<Source> from, int64_t images, Matrix<Element> to) const {
    for (int64_t row = 0; row < images * args_.queries; ++row) {
      const int64_t token = row / args_.queries * args_.tokens + row % args_.queries;
      std::memcpy(to.row(row), from.row(token), args_.width * sizeof(Element));
    }
  }

  // Computes `parts` of q, k and v from `column` on, and returns where they start in `to`.
  Matrix<Op> project(Matrix<Op> staged, int64_t rows, int64_t column, int parts,
                     Matrix<Op> to) const {
    const int64_t begin = column / kLanes * kLanes;
    multiply(staged, rows, qkv_.panels, {begin, column + parts * args_.head_dim}, qkv_.bias,
             OneCut{args_.width}, IntoScratch<Op>{to, begin});
    return to.from(0, column - begin);
  }

  // One head of one image, against the keys and values packed in the scratch.
  void attend(const Scratch& s, Matrix<Op> q, Matrix<Op> mixed) const {
    const int64_t keys = args_.tokens, head_dim = args_.head_dim;
    const float scale = std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(head_dim));
    for (int64_t first = 0; first < args_.queries; first += kQueryBlock) {
      const int64_t count = std::min(kQueryBlock, args_.queries - first);
      float reciprocals[kQueryBlock];
      multiply(q.from(first), count, s.keys, {0, keys}, kNoBias, OneCut{head_dim},
               IntoScratch<float>{s.scores});
      if (relative_) relative_->add_key_terms(q.from(first), first, count, s.by_entry, s.scores);
      for (int64_t row = 0; row < count; row += kTileRows) {
        softmax_tile(s.scores.from(row), keys, scale, s.weights.from(row), reciprocals + row);
      }
      if (relative_) relative_->append_entry_weights(s.weights, first, count, s.by_line);
      multiply(s.weights, count, s.values, {0, head_dim}, kNoBias, OneCut{weight_count()},
               NormalisedIntoScratch<Op>{mixed.from(first), reciprocals});
    }
  }

  const AttentionArgs& args_;
  Cuts cuts_;
  PackedLayer<T> qkv_, proj_;
  const RelativeTerms<T>* relative_ = nullptr;
};

template <class T>
void attention(const AttentionArgs& args, Context& context) {
  if (!args.relative.key_tables) return Attention<T>(args, context).run(nullptr, context);
  const RelativeTerms<T> relative(args, context);
  Attention<T>(args, context).run(&relative, context);
}

}  // namespace
}  // namespace s4ext::cpu
