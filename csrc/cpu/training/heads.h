// What lies between attention's two layers. branch.h says what each part does. As in
// FlashAttention, the backward pass computes the weights again, so nothing kept grows with the
// square of the tokens.
#pragma once

namespace s4ext::cpu {
namespace {

// The queries whose weights the backward pass holds at once.
constexpr int64_t kQueryRun = 4 * kQueryBlock;

// For a block of queries: from their scores and the gradient of their weights, in fp32, to the
// weights and the gradient of the scores, as operands.
struct SoftmaxBackward {
  Scratch scores, of_weights;
  Operands weights, of_scores;
  const float *largest, *reciprocals;  // as the forward pass found them
  int64_t keys;
  float scale;

  __attribute__((noinline)) void operator()(int64_t count) const {
    const SoftmaxBackward own = *this;  // a copy, which no store can change
    int64_t row = 0;
    for (; row + kRows <= count; row += kRows) own.tile<kRows>(row);
    for (; row < count; ++row) own.tile<1>(row);
  }

  static constexpr int kRows = 4;

  template <int kCount>
  S4EXT_INLINE void tile(int64_t top) const {
    Floats means[kCount] = {};
    for_each_vector(
        keys, S4EXT_VISITOR(int64_t key, int lanes) {
          S4EXT_UNROLL
          for (int r = 0; r < kCount; ++r) {
            float* score = scores.row(top + r) + key;
            const Floats shifted = first_lanes(load(score, kLanes) - largest[top + r], lanes, 0);
            const Floats power = exp2<Op>(shifted, scale * std::numbers::log2e_v<float>);
            const Floats weight = power * reciprocals[top + r];
            const Floats of_weight = load(of_weights.row(top + r) + key, kLanes);
            means[r] = fma(weight, first_lanes(of_weight, lanes, 0), means[r]);
            store(score, weight, kLanes);
          }
        });
    S4EXT_UNROLL
    for (Floats& mean : means) mean = sum_lanes(mean);
    for (int64_t key = 0; key < keys; key += kLanes) {
      S4EXT_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const Floats weight = load(scores.row(top + r) + key, kLanes);
        const Floats centred = load(of_weights.row(top + r) + key, kLanes) - means[r];
        store(weights.row(top + r) + key, weight, kLanes);
        store(of_scores.row(top + r) + key, weight * scale * centred, kLanes);
      }
    }
  }
};

class Heads {
 public:
  struct Block {
    Operands projected, inner;
    Scratch largest, reciprocals;  // a row for each head of each image

    Block(Arena& arena, const BranchArgs& args, int64_t images)
        : projected(arena.matrix<Op>(images * args.tokens, args.reader_outputs())),
          inner(arena.matrix<Op>(images * args.queries, args.writer_inputs())),
          largest(by_head(arena, args, images)),
          reciprocals(by_head(arena, args, images)) {}

    static Scratch by_head(Arena& arena, const BranchArgs& args, int64_t images) {
      return {arena.take<float>(images * args.units * args.queries + kTileRows), args.queries};
    }
  };

  Heads(Arena& arena, const BranchArgs& args, int64_t images)
      : args_(args),
        head_(arena, args.tokens, args.tokens, args.head_dim, args.key_dim),
        value_rows_(arena.panels<Op>(args.tokens, args.head_dim)),
        key_columns_(arena.panels<Op>(args.key_dim, args.tokens)),
        of_inner_(arena.matrix<Op>(images * args.queries, args.writer_inputs())),
        weights_(arena.matrix<Op>(run(), args.tokens)),
        of_scores_(arena.matrix<Op>(run(), args.tokens)),
        of_k_(arena.matrix<float>(args.tokens, args.key_dim)),
        of_v_(arena.matrix<float>(args.tokens, args.head_dim)),
        of_weights_(arena.matrix<float>(kQueryBlock, args.tokens)),
        outer_(arena, run(), std::max(args.tokens, args.head_dim)) {}

  void forward(const Product& reader, Operands normed, int64_t images, const Block& kept) const {
    const int64_t tokens = args_.tokens, queries = args_.queries, key_dim = args_.key_dim;
    reader(normed, images * tokens, IntoScratch<Op>{kept.projected});
    Head<Op> own = head_;
    for (int64_t image = 0, index = 0; image < images; ++image) {
      for (int64_t head = 0; head < args_.units; ++head, ++index) {
        const Operands q = kept.projected.from(image * tokens, head * args_.head_rows());
        own.pack(q.from(0, key_dim), q.from(0, 2 * key_dim));
        for (int64_t query = 0; query < queries; query += kQueryBlock) {
          const int64_t count = std::min(kQueryBlock, queries - query);
          own.reciprocals = kept.reciprocals.row(index) + query;
          own.score_from(kNoBias, q.from(query), count);
          own.softmax(count, kept.largest.row(index) + query);
          own.mix(count, kept.inner.from(image * queries + query, head * args_.head_dim));
        }
      }
    }
  }

  void backward(const Product& writer, Operands of_out, int64_t images, const Block& kept,
                Operands of_read) const {
    prefetch_rows(kept.projected, 0, args_.tokens, args_.reader_outputs());
    writer(of_out, images * args_.queries, IntoScratch<Op>{of_inner_});
    if (args_.queries < args_.tokens) clear_rows(of_read, images * args_.tokens);
    for (int64_t image = 0; image < images; ++image) {
      for (int64_t head = 0; head < args_.units; ++head) {
        // Packing would else wait on memory, a row at a time.
        if (image + 1 < images) {
          const Operands next =
              kept.projected.from((image + 1) * args_.tokens, head * args_.head_rows());
          prefetch_rows(next, 0, args_.tokens, args_.head_rows());
        }
        head_backward(kept, image, head, of_read);
      }
    }
  }

 private:
  int64_t run() const { return std::min(kQueryRun, args_.queries); }

  void head_backward(const Block& kept, int64_t image, int64_t head, Operands of_read) const {
    const int64_t tokens = args_.tokens, key_dim = args_.key_dim, head_dim = args_.head_dim;
    const int64_t column = head * args_.head_rows(), index = image * args_.units + head;
    // The columns of k and v follow those of q.
    const Operands q = kept.projected.from(image * tokens, column);
    const Operands of_q = of_read.from(image * tokens, column);
    const float scale = 1 / std::sqrt(static_cast<float>(head_dim));
    pack_rows(q.from(0, key_dim), tokens, key_dim, head_.keys);
    pack_columns(q.from(0, key_dim), tokens, key_dim, key_columns_);
    pack_rows(q.from(0, 2 * key_dim), tokens, head_dim, value_rows_);
    clear_rows(of_k_, tokens), clear_rows(of_v_, tokens);
    for (int64_t query = 0; query < args_.queries; query += kQueryRun) {
      const int64_t count = std::min(kQueryRun, args_.queries - query);
      const int64_t row = image * args_.queries + query;
      const Operands of_mixed = of_inner_.from(row, head * head_dim);
      for (int64_t done = 0; done < count; done += kQueryBlock) {
        const int64_t rows = std::min(kQueryBlock, count - done), first = query + done;
        head_.score_from(kNoBias, q.from(first), rows);
        multiply(of_mixed.from(done), rows, value_rows_, {0, tokens}, kNoBias, OneCut{head_dim},
                 IntoScratch<float>{of_weights_});
        SoftmaxBackward{head_.scores,
                        of_weights_,
                        weights_.from(done),
                        of_scores_.from(done),
                        kept.largest.row(index) + first,
                        kept.reciprocals.row(index) + first,
                        tokens,
                        scale}(rows);
      }
      multiply(of_scores_, count, key_columns_, {0, key_dim}, kNoBias, OneCut{tokens},
               IntoRows<Op>{of_q.from(query)});
      outer_.add(of_scores_, tokens, q.from(query), key_dim, count, of_k_);
      outer_.add(weights_, tokens, of_mixed, head_dim, count, of_v_);
    }
    copy_rows(of_k_, tokens, key_dim, of_q.from(0, key_dim));
    copy_rows(of_v_, tokens, head_dim, of_q.from(0, 2 * key_dim));
  }

  const BranchArgs& args_;
  Head<Op> head_;
  Panels<Op> value_rows_, key_columns_;
  Operands of_inner_, weights_, of_scores_;
  Scratch of_k_, of_v_, of_weights_;
  Outer outer_;
};

}  // namespace
}  // namespace s4ext::cpu
