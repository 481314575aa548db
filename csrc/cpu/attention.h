// The whole attention block for a few images at a time, in one core's cache: norm, then for each
// head its projections, scores, softmax and values, then the output projection.
//
// With too few images for the threads, they divide rows instead, in two passes: the projections of
// all heads, and then the rest for a run of queries. Each sum is the same either way.
#pragma once

namespace s4ext::cpu {
namespace {

template <class T>
class Attention {
  using Op = Operand<T>;

 public:
  Attention(const AttentionArgs& args, const RelativeTerms<T>* relative, Context& context)
      : args_(args), layers_(args, context), relative_(relative) {}

  void run(Context& context) const {
    if (is_better_by_rows(context)) return attend_by_rows(project_by_rows(context), context);
    const int64_t images = layers_.units_per_item(args_.images, args_.tokens, context);
    for_each_item(
        context, args_.images, images, [&](Arena& arena) { return lay_out(arena, images); },
        [&](const Scratch& scratch, int64_t first, int64_t count) { item(scratch, first, count); });
  }

 private:
  // Each of these scratches is a worker's own.
  struct Reading {
    Matrix<Op> staged;
    char* codes;
    float* key_sums;  // null unless tokens are merged
  };

  struct Attending {
    Head<Op> head;
    Matrix<float> by_line, by_entry;
    Matrix<Op> mixed;
    float* size_terms;  // null unless tokens were merged
  };

  struct Scratch {
    Reading reading;
    Attending attending;
    Matrix<Op> staged_queries, projected, projected_queries;
    char* query_codes;
    Matrix<T> residual;
  };

  bool all_queries() const { return args_.queries == args_.tokens; }

  int64_t key_sums_ld() const { return round_up(args_.key_dim, kLanes); }

  // Going by rows costs a little more, and much more if it projects queries that are not wanted.
  bool is_better_by_rows(const Context& context) const {
    const double cost = all_queries() ? 1.2 : 1.8;
    return args_.tokens > kTileRows &&
           round_up(args_.images, context.threads()) > cost * static_cast<double>(args_.images);
  }

  Reading lay_out_reading(Arena& arena, int64_t rows) const {
    return {arena.matrix<Op>(rows, args_.width), layers_.take_codes(arena, rows),
            args_.mean_keys.empty() ? nullptr : arena.take<float>(rows * key_sums_ld())};
  }

  Attending lay_out_attending(Arena& arena, int64_t images, int64_t query_rows) const {
    const int64_t values = relative_ ? relative_->first_entry() + 2 * kOffsetEntries : args_.tokens;
    return {Head<Op>(arena, args_.tokens, values, args_.head_dim, args_.key_dim),
            arena.matrix<float>(kQueryBlock, relative_ ? relative_->line_columns() : 0),
            arena.matrix<float>(relative_ ? kQueryBlock : 0, kTablesSize),
            arena.matrix<Op>(query_rows, layers_.mixed_columns()),
            args_.sizes.data ? arena.take<float>(images * args_.tokens) : nullptr};
  }

  Scratch lay_out(Arena& arena, int64_t images) const {
    const int64_t rows = images * args_.tokens, query_rows = images * args_.queries;
    const int64_t separate_rows = all_queries() ? 0 : query_rows;
    return {lay_out_reading(arena, rows),
            lay_out_attending(arena, images, query_rows),
            arena.matrix<Op>(separate_rows + kTileRows, args_.width),
            arena.matrix<Op>(rows, layers_.projected_columns()),
            arena.matrix<Op>(separate_rows, layers_.projected_columns()),
            layers_.take_codes(arena, separate_rows),
            arena.matrix<T>(separate_rows, args_.width)};
  }

  void item(const Scratch& s, int64_t first_image, int64_t images) const {
    const int64_t tokens = args_.tokens, queries = args_.queries, head_dim = args_.head_dim;
    const Attending& own = s.attending;
    const auto attend_all = [&](int64_t head, Matrix<Op> q, Matrix<Op> k, Matrix<Op> v) {
      finish_head(s.reading, head, q, images * queries, k, first_image * tokens, images * tokens);
      for (int64_t image = 0; image < images; ++image) {
        own.head.pack(k.from(image * tokens), v.from(image * tokens));
        attend(own, image, q.from(image * queries), 0, queries,
               own.mixed.from(image * queries, head * head_dim));
      }
    };
    prepare(own, first_image, images);
    Matrix<const T> x = matrix_of<T>(args_.x).from(first_image * tokens);
    const Inputs<Op> inputs = read(s.reading, first_image * tokens, images * tokens);
    if (all_queries()) {
      layers_.for_each_head(inputs, s.projected, attend_all);
    } else {
      gather_queries(x, images, s.residual);
      x = {s.residual.data, s.residual.ld};
      const Inputs<Op> query_inputs =
          layers_.read(x, images * queries, s.staged_queries, s.query_codes);
      for (int64_t head = 0; head < layers_.heads(); ++head) {
        const int64_t column = head * args_.head_rows(), key_dim = args_.key_dim;
        const Matrix<Op> q = layers_.project(query_inputs, column, key_dim, s.projected_queries);
        const Matrix<Op> k =
            layers_.project(inputs, column + key_dim, key_dim + head_dim, s.projected);
        attend_all(head, q, k, k.from(0, key_dim));
      }
    }
    layers_.write_outputs(own.mixed, images * queries, s.reading.codes, first_image * queries, x,
                          InOrder{});
  }

  // Returns q, k and v of all tokens. Only the last item can be less than a tile, and write
  // padding.
  Matrix<Op> project_by_rows(Context& context) const {
    const int64_t all = args_.images * args_.tokens, columns = args_.heads * args_.head_rows();
    const int64_t size = rows_per_item(all, args_.width * sizeof(Op), context);
    const auto projected =
        shared_scratch(context, [&](Arena& arena) { return arena.matrix<Op>(all, columns); });
    for_each_item(
        context, all, size, [&](Arena& arena) { return lay_out_reading(arena, size); },
        [&](const Reading& own, int64_t first, int64_t rows) {
          Matrix<Op> q = layers_.project(read(own, first, rows), 0, columns, projected.from(first));
          for (int64_t head = 0; head < args_.heads; ++head, q = q.from(0, args_.head_rows())) {
            finish_head(own, head, q, rows, q.from(0, args_.key_dim), first, rows);
          }
        });
    return projected;
  }

  void attend_by_rows(Matrix<Op> projected, Context& context) const {
    const int64_t queries = args_.queries, key_dim = args_.key_dim, threads = context.threads();
    const int64_t most_runs = threads / std::gcd(threads, args_.images);
    const int64_t size = round_up(ceil_div(queries, most_runs), kTileRows);
    const int64_t runs = ceil_div(queries, size);
    for_each_item(
        context, args_.images * runs, 1,
        [&](Arena& arena) {
          return std::pair{lay_out_attending(arena, 1, size), layers_.take_codes(arena, size)};
        },
        [&](const auto& scratch, int64_t run, int64_t) {
          const auto& [own, codes] = scratch;
          const int64_t image = run / runs, first = run % runs * size, top = image * args_.tokens;
          const int64_t count = std::min(size, queries - first);
          prepare(own, image, 1);
          for (int64_t head = 0; head < args_.heads; ++head) {
            const Matrix<Op> q = projected.from(top, head * args_.head_rows());
            own.head.pack(q.from(0, key_dim), q.from(0, 2 * key_dim));
            attend(own, 0, q.from(first), first, count, own.mixed.from(0, head * args_.head_dim));
          }
          layers_.write_outputs(own.mixed, count, codes, image * queries + first,
                                matrix_of<T>(args_.x).from(top + first), InOrder{});
        });
  }

  Inputs<Op> read(const Reading& own, int64_t first_row, int64_t rows) const {
    return layers_.read(matrix_of<T>(args_.x).from(first_row), rows, own.staged, own.codes);
  }

  // What all heads of these images share.
  void prepare(const Attending& own, int64_t first_image, int64_t images) const {
    if (relative_) relative_->append_value_tables(own.head.values);
    for (int64_t image = 0; own.size_terms && image < images; ++image) {
      write_size_terms<T>(args_.sizes, first_image + image, args_.tokens, args_.head_dim,
                          own.size_terms + image * args_.tokens);
    }
  }

  // The norms of a head's q and k, and its part in the mean of the keys.
  void finish_head(const Reading& own, int64_t head, Matrix<Op> q, int64_t query_rows, Matrix<Op> k,
                   int64_t first_row, int64_t rows) const {
    if (args_.q_norm.weight) {
      normalise_rows<T>(q, query_rows, args_.head_dim, args_.q_norm);
      normalise_rows<T>(k, rows, args_.head_dim, args_.k_norm);
    }
    if (own.key_sums) add_keys(own.key_sums, head, k, first_row, rows);
  }

  // Heads come in order, and the mean is written as the sums pass each cut.
  void add_keys(float* sums, int64_t head, Matrix<Op> k, int64_t first_row, int64_t rows) const {
    const int64_t key_dim = args_.key_dim, ld = key_sums_ld();
    if (head == 0) std::memset(sums, 0, rows * ld * sizeof(float));
    for (int64_t row = 0; row < rows; ++row) add_row(sums + row * ld, k.row(row), key_dim, 1);
    for (const auto& [heads, out] : args_.mean_keys) {
      for (int64_t row = 0; heads == head + 1 && row < rows; ++row) {
        store_mean(static_cast<T*>(out) + (first_row + row) * key_dim, sums + row * ld, key_dim,
                   static_cast<float>(heads));
      }
    }
  }

  void gather_queries(Matrix<const T> from, int64_t images, Matrix<T> to) const {
    for (int64_t row = 0; row < images * args_.queries; ++row) {
      const int64_t token = row / args_.queries * args_.tokens + row % args_.queries;
      std::memcpy(to.row(row), from.row(token), args_.width * sizeof(T));
    }
  }

  // One head of the scratch's image number `image`, against the keys and values that are packed.
  // `q` and `mixed` start at query `begin`.
  void attend(const Attending& own, int64_t image, Matrix<Op> q, int64_t begin, int64_t queries,
              Matrix<Op> mixed) const {
    const Head<Op>& head = own.head;
    const float* size_terms = own.size_terms ? own.size_terms + image * args_.tokens : kNoBias;
    for (int64_t row = 0; row < queries; row += kQueryBlock) {
      const int64_t first = begin + row, count = std::min(kQueryBlock, queries - row);
      head.score_from(size_terms, q.from(row), count);
      if (relative_) relative_->add_key_terms(q.from(row), first, count, own.by_entry, head.scores);
      head.softmax(count);
      if (relative_) relative_->append_entry_weights(head.weights, first, count, own.by_line);
      head.mix(count, mixed.from(row));
    }
  }

  const AttentionArgs& args_;
  Projections<T> layers_;
  const RelativeTerms<T>* relative_;
};

template <class T>
void attention(const AttentionArgs& args, Context& context) {
  if (args.windows.bias) return WindowAttention<T>(args, context).run(context);
  if (!args.relative.key_tables) return Attention<T>(args, nullptr, context).run(context);
  const RelativeTerms<T> relative(args, context);
  Attention<T>(args, &relative, context).run(context);
}

}  // namespace
}  // namespace s4ext::cpu
