// The whole MLP block for a few rows at a time, so that the hidden layer stays in one core's cache.
#pragma once

namespace s4ext::cpu {
namespace {

template <class Op>
struct GeluIntoScratch {
  static constexpr bool kTakesPadding = true;
  Matrix<Op> to;
  Gelu<Op> gelu = {};

  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column, auto values) const {
    values.apply(gelu);
    values.store_padded(to.row(row) + column);
  }
};

template <class Op>
Int8Outputs for_int8(const GeluIntoScratch<Op>& emit, Cut& cut) {
  Int8Outputs to = for_int8(IntoScratch<Op>{emit.to}, cut);
  to.with_gelu = true;
  return to;
}

template <class T>
void mlp(const MlpArgs& args, Context& context) {
  using Op = Operand<T>;
  struct Scratch {
    Matrix<Op> staged, hidden;
    char* codes;
  };
  const int64_t width = args.width, outputs = args.fc1_outputs();
  // A gate reads two vectors for each that it writes.
  const int64_t columns = args.gated ? round_up(outputs, 2 * kLanes) : outputs;
  const Dense<T> fc1(args.fc1, outputs, width, context);
  const OutputLayers<T> fc2(args.fc2, 1, width, context);
  const int64_t size = rows_per_item(args.rows, (width + outputs) * sizeof(Op), context);
  for_each_item(
      context, args.rows, size,
      [&](Arena& arena) {
        return Scratch{arena.matrix<Op>(size, width), arena.matrix<Op>(size, columns),
                       arena.take<char>(std::max(fc1.code_bytes(size), fc2.code_bytes(size)))};
      },
      [&](const Scratch& scratch, int64_t first, int64_t rows) {
        const Matrix<const T> x = matrix_of<T>(args.x).from(first);
        stage_rows(x, rows, width, args.norm, scratch.staged);
        const Inputs<Op> inputs = fc1.read(scratch.staged, rows, scratch.codes);
        if (args.is_plain_gelu()) {
          fc1.apply(inputs, {0, outputs}, GeluIntoScratch<Op>{scratch.hidden});
        } else {
          fc1.apply(inputs, {0, outputs}, IntoScratch<Op>{scratch.hidden});
          activate_rows(scratch.hidden, rows, args);
        }
        fc2.write(scratch.hidden, rows, scratch.codes, first,
                  args.add_input ? x : Matrix<const T>{}, InOrder{});
      });
}

}  // namespace
}  // namespace s4ext::cpu
