// A sliced linear layer, with the norm before it and the bias, GELU and residual after it fused.
#pragma once

namespace s4ext::cpu {
namespace {

template <class T>
struct LinearOutput {
  static constexpr bool kTakesPadding = false;
  void* out;
  int64_t first_row, width;
  bool out_fp32, with_gelu;
  Matrix<const T> residual;
  const int64_t* residual_places;
  Gelu<float> gelu = {};

  S4EXT_INLINE void expect(size_t, int64_t row, int64_t column) const {
    if (!out_fp32) prefetch_tile_row(static_cast<T*>(out) + (first_row + row) * width + column);
  }

  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column, auto values) const {
    if (with_gelu) values.apply(gelu);
    if (residual.data) values.add(residual.row(residual_places[row]) + column);
    const int64_t index = (first_row + row) * width + column;
    if (out_fp32) {
      values.store_to(static_cast<float*>(out) + index);
    } else {
      values.store_to(static_cast<T*>(out) + index);
    }
  }
};

template <class T>
Int8Outputs for_int8(const LinearOutput<T>& emit, Cut& cut) {
  cut.out = emit.out;
  return {.cuts = &cut,
          .ld = emit.width,
          .is_bf16 = kIsBf16<T> && !emit.out_fp32,
          .first_row = emit.first_row,
          .with_gelu = emit.with_gelu,
          .residual = any_rows(emit.residual),
          .residual_places = emit.residual_places};
}

template <class T>
void linear(const LinearArgs& args, Context& context) {
  using Op = Operand<T>;
  const int64_t inputs = args.in_features, outputs = args.out_features;
  const Dense<T> layer(args.layer, outputs, inputs, context);
  const Matrix<const T> x = matrix_of<T>(args.x), residual = matrix_of<T>(args.residual);
  // Then a product can read x where it lies: it reads whole words, and at least a tile of rows.
  const bool is_operand = std::is_same_v<T, Op> && !args.norm.weight && inputs % kPair<Op> == 0;
  const int64_t size = rows_per_item(args.rows, inputs * sizeof(Op), context);
  for_each_item(
      context, args.rows, size,
      [&](Arena& arena) {
        return std::pair{arena.matrix<Op>(size, inputs), arena.take<char>(layer.code_bytes(size))};
      },
      [&](auto scratch, int64_t first, int64_t rows) {
        auto [staged, codes] = scratch;
        int64_t residual_places[kItemRows];
        for (int64_t row = 0; row < rows && residual.data; ++row) {
          residual_places[row] = (first + row) % args.residual_rows;
        }
        const Matrix<Op> in_place = {reinterpret_cast<Op*>(const_cast<T*>(x.row(first))), x.ld};
        const Inputs<Op> read = is_operand && rows >= kTileRows
                                    ? layer.read(in_place, rows, codes)
                                    : layer.read(x.from(first), args.norm, rows, staged, codes);
        layer.apply(read, {0, outputs},
                    LinearOutput<T>{args.out, first, outputs, args.out_fp32, args.gelu, residual,
                                    residual_places});
      });
}

}  // namespace
}  // namespace s4ext::cpu
