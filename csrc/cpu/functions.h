// Exponential and GELU on vectors. `Op` is the type that the result is rounded to: bf16 operands
// take cheaper fits, whose errors stay far below that rounding.
#pragma once

namespace s4ext::cpu {
namespace {

// The largest lane, in every lane.
template <int kDistance = kLanes / 2>
S4EXT_INLINE Floats max_lanes(Floats v) {
  v = max(v, swap_lanes<kDistance>(v, kAllLanes));
  if constexpr (kDistance > 1) v = max_lanes<kDistance / 2>(v);
  return v;
}

template <size_t kTerms>
S4EXT_INLINE Floats polynomial(Floats x, const float (&highest_first)[kTerms]) {
  Floats value = splat(highest_first[0]);
  S4EXT_UNROLL
  for (size_t i = 1; i < kTerms; ++i) value = fma(value, x, splat(highest_first[i]));
  return value;
}

// 2^(scale x) for x up to about 0. It stops falling at 2^-64, before slow denormals can arise from
// it. AVX-512's own instructions for the fraction and the power are slower than these.
template <class Op>
S4EXT_INLINE Floats exp2(Floats x, float scale = 1) {
  // Chebyshev interpolants on [-1/2, 1/2], with relative errors of 1e-4 and 1e-7.
  static constexpr float kCoarse[] = {0.0558382829f, 0.242639479f, 0.693136734f, 0.999924557f};
  static constexpr float kFine[] = {0.00133908634f, 0.00967603192f, 0.0555035711f,
                                    0.240221075f,   0.693147188f,   1.00000008f};
  constexpr float kBiased = kRounder + 127;  // the low bits are then a float's exponent
  x = max(splat(-64 / scale), x);
  const Floats rounded = fma(x, splat(scale), splat(kBiased));
  const Floats f = fma(x, splat(scale), kBiased - rounded);
  const auto power = (Floats)((Words)rounded << 23);
  return power * (std::is_same_v<Op, Bf16> ? polynomial(f, kCoarse) : polynomial(f, kFine));
}

S4EXT_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

// exp(-a^2 / 2)
S4EXT_INLINE Floats bell_curve(Floats a) {
  return exp2<float>(-a * a, std::numbers::log2e_v<float> / 2);
}

// Q(a), the normal distribution's upper tail, to within 1e-7 for a >= 0: formula 7.1.26 of
// Abramowitz and Stegun, halved.
S4EXT_INLINE Floats normal_tail(Floats a, Floats bell) {
  static constexpr float kTail[] = {0.5307027145f, -0.7265760135f, 0.7107068705f,
                                    -0.142248368f, 0.127414796f,   0};
  const Floats t = 1 / fma(a, splat(0.3275911f / std::numbers::sqrt2_v<float>), splat(1));
  return polynomial(t, kTail) * bell;
}

// The terms of the polynomial through these points, lowest first, by expanding Lagrange's form.
template <size_t kTerms>
std::array<double, kTerms> interpolate(const double (&nodes)[kTerms],
                                       const double (&values)[kTerms]) {
  std::array<double, kTerms> sum = {};
  for (size_t i = 0; i < kTerms; ++i) {
    double basis[kTerms] = {values[i]};
    for (size_t j = 0; j < kTerms; ++j) {
      for (int k = kTerms - 1; k >= 0 && j != i; --k) {
        basis[k] = ((k ? basis[k - 1] : 0) - nodes[j] * basis[k]) / (nodes[i] - nodes[j]);
      }
    }
    for (size_t k = 0; k < kTerms; ++k) sum[k] += basis[k];
  }
  return sum;
}

// gelu(x) = max(x, 0) - |x| Q(|x|)
#ifndef S4EXT_AVX512
template <class Op>
class Gelu {
 public:
  S4EXT_INLINE Floats operator()(Floats x) const {
    const Floats a = min(splat(9), magnitude(x)), tail = normal_tail(a, bell_curve(a));
    return fma(-a, tail, max(Floats{}, x));
  }
};
#else
// Q as 32 polynomial pieces, to within 1e-5 for bf16 and 2e-7 for fp32. Each coefficient is one
// permutation of two registers.
template <class Op>
class Gelu {
 public:
  S4EXT_INLINE Floats operator()(Floats x) const {
    const Floats a = min(splat((kPieces - 1) * kPieceWidth), magnitude(x));
    const auto piece = (Ints)fma(a, splat(1 / kPieceWidth), splat(kRounder));
    Floats minus_tail = look_up(table_->terms[kTerms - 1], piece);
    S4EXT_UNROLL
    for (int i = kTerms - 2; i >= 0; --i) {
      minus_tail = fma(minus_tail, a, look_up(table_->terms[i], piece));
    }
    return fma(a, minus_tail, max(Floats{}, x));
  }

 private:
  static constexpr int kPieces = 32, kTerms = std::is_same_v<Op, Bf16> ? 3 : 4;
  static constexpr float kPieceWidth = 0.17f;

  struct alignas(64) Table {
    float terms[kTerms][kPieces];
  };

  // Interpolates -Q at each piece's Chebyshev nodes. The last piece stays 0, since it serves all
  // larger inputs too.
  static Table fit() {
    Table table{};
    for (int piece = 0; piece < kPieces - 1; ++piece) {
      double nodes[kTerms], values[kTerms];
      for (int i = 0; i < kTerms; ++i) {
        nodes[i] = (piece + std::cos((i + 0.5) * std::numbers::pi / kTerms) / 2) * kPieceWidth;
        values[i] = -std::erfc(nodes[i] / std::numbers::sqrt2) / 2;
      }
      const auto terms = interpolate(nodes, values);
      for (int k = 0; k < kTerms; ++k) table.terms[k][piece] = static_cast<float>(terms[k]);
    }
    return table;
  }

  static const Table* fitted() {
    static const Table table = fit();
    return &table;
  }

  const Table* table_ = fitted();
};
#endif

}  // namespace
}  // namespace s4ext::cpu
