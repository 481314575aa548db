// The whole MLP block for a few rows at a time, so that the hidden layer stays in one core's cache.
// Narrower siblings are the second product's sums at earlier cuts.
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

// The number of inputs at each cut, for cuts that count units of `unit` inputs.
inline Cuts cut_inputs(std::span<const Cut> cuts, int64_t unit, Context& context) {
  auto* inputs = static_cast<int64_t*>(context.allocate(cuts.size() * sizeof(int64_t)));
  for (size_t i = 0; i < cuts.size(); ++i) inputs[i] = cuts[i].size * unit;
  return {inputs, cuts.size()};
}

template <class T>
void mlp(const MlpArgs& args, Context& context) {
  using Op = Operand<T>;
  struct Scratch {
    Matrix<Op> staged, hidden;
  };
  const Cuts cuts = cut_inputs(args.cuts, 1, context);
  const int64_t width = args.width, hidden = cuts.back();
  const PackedLayer<T> fc1 = packed<T>(args.fc1, hidden, width, context);
  const PackedLayer<T> fc2 = packed<T>(args.fc2, width, hidden, context);
  const int64_t size = rows_per_item(args.rows, (width + hidden) * sizeof(Op), context);
  for_each_item(
      context, args.rows, size,
      [&](Arena& arena) {
        return Scratch{arena.matrix<Op>(size, width), arena.matrix<Op>(size, hidden)};
      },
      [&](const Scratch& scratch, int64_t first, int64_t rows) {
        const Matrix<const T> x = matrix_of<T>(args.x).from(first);
        stage_rows(x, rows, width, args.norm, scratch.staged);
        multiply(scratch.staged, rows, fc1.panels, {0, hidden}, fc1.bias, OneCut{width},
                 GeluIntoScratch<Op>{scratch.hidden});
        multiply_into_outputs(
            scratch.hidden, rows, fc2.panels, fc2.bias, cuts,
            IntoOutputs<T>{args.cuts.data(), first, width, args.add_input ? x : Matrix<const T>{}});
      });
}

}  // namespace
}  // namespace s4ext::cpu
