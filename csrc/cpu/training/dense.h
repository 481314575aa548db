// A linear layer after any norm, or a convolution, with any GELU.
#pragma once

namespace s4ext::cpu {
namespace {

// Calls visit(row, column, place, count) for each run of elements that a row of patches takes from
// the maps. `place` is where it starts in them, and what no run covers is padding.
template <class Visit>
S4EXT_INLINE void for_each_run(const DenseArgs::Stencil& s, int64_t first, int64_t rows,
                               const Visit& visit) {
  int64_t x = first % s.out_width, y = first / s.out_width % s.out_height;
  int64_t image = first / s.out_width / s.out_height;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t top = y * s.stride - s.before, left = x * s.stride - s.before;
    const int64_t begin = std::max<int64_t>(left, 0), end = std::min(left + s.size, s.width);
    const int64_t bottom = begin < end ? std::min(top + s.size, s.height) : 0;
    for (int64_t line = std::max<int64_t>(top, 0); line < bottom; ++line) {
      visit(row, ((line - top) * s.size + begin - left) * s.channels,
            ((image * s.height + line) * s.width + begin) * s.channels, (end - begin) * s.channels);
    }
    if (++x < s.out_width) continue;
    x = 0;
    if (++y < s.out_height) continue;
    y = 0, ++image;
  }
}

inline void gather_patches(const DenseArgs& args, int64_t first, int64_t rows, Operands to) {
  const DenseArgs::Stencil s = args.stencil;
  const float* x = args.x;
  const int64_t elements =
      args.rows / (s.out_height * s.out_width) * s.height * s.width * s.channels;
  clear_rows(to, rows);
  for_each_run(
      s, first, rows, S4EXT_VISITOR(int64_t row, int64_t column, int64_t place, int64_t count) {
        // Runs come in order, so the zeros that end a whole vector fall where nothing is yet.
        for_each_vector(
            count, S4EXT_VISITOR(int64_t i, int lanes) {
              const int readable = place + i + kLanes <= elements ? kLanes : lanes;
              store(to.row(row) + column + i, first_lanes(load(x + place + i, readable), lanes, 0),
                    kLanes);
            });
      });
}

// Patches overlap, so an item is whole images.
inline int64_t unit_rows(const DenseArgs& args) {
  return args.stencil.size ? args.stencil.out_height * args.stencil.out_width : 1;
}

struct DenseBlock {
  Normed read;
  Operands slopes;

  DenseBlock(Arena& arena, const DenseArgs& args, int64_t units)
      : read(arena, units * unit_rows(args), args.inputs),
        slopes(arena.matrix<Op>(args.gelu ? units * unit_rows(args) : 0, args.outputs)) {}
};

inline Items<DenseBlock, DenseArgs> dense_items(const DenseArgs& args) {
  return {args, args.rows / unit_rows(args), unit_rows(args)};
}

inline size_t dense_kept_bytes(const DenseArgs& args) { return dense_items(args).kept_bytes(); }

// The rows of an item that go through the cache at once. Only a large image has more.
constexpr int64_t kDenseRows = 2 * kItemRows;

inline void dense_forward(const DenseArgs& args, float* out, Context& context) {
  const auto layer = Product::forward(args.reader, args.outputs, args.inputs, context);
  const auto items = dense_items(args);
  for_each_item(
      context, items.count(), 1, [](Arena&) { return nullptr; },
      [&](auto, int64_t index, int64_t) {
        const auto [first_unit, units, kept] = items[index];
        for (int64_t done = 0; done < units * unit_rows(args); done += kDenseRows) {
          const int64_t first = first_unit * unit_rows(args) + done;
          const int64_t rows = std::min(kDenseRows, units * unit_rows(args) - done);
          const Operands read = kept.read.rows.from(done);
          if (args.stencil.size) {
            gather_patches(args, first, rows, read);
          } else if (const Input x = Input{args.x, args.inputs}.from(first); args.norm.weight) {
            kept.read.forward(x, rows, args.norm);
          } else {
            copy_rows(x, rows, args.inputs, read);
          }
          const IntoRows<float> emit = {{out + first * args.outputs, args.outputs}};
          if (args.gelu) {
            layer(read, rows,
                  Activating<GeluWithSlope, IntoRows<float>>{{}, kept.slopes.from(done), emit});
          } else {
            layer(read, rows, emit);
          }
        }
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
  const DenseArgs::Stencil s = args.stencil;
  const int64_t inputs = args.inputs, outputs = args.outputs;
  float* const of_x = gradients.of_x;
  const auto layer = Product::backward(args.reader, of_x ? outputs : 0, inputs, context);
  const auto items = dense_items(args);
  const std::array layers = {Summed{gradients.norm, 1, inputs, inputs},
                             Summed{gradients.reader, outputs, inputs, outputs}};
  sum_over_items(
      context, items.count(), layers,
      [&](Arena& arena) {
        const int64_t rows = std::min(kDenseRows, items.most() * unit_rows(args));
        return Own{arena.matrix<Op>(rows, outputs), arena.matrix<float>(rows, inputs),
                   Outer(arena, rows, std::max(inputs, outputs))};
      },
      [&](const Own& own, const std::array<Sums, 2>& sums, int64_t index) {
        const auto [first_unit, units, kept] = items[index];
        const auto [of_norm, of_layer] = sums;
        if (of_x && s.size) {
          const int64_t image = s.height * s.width * s.channels;
          clear_rows(Scratch{of_x + first_unit * image, image}, units);
        }
        for (int64_t done = 0; done < units * unit_rows(args); done += kDenseRows) {
          const int64_t first = first_unit * unit_rows(args) + done;
          const int64_t rows = std::min(kDenseRows, units * unit_rows(args) - done);
          const Input of_out = Input{gradients.of_out, outputs}.from(first);
          if (args.gelu) {
            multiply_rows(of_out, kept.slopes.from(done), rows, outputs, own.of_y);
          } else {
            copy_rows(of_out, rows, outputs, own.of_y);
          }
          own.outer.add(own.of_y, outputs, kept.read.rows.from(done), inputs, rows, of_layer.weight,
                        of_layer.bias);
          if (!of_x) continue;
          const Scratch of_read = own.of_read;
          if (s.size) {
            layer(own.of_y, rows, IntoScratch<float>{of_read});
            for_each_run(
                s, first, rows,
                S4EXT_VISITOR(int64_t row, int64_t column, int64_t place, int64_t count) {
                  add_to(of_x + place, of_read.row(row) + column, count);
                });
          } else if (const Scratch own_of_x = Scratch{of_x, inputs}.from(first); args.norm.weight) {
            layer(own.of_y, rows, IntoScratch<float>{of_read});
            kept.read.backward(Input{args.x, inputs}.from(first), rows, args.norm, of_read, {},
                               own_of_x, of_norm);
          } else {
            layer(own.of_y, rows, IntoRows<float>{own_of_x});
          }
        }
      });
}

constexpr Passes<DenseArgs> kDense = {dense_kept_bytes, dense_forward, dense_backward};

}  // namespace
}  // namespace s4ext::cpu
