// The whole attention block for a few images at a time, in one core's cache: norm, then for each
// head its projections, scores, softmax and values, then the output projection.
#pragma once

namespace s4ext::cpu {
namespace {

template <class T>
class Attention {
  using Op = Operand<T>;

 public:
  Attention(const AttentionArgs& args, Context& context) : args_(args), layers_(args, context) {}

  void run(const RelativeTerms<T>* relative, Context& context) {
    relative_ = relative;
    const int64_t images = layers_.units_per_item(args_.images, args_.tokens, context);
    for_each_item(
        context, args_.images, images, [&](Arena& arena) { return lay_out(arena, images); },
        [&](const Scratch& scratch, int64_t first, int64_t count) { item(scratch, first, count); });
  }

 private:
  struct Scratch {
    Matrix<Op> staged, staged_queries, projected, projected_queries, mixed;
    char *codes, *query_codes;
    Head<Op> head;
    Matrix<float> by_line, by_entry;
    Matrix<T> residual;
    float *size_terms, *key_sums;  // null unless tokens are merged
  };

  bool all_queries() const { return args_.queries == args_.tokens; }

  int64_t key_sums_ld() const { return round_up(args_.key_dim, kLanes); }

  Scratch lay_out(Arena& arena, int64_t images) const {
    const int64_t rows = images * args_.tokens, query_rows = images * args_.queries;
    const int64_t separate_rows = all_queries() ? 0 : query_rows;
    const int64_t values = relative_ ? relative_->first_entry() + 2 * kOffsetEntries : args_.tokens;
    return {arena.matrix<Op>(rows, args_.width),
            arena.matrix<Op>(separate_rows + kTileRows, args_.width),
            arena.matrix<Op>(rows, layers_.projected_columns()),
            arena.matrix<Op>(separate_rows, layers_.projected_columns()),
            arena.matrix<Op>(query_rows, layers_.mixed_columns()),
            layers_.take_codes(arena, rows),
            layers_.take_codes(arena, separate_rows),
            Head<Op>(arena, args_.tokens, values, args_.head_dim, args_.key_dim),
            arena.matrix<float>(kQueryBlock, relative_ ? relative_->line_columns() : 0),
            arena.matrix<float>(kQueryBlock, kTablesSize),
            arena.matrix<T>(separate_rows, args_.width),
            args_.sizes.data ? arena.take<float>(rows) : nullptr,
            args_.mean_keys.empty() ? nullptr : arena.take<float>(rows * key_sums_ld())};
  }

  void item(const Scratch& s, int64_t first_image, int64_t images) const {
    const int64_t tokens = args_.tokens, queries = args_.queries, head_dim = args_.head_dim;
    const auto attend_all = [&](int64_t head, Matrix<Op> q, Matrix<Op> k, Matrix<Op> v) {
      if (args_.q_norm.weight) {
        normalise_rows<T>(q, images * queries, head_dim, args_.q_norm);
        normalise_rows<T>(k, images * tokens, head_dim, args_.k_norm);
      }
      if (s.key_sums) add_keys(s.key_sums, head, k, first_image * tokens, images * tokens);
      for (int64_t image = 0; image < images; ++image) {
        s.head.pack(k.from(image * tokens), v.from(image * tokens));
        attend(s, s.size_terms ? s.size_terms + image * tokens : kNoBias, q.from(image * queries),
               s.mixed.from(image * queries, head * head_dim));
      }
    };
    for (int64_t image = 0; s.size_terms && image < images; ++image) {
      write_size_terms<T>(args_.sizes, first_image + image, tokens, head_dim,
                          s.size_terms + image * tokens);
    }
    Matrix<const T> x = matrix_of<T>(args_.x).from(first_image * tokens);
    stage_rows(x, images * tokens, args_.width, args_.norm, s.staged);
    const Inputs<Op> inputs = layers_.read(s.staged, images * tokens, s.codes);
    if (relative_) relative_->append_value_tables(s.head.values);
    if (all_queries()) {
      layers_.for_each_head(inputs, s.projected, attend_all);
    } else {
      gather_queries(s.staged, images, s.staged_queries);
      const Inputs<Op> query_inputs =
          layers_.read(s.staged_queries, images * queries, s.query_codes);
      gather_queries(x, images, s.residual);
      x = {s.residual.data, s.residual.ld};
      for (int64_t head = 0; head < layers_.heads(); ++head) {
        const int64_t column = head * args_.head_rows(), key_dim = args_.key_dim;
        const Matrix<Op> q = layers_.project(query_inputs, column, key_dim, s.projected_queries);
        const Matrix<Op> k =
            layers_.project(inputs, column + key_dim, key_dim + head_dim, s.projected);
        attend_all(head, q, k, k.from(0, key_dim));
      }
    }
    layers_.write_outputs(s.mixed, images * queries, s.codes, first_image * queries, x, InOrder{});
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

  template <class Source, class Element>
  void gather_queries(Matrix<Source> from, int64_t images, Matrix<Element> to) const {
    for (int64_t row = 0; row < images * args_.queries; ++row) {
      const int64_t token = row / args_.queries * args_.tokens + row % args_.queries;
      std::memcpy(to.row(row), from.row(token), args_.width * sizeof(Element));
    }
  }

  // One head of one image, against the keys and values packed in the scratch.
  void attend(const Scratch& s, const float* size_terms, Matrix<Op> q, Matrix<Op> mixed) const {
    const Head<Op>& head = s.head;
    for (int64_t first = 0; first < args_.queries; first += kQueryBlock) {
      const int64_t count = std::min(kQueryBlock, args_.queries - first);
      head.score_from(size_terms, q.from(first), count);
      if (relative_) relative_->add_key_terms(q.from(first), first, count, s.by_entry, head.scores);
      head.softmax(count);
      if (relative_) relative_->append_entry_weights(head.weights, first, count, s.by_line);
      head.mix(count, mixed.from(first));
    }
  }

  const AttentionArgs& args_;
  Projections<T> layers_;
  const RelativeTerms<T>* relative_ = nullptr;
};

template <class T>
void attention(const AttentionArgs& args, Context& context) {
  if (args.windows.bias) return WindowAttention<T>(args, context).run(context);
  if (!args.relative.key_tables) return Attention<T>(args, context).run(nullptr, context);
  const RelativeTerms<T> relative(args, context);
  Attention<T>(args, context).run(&relative, context);
}

}  // namespace
}  // namespace s4ext::cpu
