// A whole pre-norm branch, forward or backward, for a few images at a time in one core's cache.
//
// `Inner` is Channels or Heads: a worker's scratch for what lies between the two layers. Its
// `forward` runs the reader and leaves the writer's inputs in its Block's `inner`. Its `backward`
// runs the writer backwards, and gives the gradient of the reader's outputs.
#pragma once

namespace s4ext::cpu {
namespace {

template <class Inner>
struct BranchBlock {
  Normed normed;
  typename Inner::Block between;

  BranchBlock(Arena& arena, const BranchArgs& args, int64_t images)
      : normed(arena, images * args.tokens, args.width), between(arena, args, images) {}
};

template <class Inner>
Items<BranchBlock<Inner>, BranchArgs> branch_items(const BranchArgs& args) {
  return {args, args.images, args.tokens};
}

template <class Inner>
size_t branch_kept_bytes(const BranchArgs& args) {
  return branch_items<Inner>(args).kept_bytes();
}

// Adds the first `queries` rows of each image, where images may lie other distances apart.
inline void add_queries(const BranchArgs& args, int64_t images, const float* from,
                        int64_t from_rows, float* to, int64_t to_rows) {
  for (int64_t image = 0; image < images; ++image) {
    add_to(to + image * to_rows * args.width, from + image * from_rows * args.width,
           args.queries * args.width);
  }
}

template <class Inner>
void branch_forward(const BranchArgs& args, float* out, Context& context) {
  const int64_t width = args.width, tokens = args.tokens, queries = args.queries;
  const auto reader = Product::forward(args.reader, args.reader_outputs(), width, context);
  const auto writer = Product::forward(args.writer, width, args.writer_inputs(), context);
  const auto items = branch_items<Inner>(args);
  const bool adds_all = args.add_input && queries == tokens;
  for_each_item(
      context, items.count(), 1, [&](Arena& arena) { return Inner(arena, args, items.most()); },
      [&](const Inner& inner, int64_t index, int64_t) {
        const auto [first, images, kept] = items[index];
        const Input x = {args.x + first * tokens * width, width};
        const Scratch y = {out + first * queries * width, width};
        kept.normed.forward(x, images * tokens, args.norm);
        inner.forward(reader, kept.normed.rows, images, kept.between);
        writer(kept.between.inner, images * queries, IntoRows<float>{y, adds_all ? x : Input{}});
        if (args.add_input && !adds_all) add_queries(args, images, x.data, tokens, y.data, queries);
      });
}

template <class Inner>
void branch_backward(const BranchArgs& args, const Gradients& gradients, Context& context) {
  struct Own {
    Operands of_y, of_read;
    Scratch of_normed;
    Outer outer;
    Inner inner;
  };
  const int64_t width = args.width, tokens = args.tokens, queries = args.queries;
  const int64_t outputs = args.reader_outputs(), inputs = args.writer_inputs();
  const auto reader = Product::backward(args.reader, outputs, width, context);
  const auto writer = Product::backward(args.writer, width, inputs, context);
  const auto items = branch_items<Inner>(args);
  const bool adds_all = args.add_input && queries == tokens;
  const std::array layers = {Summed{gradients.norm, 1, width, width},
                             Summed{gradients.reader, outputs, width, outputs},
                             Summed{gradients.writer, width, inputs, width}};
  sum_over_items(
      context, items.count(), layers,
      [&](Arena& arena) {
        const int64_t rows = items.most() * tokens;
        return Own{arena.matrix<Op>(rows, width), arena.matrix<Op>(rows, outputs),
                   arena.matrix<float>(rows, width), Outer(arena, rows, std::max(width, outputs)),
                   Inner(arena, args, items.most())};
      },
      [&](const Own& own, const std::array<Sums, 3>& sums, int64_t index) {
        const auto [first, images, kept] = items[index];
        const auto [of_norm, of_reader, of_writer] = sums;
        const int64_t rows = images * tokens, out_rows = images * queries;
        const Input x = {args.x + first * tokens * width, width};
        const Input of_y = {gradients.of_out + first * queries * width, width};
        const Scratch of_x = {gradients.of_x + first * tokens * width, width};
        copy_rows(of_y, out_rows, width, own.of_y);
        own.outer.add(own.of_y, width, kept.between.inner, inputs, out_rows, of_writer.weight,
                      of_writer.bias);
        own.inner.backward(writer, own.of_y, images, kept.between, own.of_read);
        own.outer.add(own.of_read, outputs, kept.normed.rows, width, rows, of_reader.weight,
                      of_reader.bias);
        reader(own.of_read, rows, IntoScratch<float>{own.of_normed});
        kept.normed.backward(x, rows, args.norm, own.of_normed, adds_all ? of_y : Input{}, of_x,
                             of_norm);
        if (args.add_input && !adds_all) {
          add_queries(args, images, of_y.data, queries, of_x.data, tokens);
        }
      });
}

template <class Inner>
constexpr Passes<BranchArgs> kBranch = {branch_kept_bytes<Inner>, branch_forward<Inner>,
                                        branch_backward<Inner>};

}  // namespace
}  // namespace s4ext::cpu
