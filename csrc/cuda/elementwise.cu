// Biases, gates and activations as a pass of their own, one output vector a thread. Only the exact
// GELU is fused into the matrix multiplications, whose kernels have no registers to spare.
#include "cuda/families.h"
#include "cuda/vectors.h"

namespace s4ext::cuda {
namespace {

constexpr int kThreads = 256;

S4EXT_DEVICE float times_sigmoid(float x, Sigmoid sigmoid) {
  const float tail = fast_exp2(-fabsf(x * fmaf(x * sigmoid.cubic, x, sigmoid.linear)));
  return x * ((x > 0 ? 1.0f : tail) * fast_reciprocal(1.0f + tail));
}

template <class Type>
__global__ void __launch_bounds__(kThreads)
    elementwise_kernel(const __grid_constant__ ElementwiseParams p) {
  const int64_t index = int64_t{block_index()} * kThreads + thread_index();
  const int per_row = (p.columns + kVector - 1) / kVector;
  const int64_t row = index / per_row;
  if (row >= p.rows) return;
  const int column = int(index - row * per_row) * kVector, count = p.columns - column;
  const Element* x = p.x + row * p.x_ld;

  float values[kVector], other[kVector];
  if (p.gated) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = half * kVector;
      const Vector pairs = load_partial(x + 2 * column + first, 2 * count - first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[4 * half + i] = Type::widen(Element(pairs.word[i]));
        other[4 * half + i] = Type::widen_high(pairs.word[i]);
      }
    }
  } else {
    unpack<Type>(load_partial(x + column, count), values);
    unpack<Type>(p.bias ? load_partial(p.bias + column, count) : Vector{}, other);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      values[i] += other[i];
      other[i] = 1.0f;
    }
  }
  if (p.activation == Activation::gelu) {
#pragma unroll
    for (float& value : values) value = gelu(value);
  } else if (p.activation != Activation::none) {
#pragma unroll
    for (float& value : values) value = times_sigmoid(value, p.sigmoid);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] *= other[i];
  store_partial(p.out + row * p.out_ld + column, pack<Type>(values), count);
}

}  // namespace

void apply_elementwise(ElementwiseParams params, const Launcher& launcher) {
  params.sigmoid = sigmoid_of(params.activation);
  const int64_t vectors = params.rows * ceil_div(params.columns, kVector);
  launcher.with_type([&]<class Type>(Type) {
    launcher.launch(elementwise_kernel<Type>, ceil_div(vectors, kThreads), kThreads, 0, params);
  });
}

}  // namespace s4ext::cuda
