// Attention with no projections. The unit of work is a block of one head's queries in one image.
#pragma once

namespace s4ext::cpu {
namespace {

template <class T>
void attend(const AttendArgs& args, Context& context) {
  using Op = Operand<T>;
  struct Scratch {
    Head<Op> head;
    Matrix<Op> staged;
    float* size_terms;
  };
  // Enough that packing a head's keys once more for each item costs nothing.
  constexpr int64_t kItemBlocks = 48;
  const int64_t head_dim = args.head_dim, width = args.heads * head_dim;
  const int64_t blocks = ceil_div(args.queries, kQueryBlock);
  const int64_t units = args.images * args.heads * blocks;
  // Then a product can read q where it lies: it reads whole words, and at least a tile of rows.
  const bool is_operand = std::is_same_v<T, Op> && head_dim % kPair<Op> == 0;
  for_each_item(
      context, units, item_size(units, kItemBlocks, 1, context),
      [&](Arena& arena) {
        return Scratch{Head<Op>(arena, args.keys, args.keys, head_dim),
                       arena.matrix<Op>(kQueryBlock, head_dim),
                       args.sizes.data ? arena.take<float>(args.keys) : nullptr};
      },
      [&](const Scratch& s, int64_t first_unit, int64_t unit_count) {
        for (int64_t unit = first_unit; unit < first_unit + unit_count; ++unit) {
          const int64_t image = unit / blocks / args.heads;
          const int64_t column = unit / blocks % args.heads * head_dim;
          const int64_t first = unit % blocks * kQueryBlock;
          const int64_t count = std::min(kQueryBlock, args.queries - first);
          const auto of_head = [&](Tokens tokens) {
            return matrix_of<T>(tokens, image).from(0, column);
          };
          const Matrix<const T> q = of_head(args.q);
          const auto out =
              Matrix<T>{static_cast<T*>(args.out), width}.from(image * args.queries, column);
          if (unit == first_unit || first == 0) {
            s.head.pack(of_head(args.k), of_head(args.v));
            if (s.size_terms)
              write_size_terms<T>(args.sizes, image, args.keys, head_dim, s.size_terms);
          }
          Matrix<Op> queries = s.staged;
          if (is_operand && count >= kTileRows) {
            queries = {reinterpret_cast<Op*>(const_cast<T*>(q.row(first))), q.ld};
          } else {
            stage_rows(q.from(first), count, head_dim, Norm{}, queries);
          }
          prefetch_rows(q, first + count, std::min(first + 2 * count, args.queries), head_dim);
          s.head.score_from(s.size_terms, queries, count);
          prefetch_rows(out, first, first + count, head_dim);
          s.head.softmax(count);
          s.head.mix(count, out.from(first));
        }
      });
}

}  // namespace
}  // namespace s4ext::cpu
