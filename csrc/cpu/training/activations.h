// Activations with their slopes. The forward pass keeps both, so the backward pass only multiplies.
#pragma once

namespace s4ext::cpu {
namespace {

struct Activated {
  Floats value, slope;
};

// The slope of GELU is Phi(x) + x phi(x).
struct GeluWithSlope {
  S4EXT_INLINE Activated operator()(Floats x) const {
    constexpr float kPeak = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
    const Floats a = min(splat(9), magnitude(x)), bell = bell_curve(a), tail = normal_tail(a, bell);
    const Floats on_the_left = fma(a * -kPeak, bell, tail);
    return {fma(-a, tail, max(Floats{}, x)), x > 0 ? 1 - on_the_left : on_the_left};
  }
};

// x s, where s is a sigmoid of u(x), has the slope s + x s (1 - s) u'(x).
struct SigmoidWithSlope {
  Sigmoid sigmoid;

  S4EXT_INLINE Activated operator()(Floats x) const {
    const Floats cubic = x * sigmoid.cubic * x, exponent = x * (cubic + sigmoid.linear);
    const Floats tail = magnitude(exponent) > 64 ? Floats{} : exp2<float>(-magnitude(exponent));
    const Floats larger = 1 / (1 + tail), smaller = tail * larger, s = x > 0 ? larger : smaller;
    const Floats rise = fma(cubic, splat(3), splat(sigmoid.linear)) * std::numbers::ln2_v<float>;
    return {x * s, fma(x * smaller * larger, rise, s)};
  }
};

// Hands a product's activated values to `emit`, and stores their slopes.
template <class Activate, class Emit>
struct Activating {
  static constexpr bool kTakesPadding = Emit::kTakesPadding;
  Activate activate;
  Operands slopes;
  Emit emit;

  template <int kVectors>
  S4EXT_INLINE void operator()(size_t cut, int64_t row, int64_t column,
                               TileRow<kVectors> values) const {
    auto own_slopes = values;
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Activated activated = activate(values.values[v]);
      values.values[v] = activated.value, own_slopes.values[v] = activated.slope;
    }
    own_slopes.store_padded(slopes.row(row) + column);
    emit(cut, row, column, values);
  }
};

// Stores a product times a padded matrix, element by element.
struct TimesSlopes {
  static constexpr bool kTakesPadding = false;
  Operands slopes, to;

  template <int kVectors>
  S4EXT_INLINE void operator()(size_t, int64_t row, int64_t column,
                               TileRow<kVectors> values) const {
    S4EXT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      values.values[v] *= load(slopes.row(row) + column + v * kLanes, kLanes);
    }
    values.store_padded(to.row(row) + column);
  }
};

}  // namespace
}  // namespace s4ext::cpu
