// A linear layer after any norm, with any GELU.
#pragma once

namespace s4ext::cpu {
namespace {

struct DenseBlock {
  Normed read;
  Operands slopes;

  DenseBlock(Arena& arena, const DenseArgs& args, int64_t rows)
      : read(arena, rows, args.inputs),
        slopes(arena.matrix<Op>(args.gelu ? rows : 0, args.outputs)) {}
};

inline Items<DenseBlock, DenseArgs> dense_items(const DenseArgs& args) {
  return {args, args.rows, 1};
}

inline size_t dense_kept_bytes(const DenseArgs& args) { return dense_items(args).kept_bytes(); }

inline void dense_forward(const DenseArgs& args, float* out, Context& context) {
  const auto layer = Product::forward(args.reader, args.outputs, args.inputs, context);
  const auto items = dense_items(args);
  for_each_item(
      context, items.count(), 1, [](Arena&) { return nullptr; },
      [&](auto, int64_t index, int64_t) {
        const auto [first, rows, kept] = items[index];
        const Input x = Input{args.x, args.inputs}.from(first);
        if (args.norm.weight) {
          kept.read.forward(x, rows, args.norm);
        } else {
          copy_rows(x, rows, args.inputs, kept.read.rows);
        }
        const IntoRows<float> emit = {Scratch{out, args.outputs}.from(first)};
        if (!args.gelu) return layer(kept.read.rows, rows, emit);
        layer(kept.read.rows, rows,
              Activating<GeluWithSlope, IntoRows<float>>{{}, kept.slopes, emit});
      });
}

inline void multiply_rows(Input from, Operands by, int64_t rows, int64_t width, Operands to) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(
        width, S4EXT_VISITOR(int64_t column, int lanes) {
          const Floats factor = load(by.row(row) + column, kLanes);
          store(to.row(row) + column, load(from.row(row) + column, lanes) * factor, kLanes);
        });
  }
}

inline void dense_backward(const DenseArgs& args, const Gradients& gradients, Context& context) {
  struct Own {
    Operands of_y;
    Scratch of_read;
    Outer outer;
  };
  const int64_t inputs = args.inputs, outputs = args.outputs;
  const auto layer = Product::backward(args.reader, gradients.of_x ? outputs : 0, inputs, context);
  const auto items = dense_items(args);
  const std::array layers = {Summed{gradients.norm, 1, inputs, inputs},
                             Summed{gradients.reader, outputs, inputs, outputs}};
  sum_over_items(
      context, items.count(), layers,
      [&](Arena& arena) {
        const int64_t rows = items.most();
        return Own{arena.matrix<Op>(rows, outputs), arena.matrix<float>(rows, inputs),
                   Outer(arena, rows, std::max(inputs, outputs))};
      },
      [&](const Own& own, const std::array<Sums, 2>& sums, int64_t index) {
        const auto [first, rows, kept] = items[index];
        const auto [of_norm, of_layer] = sums;
        const Input of_out = Input{gradients.of_out, outputs}.from(first);
        if (args.gelu) {
          multiply_rows(of_out, kept.slopes, rows, outputs, own.of_y);
        } else {
          copy_rows(of_out, rows, outputs, own.of_y);
        }
        own.outer.add(own.of_y, outputs, kept.read.rows, inputs, rows, of_layer.weight,
                      of_layer.bias);
        if (!gradients.of_x) return;
        const Scratch of_x = Scratch{gradients.of_x, inputs}.from(first);
        if (!args.norm.weight) return layer(own.of_y, rows, IntoRows<float>{of_x});
        layer(own.of_y, rows, IntoScratch<float>{own.of_read});
        const Input x = Input{args.x, inputs}.from(first);
        kept.read.backward(x, rows, args.norm, own.of_read, {}, of_x, of_norm);
      });
}

constexpr Passes<DenseArgs> kDense = {dense_kept_bytes, dense_forward, dense_backward};

}  // namespace
}  // namespace s4ext::cpu
