// Activations and biases as a pass of their own: over a tensor, or over an MLP's hidden layer
// while that is in cache.
#pragma once

namespace s4ext::cpu {
namespace {

// Any Activation, for results that are rounded to `Op`.
template <class Op>
struct Activate {
  Activation activation;
  Sigmoid sigmoid = sigmoid_of(activation);
  Gelu<Op> gelu = {};

  S4EXT_INLINE Floats operator()(Floats x) const {
    if (activation == Activation::none) return x;
    if (activation == Activation::gelu) return gelu(x);
    const Floats exponent = x * fma(x * sigmoid.cubic, x, splat(sigmoid.linear));
    // exp2 stops falling at 2^-64, which a huge x would magnify.
    const Floats tail = exponent < -64 ? Floats{} : exp2<Op>(-magnitude(exponent));
    return x * ((x > 0 ? splat(1) : tail) / (1 + tail));
  }
};

// Every other lane of `a` and then of `b`, from lane `kFrom` on.
template <int kFrom, int... kLane>
S4EXT_INLINE Floats unzip(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return S4EXT_SHUFFLE(a, b, (kFrom + 2 * kLane)...);
}

// Turns the first layer's outputs into the hidden layer, in place. Scratch takes whole vectors.
template <class Op>
void activate_rows(Matrix<Op> scratch, int64_t rows, const MlpArgs& args) {
  const Activate<Op> activate{args.activation};
  const int64_t hidden = args.hidden;
  const bool gated = args.gated;
  for (int64_t r = 0; r < rows; ++r) {
    Op* row = scratch.row(r);
    for (int64_t column = 0; column < hidden; column += kLanes) {
      if (gated) {
        const Floats low = load(row + 2 * column, kLanes);
        const Floats high = load(row + 2 * column + kLanes, kLanes);
        store(row + column,
              activate(unzip<0>(low, high, kAllLanes)) * unzip<1>(low, high, kAllLanes), kLanes);
      } else {
        store(row + column, activate(load(row + column, kLanes)), kLanes);
      }
    }
  }
}

template <class T>
void elementwise(const ElementwiseArgs& args, Context& context) {
  const Activate<T> activate{args.activation};
  const int64_t width = args.width;
  const auto* bias = static_cast<const T*>(args.bias);
  for_each_item(
      context, args.rows, item_size(args.rows, kItemRows, 1, context),
      [](Arena&) { return nullptr; },
      [&](auto, int64_t first, int64_t count) {
        for (int64_t row = first; row < first + count; ++row) {
          const T* from = matrix_of<T>(args.x).row(row);
          T* to = static_cast<T*>(args.out) + row * width;
          for_each_vector(
              width, S4EXT_VISITOR(int64_t column, int lanes) {
                const Floats x = load(from + column, lanes);
                store(to + column, activate(bias ? x + load(bias + column, lanes) : x), lanes);
              });
        }
      });
}

}  // namespace
}  // namespace s4ext::cpu
