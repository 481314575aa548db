// Layer normalisation by teams of eight lanes, one vector a lane. Every kernel that normalises
// uses these sums, so a fused norm has the bits of a separate one.
#pragma once

#include "cuda/vectors.h"

namespace s4ext::cuda {

constexpr int kTeam = 8;
constexpr int kTeamColumns = kTeam * kVector;

S4EXT_DEVICE int team_index() { return thread_index() / kTeam; }
S4EXT_DEVICE int team_column() { return thread_index() % kTeam * kVector; }

S4EXT_DEVICE float team_sum(float value) {
#pragma unroll
  for (int mask = 1; mask < kTeam; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

struct Moments {
  float mean, inverse_deviation;

  S4EXT_DEVICE float standardise(float value) const { return (value - mean) * inverse_deviation; }
};

// Measures `Count` rows a team, in two passes so that a large mean costs no precision.
// `load(row, column)` gives a vector with zeros beyond `width`. The whole warp must call this.
template <class Type, int Count, class Load>
S4EXT_DEVICE void measure_rows(Load load, int width, const RowNorm& norm,
                               Moments (&moments)[Count]) {
  float sums[Count] = {}, squares[Count] = {}, values[kVector];
#pragma unroll 1
  for (int column = team_column(); column < width; column += kTeamColumns) {
#pragma unroll
    for (int row = 0; row < Count; ++row) {
      unpack<Type>(load(row, column), values);
#pragma unroll
      for (float value : values) sums[row] += value;
    }
  }
#pragma unroll
  for (int row = 0; row < Count; ++row) {
    // One Newton step makes the quotient exact for a row of equal values.
    const float sum = team_sum(sums[row]), mean = sum * norm.inverse_width;
    moments[row].mean = fmaf(fmaf(-mean, float(width), sum), norm.inverse_width, mean);
  }
#pragma unroll 1
  for (int column = team_column(); column < width; column += kTeamColumns) {
#pragma unroll
    for (int row = 0; row < Count; ++row) {
      unpack<Type>(load(row, column), values);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const float deviation = values[i] - moments[row].mean;
        if (column + i < width) squares[row] = fmaf(deviation, deviation, squares[row]);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < Count; ++row) {
    moments[row].inverse_deviation =
        fast_rsqrt(fmaf(team_sum(squares[row]), norm.inverse_width, norm.eps));
  }
}

// The norm's weight and bias for one vector of columns.
template <class Type>
struct Affine {
  float weight[kVector], bias[kVector];

  S4EXT_DEVICE Affine(const Vector& weights, const Vector& biases) {
    unpack<Type>(weights, weight);
    unpack<Type>(biases, bias);
  }

  S4EXT_DEVICE Vector apply(const Vector& x, Moments moments) const {
    float values[kVector];
    unpack<Type>(x, values);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      values[i] = fmaf(moments.standardise(values[i]), weight[i], bias[i]);
    }
    return pack<Type>(values);
  }
};

}  // namespace s4ext::cuda
