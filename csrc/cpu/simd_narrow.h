// The operations that differ between instruction sets, for those without masked memory accesses:
// AVX2, and the compiler's own four-lane vectors (SSE2, NEON).
#pragma once

namespace s4ext::cpu {
namespace {
#ifdef S4EXT_AVX2
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#ifdef __aarch64__
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;  // 6 x 2 sums, 2 weights and an input fill 15 of 16 registers
#endif
}  // namespace
}  // namespace s4ext::cpu

#include "cpu/simd.h"

namespace s4ext::cpu {
namespace {

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

#ifdef S4EXT_AVX2
S4EXT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
S4EXT_INLINE Words widen(Halves v) { return (Words)_mm256_cvtepu16_epi32((__m128i)v); }
S4EXT_INLINE Halves narrow(Words v) {
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                  _mm256_extracti128_si256((__m256i)v, 1));
}
#else
S4EXT_INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}
S4EXT_INLINE Words widen(Halves v) { return __builtin_convertvector(v, Words); }
S4EXT_INLINE Halves narrow(Words v) { return __builtin_convertvector(v, Halves); }
#endif

// Both return `b` if it is NaN.
S4EXT_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
S4EXT_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

// Out of line: a row has one partial vector at most, and inlined copies would crowd the tiles.
__attribute__((noinline, cold)) void copy_tail(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
}

template <class Vector, class T>
S4EXT_INLINE Vector load_lanes(const T* from, int count) {
  if (count == kLanes) return load_vector<Vector>(from);
  T lanes[kLanes] = {};
  copy_tail(lanes, from, count * sizeof(T));
  return load_vector<Vector>(lanes);
}

template <class Vector, class T>
S4EXT_INLINE void store_lanes(T* to, Vector v, int count) {
  if (count == kLanes) return store_vector(to, v);
  T lanes[kLanes];
  store_vector(lanes, v);
  copy_tail(to, lanes, count * sizeof(T));
}

S4EXT_INLINE Floats load(const float* from, int count) { return load_lanes<Floats>(from, count); }
S4EXT_INLINE Floats load(const Bf16* from, int count) {
  return (Floats)(widen(load_lanes<Halves>(from, count)) << 16);
}

S4EXT_INLINE void store(float* to, Floats v, int count) { store_lanes(to, v, count); }
S4EXT_INLINE void store(Bf16* to, Floats v, int count) {
  store_lanes(to, narrow(round_to_bf16(v)), count);
}

S4EXT_INLINE Floats look_up(const float* table, Ints index) {
  Floats values{};
  S4EXT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = table[index[lane]];
  return values;
}

}  // namespace
}  // namespace s4ext::cpu
