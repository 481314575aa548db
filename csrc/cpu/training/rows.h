// Moves rows between tensors, which end with their last element, and padded scratch.
#pragma once

namespace s4ext::cpu {
namespace {

// What matrix multiplications read: bf16 where there is a dot product for it, and else fp32.
using Op = Operand<Bf16>;
using Operands = Matrix<Op>;
using Scratch = Matrix<float>;
using Input = Matrix<const float>;

template <class From, class To>
void copy_rows(Matrix<From> from, int64_t rows, int64_t width, Matrix<To> to) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(
        width, S4EXT_VISITOR(int64_t column, int lanes) {
          store(to.row(row) + column, load(from.row(row) + column, lanes), lanes);
        });
  }
}

S4EXT_INLINE void add_to(float* to, const float* from, int64_t count) {
  for_each_vector(
      count, S4EXT_VISITOR(int64_t i, int lanes) {
        store(to + i, load(to + i, lanes) + load(from + i, lanes), lanes);
      });
}

template <class Element>
void clear_rows(Matrix<Element> matrix, int64_t rows) {
  std::memset(matrix.data, 0, rows * matrix.ld * sizeof(Element));
}

// Stores a product, plus any residual, and leaves all around it alone.
template <class Element>
struct IntoRows {
  static constexpr bool kTakesPadding = false;
  Matrix<Element> to;
  Input residual = {};

  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column, auto values) const {
    if (residual.data) values.add(residual.row(row) + column);
    values.store_to(to.row(row) + column);
  }
};

}  // namespace
}  // namespace s4ext::cpu
