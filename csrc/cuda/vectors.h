// Arithmetic on 16-byte vectors, and their loads and stores at the ragged edge of a slice.
#pragma once

#include "cuda/ptx.h"

namespace s4ext::cuda {

S4EXT_DEVICE unsigned lane_index() { return thread_index() % kWarp; }
S4EXT_DEVICE unsigned warp_index() { return thread_index() / kWarp; }

S4EXT_DEVICE int clamp(int value, int low, int high) {
  return value < low ? low : value > high ? high : value;
}

// How many of a tile's `size` rows exist, when `left` rows remain from its first.
S4EXT_DEVICE int rows_within(int64_t left, int size) { return left < size ? int(left) : size; }

template <class Type>
S4EXT_DEVICE void unpack(const Vector& vector, float (&values)[kVector]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[2 * i] = Type::widen(Element(vector.word[i]));
    values[2 * i + 1] = Type::widen_high(vector.word[i]);
  }
}

template <class Type>
S4EXT_DEVICE Vector pack(const float (&values)[kVector]) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) vector.word[i] = Type::pack(values[2 * i], values[2 * i + 1]);
  return vector;
}

S4EXT_DEVICE bool is_whole_vector(const Element* at, int count) {
  return count >= kVector && reinterpret_cast<uintptr_t>(at) % sizeof(Vector) == 0;
}

// Up to `count` elements from any address, then zeros.
S4EXT_DEVICE Vector load_partial(const Element* from, int count) {
  if (is_whole_vector(from, count)) return load_global(from);
  Vector vector{};
  if (count <= 0) return vector;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count) vector.word[i / 2] |= uint32_t{load_global_element(from + i)} << (i % 2 * 16);
  }
  return vector;
}

S4EXT_DEVICE void store_partial(Element* to, const Vector& vector, int count) {
  if (is_whole_vector(to, count)) return store_global(to, vector);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count) store_global_element(to + i, Element(vector.word[i / 2] >> (i % 2 * 16)));
  }
}

// The bytes of a vector that lie inside a slice with `count` elements left.
S4EXT_DEVICE int bytes_within(int count) { return clamp(count, 0, kVector) * int{sizeof(Element)}; }

// x Phi(x), the erf form of GELU, to within 1e-6. The polynomial is a minimax fit of
// log2 Phi(-|x|) that falls for all |x|, so it needs no branch and no clamp, unlike erff.
S4EXT_DEVICE float gelu(float x) {
  const float a = fabsf(x);
  float power = fmaf(-0.000495727058f, a, 0.00725307222f);
  power = fmaf(power, a, -0.0522813015f);
  power = fmaf(power, a, -0.459459901f);
  power = fmaf(power, a, -1.15104699f);
  const float tail = fast_exp2(fmaf(power, a, -1.0f));
  return x * (x > 0 ? 1.0f - tail : tail);
}

}  // namespace s4ext::cuda
